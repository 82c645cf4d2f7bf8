"""Trying a grid of settings: on public data for nothing, or on private data at a stated price."""
