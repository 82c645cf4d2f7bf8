"""The layouts of public X-ray sets. They gain the columns `age`, `sex`, `view` and `split`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mixmin.config.data import Data
from mixmin.config.in_memory import InMemory
from mixmin.config.presets import CHEXPERT_FINDINGS
from mixmin.data import cells
from mixmin.data.lines import read_lines
from mixmin.data.tables.row import Column, Row
from mixmin.errors import InputError

Read = Callable[[Path, Sequence[Column]], Iterator[Row]]
"""Reads the table at a path."""

_CHEXPERT_PATH = re.compile(r"(?:.*/)?([^/]+)/(patient\d+)/(study\d+)/([^/]+)", re.IGNORECASE)
_NIH_LISTS = {"train_val_list.txt": "train", "test_list.txt": "test"}


def preset_rows(spec: Data, read: Read) -> Iterator[Row] | None:
    """None where there is no layout to follow, which includes new images to predict on."""
    if spec.preset not in _LAYOUTS:
        return None
    if isinstance(spec.path, InMemory):
        raise InputError(
            f"`preset: {spec.preset}` reads that set's own files; of {spec.path}, name the columns"
        )
    patterns, rows = _LAYOUTS[spec.preset]
    path = Path(spec.path)
    if not path.is_dir():
        return rows([path], read) if spec.unit else None
    for choice in patterns:
        if tables := [found[-1] for pattern in choice if (found := sorted(path.glob(pattern)))]:
            return rows(tables, read)
    if spec.unit:
        raise InputError(
            f"{path} has no {patterns[0][0]}, which `preset: {spec.preset}` reads; give its path"
        )
    return None


def _nih(tables: list[Path], read: Read) -> Iterator[Row]:
    lists = {
        file: split for name, split in _NIH_LISTS.items() if (file := tables[0].with_name(name)).is_file()
    }
    splits = {line.strip(): split for file, split in lists.items() for line in read_lines(file)}
    for row in read(tables[0], ["Image Index", "Finding Labels", "Patient ID"]):
        added = _copied(row, sex=("Patient Gender", "Patient Sex"), view="View Position")
        if lists:
            added["split"] = splits.get(row.read("Image Index", cells.text), "")
        if row.has("Patient Age"):
            added["age"] = row.read("Patient Age", cells.age)
            row = row.with_cells({"Patient Age": added["age"]})
        yield row.with_defaults(added)


def _chexpert(tables: list[Path], read: Read) -> Iterator[Row]:
    for table in tables:
        for row in read(table, ["Path", *CHEXPERT_FINDINGS]):
            split, patient, study, name = row.read("Path", _chexpert_path)
            added = _copied(row, view="AP/PA") | {"patient": patient.lower(), "split": split}
            if not added.get("view"):
                added |= _copied(row, view="Frontal/Lateral")
            # Path starts with the archive's folder, which people rename.
            if (row.folder / split).is_dir():
                row = row.with_cells({"Path": f"{split}/{patient}/{study}/{name}"})
            yield row.with_defaults(added)


def _chexpert_path(cell: object) -> tuple[str, ...]:
    if match := _CHEXPERT_PATH.fullmatch(cells.text(cell).replace("\\", "/")):
        return match.groups()
    raise InputError(f"{cells.text(cell)!r:.80} is not like train/patient00001/study1/view1_frontal.jpg")


def _mimic(tables: list[Path], read: Read) -> Iterator[Row]:
    """The metadata has a row for each image, and the labels and the split are joined to it by study."""
    folder = tables[0].parent
    if not (metadata := sorted(folder.glob("*-metadata.csv*"))):
        raise InputError(f"{folder} has no mimic-cxr-2.0.0-metadata.csv.gz, which lists each study's images")
    labels = _by_study(read, tables[0], CHEXPERT_FINDINGS)
    split_files = sorted(folder.glob("*-split.csv*"))
    splits = _by_study(read, split_files[0], ("split",)) if split_files else {}
    unlabelled = dict.fromkeys(CHEXPERT_FINDINGS, "unknown")
    for row in read(metadata[0], ["dicom_id", "subject_id", "study_id"]):
        subject, study, image = (
            row.read(name, cells.unit_id) for name in ("subject_id", "study_id", "dicom_id")
        )
        added = _copied(row, view="ViewPosition") | labels.get(study, unlabelled)
        added |= splits.get(study, {"split": ""} if splits else {})
        file = f"files/p{subject[:2]}/p{subject}/s{study}/{image}"
        yield row.with_defaults(
            added | {"image": file + (".dcm" if (folder / f"{file}.dcm").is_file() else ".jpg")}
        )


def _by_study(read: Read, table: Path, columns: tuple[str, ...]) -> dict[str, dict[str, str]]:
    studies: dict[str, dict[str, str]] = {}
    shared: dict[tuple[str, ...], dict[str, str]] = {}
    for row in read(table, ["study_id", *columns]):
        values = tuple(row.read(column, cells.text) for column in columns)
        entry = shared.setdefault(values, dict(zip(columns, values, strict=True)))
        if studies.setdefault(row.read("study_id", cells.unit_id), entry) is not entry:
            raise InputError(f"{row.location}: an earlier row has other values for this study")
    return studies


def _copied(row: Row, **columns: Column) -> dict[str, str]:
    return {name: row.read(column, cells.text) for name, column in columns.items() if row.has(column)}


# The tables to look for in a folder, best choice first, and their reader.
_LAYOUTS: dict[str | None, tuple[list[list[str]], Callable[[list[Path], Read], Iterator[Row]]]] = {
    "nih": ([["Data_Entry*"], ["sample_labels.csv"]], _nih),
    "chexpert": ([["train.csv", "valid.csv"], ["*/train.csv", "*/valid.csv"]], _chexpert),
    "mimic_cxr": ([["*-chexpert.csv*"], ["*-negbio.csv*"]], _mimic),
}
