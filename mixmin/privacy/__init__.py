"""Everything that the guarantee rests on. This package imports nothing else of mixmin."""
