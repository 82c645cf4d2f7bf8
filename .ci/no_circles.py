"""Fail if files import each other in a circle, also inside functions or under TYPE_CHECKING."""

from graphlib import TopologicalSorter

import grimp

graph = grimp.build_graph("mixmin", "audit", "proxies", "experiments", cache_dir=None)
# The package's face and the command line hand over lazily, as the layers in pyproject.toml allow.
files = graph.modules - {"mixmin", "mixmin.cli"}
TopologicalSorter({file: graph.find_modules_directly_imported_by(file) & files for file in files}).prepare()
