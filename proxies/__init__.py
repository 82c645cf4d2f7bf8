"""Cheap models of public sources, which score records by their likelihood."""
