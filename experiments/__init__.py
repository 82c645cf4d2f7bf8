"""Studies and benchmarks. Run one with `python -m experiments NAME`.

README.md beside this file says how they are laid out and run.
"""
