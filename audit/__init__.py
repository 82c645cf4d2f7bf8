"""Attacks on the shipped mechanisms, which give lower bounds on ε."""
