"""Tensors, for a model of the user's own."""
