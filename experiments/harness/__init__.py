"""What the studies and benchmarks share: runs, data sets, statistics and reports."""
