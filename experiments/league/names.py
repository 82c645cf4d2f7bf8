"""The league's rows with no public set, for a frozen SigLIP that knows the classes' names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pyarrow.parquet as pq
import torch

from experiments.harness.datasets.fashion import CLASS_NAMES, as_file, read_fashion
from experiments.league.head_arms import Problem
from experiments.league.images import as_records, encoded
from experiments.league.row import Arms, Folders, Row
from mixmin.config.sections import Model
from mixmin.data.records import string_array
from mixmin.models.families import locate_classifier
from mixmin.tasks.supervised.sources import Labelled

SIGLIP = Model(name="google/siglip-base-patch16-224", image_size=160, readout="embedding")
_AT_ITS_OWN_SIZE = Model(name=SIGLIP.name, readout="embedding")
WITHOUT_NAMES, WRONG_NAMES = "mixmin, without the names", "mixmin, with the names dealt to the wrong classes"

_IMAGES, _PRIVATE, _PATIENTS = 1500, 500, 900


@cache
def cifar(folders: Folders) -> Labelled:
    files = folders.cifar_files("test")
    files = [files[at] for at in np.random.default_rng(0).permutation(len(files))[:_IMAGES]]
    names = sorted({file.parent.name for file in files})
    labels = np.array([file.parent.name for file in files])[:, None] == names
    return as_records(
        encoded(folders.work, [file.read_bytes() for file in files], _AT_ITS_OWN_SIZE), labels, names
    )


@cache
def fashion(folders: Folders) -> Labelled:
    pixels, classes = (part[:_IMAGES] for part in read_fashion("t10k", folders.fashion))
    store = encoded(folders.work, list(map(as_file, pixels)), SIGLIP)
    return as_records(store, classes[:, None] == np.arange(len(CLASS_NAMES)), CLASS_NAMES)


@cache
def xrays(folders: Folders) -> Labelled:
    table = pq.read_table(folders.file("cxr/nih_private.parquet")).to_pandas()
    table = table[table["patient_id"].isin(table["patient_id"].unique()[:_PATIENTS])]
    names = ("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration")
    labels = np.array([[name in cell.split("|") for name in names] for cell in table["labels"]])
    records = as_records(
        encoded(folders.work, [cell["bytes"] for cell in table["image"]], SIGLIP), labels, names
    )
    return replace(records, ids=string_array(list(map(str, table["patient_id"]))))


def problem(read: Callable[[Folders], Labelled], folders: Folders, seed: int) -> Problem:
    """At each seed 500 units are private, and the others are the test set."""
    from mixmin.tasks.modalities.image.zero_shot import names_head

    records, stored = read(folders), locate_classifier(SIGLIP)
    assert stored is not None
    units, owners = records.units()
    is_private = np.random.default_rng(seed).permutation(len(units))[owners] < _PRIVATE
    task = "multiclass" if records.ids is None else "multilabel"
    names = names_head(stored, records.label_names, {}, folders.work, exclusive=task == "multiclass")
    train, test = records.select(is_private), records.select(~is_private)
    return Problem(
        task,
        train,
        test,
        None,
        None,
        records.store.shape[1],
        folders.work,
        seed,
        names=torch.nn.functional.pad(names, (0, 1)),
    )


def arms(read: Callable[[Folders], Labelled], folders: Folders, seed: int) -> Arms:
    own = problem(read, folders, seed)
    assert own.names is not None
    others = {
        WITHOUT_NAMES: replace(own, names=None),
        WRONG_NAMES: replace(own, names=torch.roll(own.names, 3, 0)),
    }
    return {**own.arms(), **{name: one.arms()["mixmin"] for name, one in others.items()}}


ROWS = [
    Row(f"names-{read.__name__}", title, metric, partial(arms, read), trial=partial(problem, read))
    for read, title, metric in (
        (cifar, "CIFAR-10, 500 records, SigLIP", "accuracy"),
        (fashion, "Fashion-MNIST, 500 records, SigLIP at 160 px", "accuracy"),
        (xrays, "X-rays, 500 patients, SigLIP at 160 px", "AUROC"),
    )
]
