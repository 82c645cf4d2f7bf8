"""mixmin on the features of a frozen body, which are computed once for all runs and given to it as arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch import Tensor

import mixmin
from experiments.harness.bench import Changes
from mixmin.data.disk_array import DiskArray
from mixmin.storage import cached, digest, write_json
from mixmin.tasks.supervised.sources import Labelled


@contextmanager
def in_a_new_folder(settings: Mapping[str, Any], work: Path, *changes: Changes) -> Iterator[mixmin.Config]:
    """With a ledger of its own."""
    work.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=work) as name:
        places = {
            "output": Path(name, "run"),
            "privacy.ledger": Path(name, "ledger.sqlite"),
            "compute.cache": work / "cache",
        }
        yield mixmin.load_config(
            settings, places | {key: value for own in changes for key, value in own.items()}
        )


def as_data(records: Labelled, work: Path) -> dict[str, Any]:
    """The keys that name these records, as an .npz with a 0/1 column for each label."""
    columns: dict[str, Any] = dict(zip(records.label_names, records.labels.T, strict=True))
    columns |= {name: own.astype(str) for name, own in records.attributes.items()}
    columns |= {} if records.ids is None else {"unit": records.ids.astype(str)}
    name = digest(
        records.store.folder.name, records.rows.tobytes(), {key: own.tolist() for key, own in columns.items()}
    )
    folder = cached(
        work / "arrays" / name,
        lambda new: np.savez(new / "records.npz", x=records.store[records.rows], **columns),
    )
    return {
        "path": folder / "records.npz",
        "labels": records.label_names,
        "unit": "unit" if "unit" in columns else None,
    }


def as_source(head: Tensor, task: str, classes: tuple[str, ...], work: Path) -> Path:
    """A public linear model, whose biases are the last column, in the format of a release."""

    def write(folder: Path) -> None:
        save_file(
            {"1.weight": head[:, :-1].contiguous(), "1.bias": head[:, -1].contiguous()},
            folder / "model.safetensors",
        )
        described = {
            "modality": "array",
            "factory": "linear",
            "built_in": True,
            "args": {},
            "shape": [head.shape[1] - 1],
        }
        write_json(folder / "mixmin.json", {"format": 1, "task": task, "classes": classes, **described})
        write_json(folder / "lineage.json", {"format": 1, "lineage": []})
        write_json(folder / "pretraining.json", {"format": 2, "private": True, "has_lineage": False})
        write_json(folder / "evidence.json", {"format": 1, "runs": {}})

    return cached(work / "heads" / digest(head.numpy().tobytes(), task, classes), write)


def stored_array(work: Path, features: NDArray[np.float32]) -> DiskArray:
    folder = work / "features" / digest(features.shape, features.tobytes())
    return DiskArray(cached(folder, lambda partial: DiskArray.write(partial, [features])))
