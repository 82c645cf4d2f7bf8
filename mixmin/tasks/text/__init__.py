"""Causal language models, with a guarantee for all that one user wrote."""
