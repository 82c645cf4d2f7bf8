"""The `preprocessing.py` of a released image model: the very code by which training read its files."""

from __future__ import annotations

import re
from importlib.resources import files

PREPROCESSING = "preprocessing.py"

# Each after those that it imports.
_MODULES = ("pixels", "arrays", "dicom", "tiff", "pictures", "__init__", "inputs")
_JOINED_IMPORT = re.compile(r"^from (\.\w*|__future__) import (\([^)]*\)|.*)\n", re.MULTILINE)
_START = '''"""From an image file to this model's input, as in training. Call `transform` or `preprocess`."""

from __future__ import annotations
'''


def preprocessing_code() -> str:
    """One file, since importing a package would leave bytecode, with the user's paths, in a release."""
    package = files("mixmin.data.images.preprocessing")
    sources = ((package / f"{name}.py").read_text(encoding="utf-8") for name in _MODULES)
    return "\n\n".join([_START, *(_JOINED_IMPORT.sub("", source) for source in sources)])
