"""The real data sets of the studies, as configs or arrays."""
