"""One table: mixmin beside public data alone, tuned Opacus and no privacy, on each task at ε = 1."""
