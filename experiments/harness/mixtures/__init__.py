"""The ways of choosing a mixture that the studies compare."""
