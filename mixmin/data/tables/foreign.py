"""Files that no reader takes. Read as CSV, their bytes would pass for names and cells."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from mixmin.data.lines import format_suffix
from mixmin.errors import InputError

_BY_SUFFIX = {
    ".por": "SPSS portable",
    **dict.fromkeys((".rds", ".rda", ".rdata"), "R"),
    **dict.fromkeys((".feather", ".arrow"), "Arrow"),
    **dict.fromkeys((".pkl", ".pickle"), "pickle"),
    **dict.fromkeys((".h5", ".hdf5"), "HDF5"),
    **dict.fromkeys((".db", ".sqlite"), "SQLite"),
    ".xls": "Excel 97",
    ".ods": "OpenDocument",
}
# How each begins, once `read_lines` has decoded it.
_BY_START = {
    "PK\x03\x04": "zip or .xlsx",
    "PAR1": "Parquet",
    "<stata_dta>|[q-s][\x01\x02]\x01": "Stata",
    r"\$FL[23]": "SPSS",
    r"HEADER RECORD\*{7}": "SAS",
    "ARROW1": "Arrow",
    "ÐÏ\x11": "Excel 97",
    "SQLite format 3": "SQLite",
    "%PDF-": "PDF",
    r"(?i)\s*<(\?xml|!doctype|html|table)\b": "HTML or XML",
}
# Exports pad text with NUL and end it with Ctrl-Z, so those two prove nothing.
_CONTROL = re.compile("[\x01-\x08\x0e-\x19\x1c-\x1f]|^\0{8}")


def require_text(path: Path, lines: Sequence[str]) -> None:
    """`lines` are the file's first. Only the very first counts, since a cell may hold any character."""
    first = next((line for line in lines if line.strip()), "")
    name = next((name for start, name in _BY_START.items() if re.match(start, first)), None)
    if name or _CONTROL.search(first):
        raise InputError(
            f"{path} is no text file of rows: its format is {name or 'binary'}; save it as CSV, or give it "
            "its format's ending"
        )


def unknown_format(path: Path, wanted: str, suffixes: Iterable[str]) -> InputError:
    name = _BY_SUFFIX.get(format_suffix(path))
    cause = f"{name} files are not read, so " if name else ""
    return InputError(f"cannot read {path}: {cause}give {wanted}; a table is one of {', '.join(suffixes)}")
