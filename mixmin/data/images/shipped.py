"""The code by which a released image model reads files."""

from __future__ import annotations

import shutil
from pathlib import Path

PREPROCESSING = "preprocessing.py"


def write_preprocessing(folder: Path) -> None:
    shutil.copyfile(Path(__file__).with_name("inputs.py"), folder / PREPROCESSING)
    (folder / "formats").mkdir(exist_ok=True)
    for file in Path(__file__).with_name("preprocessing").glob("*.py"):
        shutil.copyfile(file, folder / "formats" / file.name)
