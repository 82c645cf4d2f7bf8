"""Studies and benchmarks. Run one with `python -m experiments NAME`.

`studies/` measure quality and `benchmarks/` time and memory, both on the shared `harness/`. They read
`configs/` and write `results/`, from which `tables` and `claims` fill the docs.
"""
