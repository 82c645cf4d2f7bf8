"""From an image cell to the bytes that it holds or the files that it names."""

from __future__ import annotations

import base64
import binascii
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from mixmin.config.data import Data
from mixmin.data import cells
from mixmin.data.files import walk
from mixmin.data.images.decode import IMAGE_SUFFIXES
from mixmin.data.images.tags import has_tags, read_tags, required_keyword
from mixmin.data.skipped import Skipped, Unreadable
from mixmin.errors import InputError

ImageSource = bytes | Path

# How PNG, JPEG, GIF, WebP and .npy files begin in base64.
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR", "k05VTVBZ")
_ABSOLUTE = re.compile(r"([A-Za-z]:)?/")
_ADDRESS = re.compile(r"[a-z][a-z0-9]+://")


@dataclass
class ImageFolder:
    """Finds the files under `root`, which is searched only if a name is not where the table says."""

    root: Path
    spec: Data
    skipped: Skipped

    def find(self, cell: object) -> list[ImageSource]:
        """One source, or under `dicom_tag` each image of the study."""
        if tag := self.spec.dicom_tag:
            if files := self._by_tag.get(cells.text(cell)):
                return [Path(file) for file in files]
            raise Unreadable(f"no DICOM file under {self.root} has the {tag} {cells.text(cell)!r:.80}")
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes) and cell:
            return [cell]
        if isinstance(cell, list) or not (name := cells.text(cell)):
            raise Unreadable(f"expected an image or its file name, not {cell!r:.60}")
        if name.startswith(("data:", *_BASE64_STARTS)):
            try:
                return [base64.b64decode(name.rpartition(",")[2])]
            except binascii.Error as error:
                raise Unreadable(f"the embedded image is not valid base64 ({error})") from error
        if _ADDRESS.match(name):
            raise InputError(f"{name!r:.80} is an address; download the images, and give their file names")
        try:
            return [self._file(name.replace("\\", "/"))]
        except OSError as error:
            raise Unreadable(f"{name!r:.60} is no file name ({error.strerror})") from error

    def _file(self, name: str) -> Path:
        if (file := self.root / name).is_file():
            return file
        parts = PurePosixPath(name).parts
        if _ABSOLUTE.match(name):
            # The table was made on another machine: keep the path from the first part that is here too.
            starts = [at for at in range(1, len(parts) - 1) if (self.root / parts[at]).exists()]
            found = [at for at in starts if self.root.joinpath(*parts[at:]).is_file()]
            start = (*found, *starts, len(parts) - 1)[0]
            if start == len(parts) - 1 and not self.spec.image_root and parts[-2:-1] != (self.root.name,):
                raise Unreadable(
                    f"the image {name} does not exist; if its folder has moved, set `image_root`"
                )
            parts = parts[start:]
        elif len(parts) > 1 and parts[0] == self.root.name:
            parts = parts[1:]
        if (moved := "/".join(parts)) != name and (file := self.root / moved).is_file():
            return file
        matches = self._by_name.get(cells.text(moved).casefold(), [])
        if len(matches) > 1:
            raise InputError(
                f"{name!r} may be {matches[0]} or {matches[1]}; set `image_root`, or name its folder"
            )
        if not matches:
            raise Unreadable(f"the image {file} does not exist")
        return self.root / matches[0]

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        """Windows ignores letter case, and many tables give a name without its folder or its ending."""
        index: dict[str, list[str]] = {}
        for file in walk(self.root):
            if suffix := next((end for end in IMAGE_SUFFIXES if file.name.lower().endswith(end)), None):
                relative = file.relative_to(self.root).as_posix()
                for key in {relative, file.name, file.name[: -len(suffix)]}:
                    index.setdefault(cells.text(key).casefold(), []).append(relative)
        return index

    @cached_property
    def _by_tag(self) -> dict[str, list[str]]:
        tag = required_keyword(str(self.spec.dicom_tag))
        index: dict[str, list[str]] = {}
        for file in walk(self.root):
            try:
                if file.name != "DICOMDIR" and has_tags(file):
                    tags = read_tags(file, [tag, "Rows"])
                    # A study's reports and annotations carry its tags too.
                    if tags[tag] and tags["Rows"]:
                        index.setdefault(tags[tag], []).append(str(file))
            except Unreadable as error:
                self.skipped.add(f"{file}: {error}")
        return index
