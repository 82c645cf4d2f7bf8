"""Fashion-MNIST as a private set in which the target is rare, and public sources that do not include it."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from experiments.harness.datasets.fashion import CLASS_NAMES, Classes, choose_sources, read_fashion
from mixmin.config.schema import Config
from mixmin.errors import InputError
from mixmin.storage import cached, digest

TARGETS: tuple[Classes, ...] = ((0, 6), (2, 4), (5, 7, 9), (1, 3), (3, 8))
PREVALENCE = 0.025
"""That of Cardiomegaly in NIH ChestX-ray14."""
NUM_SOURCES = 14
_PUBLIC_SHARE, _TEST_SHARE = 0.6, 0.2
_MODEL = {"name": "resnet9", "image_size": 14, "args": {"in_chans": 1, "width": 8}}


def name_of(classes: Classes) -> str:
    return " or ".join(CLASS_NAMES[index] for index in classes)


def rare_config(fashion: Path, work: Path, target: Classes, num_records: int) -> Config:
    """Nothing that bears on the result is set but the data, the model and ε. Each record is a unit.

    The private records are training images. The public ones and the test set are disjoint parts of the other
    file. The test set keeps all of its positives, since AUROC does not depend on their share.
    """
    data = work / "fashion" / digest(str(fashion.absolute()))
    public = cached(data / "public", lambda folder: _write_public(fashion, folder))
    private = cached(
        data / digest(target, num_records),
        lambda folder: _write_private(fashion, folder, target, num_records),
    )
    return Config.model_validate(
        {
            "task": "binary",
            "output": work,
            "private": {
                "name": "fashion",
                "path": str(private / "train.parquet"),
                "classes": ["target"],
                "num_units": num_records,
                "test": {"path": str(private / "test.parquet")},
            },
            "public": {"fashion": {"path": str(public / "public.parquet"), "split_by": "labels"}},
            "privacy": {"epsilon": 1, "delta": 1e-5},
            "model": _MODEL,
            "compute": {"physical_batch_size": 256},
        }
    )


def _write_public(fashion: Path, folder: Path) -> None:
    pixels, classes = read_fashion("t10k", fashion)
    count, sources = round(_PUBLIC_SHARE * len(pixels)), choose_sources(NUM_SOURCES, TARGETS, seed=0)
    labels = ["|".join(name_of(source) for source in sources if label in source) for label in classes[:count]]
    _write(folder / "public.parquet", pixels[:count], labels)


def _write_private(fashion: Path, folder: Path, target: Classes, num_records: int) -> None:
    pixels, classes = read_fashion("train", fashion)
    positive, num_positives = np.isin(classes, target), round(PREVALENCE * num_records)
    rows = np.concatenate(
        [np.flatnonzero(positive)[:num_positives], np.flatnonzero(~positive)[: num_records - num_positives]]
    )
    if len(rows) < num_records:
        raise InputError(f"{fashion} has too few images for {num_records:,} private records")
    _write(folder / "train.parquet", pixels[rows], _labels(positive[rows]))
    pixels, classes = read_fashion("t10k", fashion)
    last = slice(-round(_TEST_SHARE * len(pixels)), None)
    _write(folder / "test.parquet", pixels[last], _labels(np.isin(classes[last], target)))


def _labels(positive: NDArray[np.bool_]) -> list[str]:
    return np.where(positive, "target", "other").tolist()  # type: ignore[no-any-return]


def _write(path: Path, pixels: NDArray[np.uint8], labels: list[str]) -> None:
    def as_file(image: NDArray[np.uint8]) -> bytes:
        file = io.BytesIO()
        np.save(file, image)
        return file.getvalue()

    pq.write_table(pa.table({"image": list(map(as_file, pixels)), "labels": labels}), path)
