"""Causal language modelling, with a guarantee for all that one user wrote."""
