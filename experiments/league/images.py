"""The league's image rows. Every arm trains a head on a frozen ImageNet ResNet-18."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from experiments.harness.datasets.fashion import CLASS_NAMES, Classes, as_file, choose_sources, read_fashion
from experiments.league.head_arms import OPACUS_AGAIN, OPACUS_ON_STAGES, Problem
from experiments.league.row import Arms, Folders, Row
from mixmin.config.sections import Model
from mixmin.data.disk_array import DiskArray
from mixmin.data.images.decode import decode
from mixmin.data.records import Records, string_array
from mixmin.models.families import initial_classifier, locate_classifier
from mixmin.storage import cached, digest
from mixmin.tasks.supervised.sources import Labelled

BODY, LAST_WIDTH = "resnet18.a1_in1k", 512
DOMAINS = ("photo", "art_painting", "cartoon", "sketch")
RARE_TARGETS: tuple[Classes, ...] = ((0, 6), (2, 4), (5, 7, 9), (1, 3), (3, 8))

XRAY_FILES = ("cxr/nih_private.parquet", "cxr/nih_public.parquet")
_PUBLIC_PATIENTS, _TEST_PATIENTS = 1000, 700
_FASHION_TRAIN, _FASHION_TEST, _FASHION_PUBLIC = 10_000, 5_000, 3_000
_RARE_RECORDS, _RARE_POSITIVES, _RARE_SOURCES = 2000, 50, 14
_BATCH_SIZE = 64


def xrays(folders: Folders, seed: int, *, names_known: bool) -> Problem:
    """The patients are dealt anew at each seed."""
    records = all_xrays(folders)
    patients, owners = records.units()
    place = np.random.default_rng(seed).permutation(len(patients))[owners]
    part = np.digitize(place, [_PUBLIC_PATIENTS, _PUBLIC_PATIENTS + _TEST_PATIENTS])
    public, test, train = (records.select(part == index) for index in range(3))
    if not names_known:
        public = replace(public, label_names=tuple(f"label {n}" for n in range(len(public.label_names))))
    return Problem("multilabel", train, test, public, "labels", LAST_WIDTH, folders.work, seed)


def xray_arms(folders: Folders, seed: int, *, names_known: bool) -> Arms:
    """Neither Opacus nor the uniform mixture reads a name, so both rows share those scores."""
    return {**xrays(folders, seed, names_known=names_known).arms(), **_whatever_the_names(folders, seed)}


@cache
def _whatever_the_names(folders: Folders, seed: int) -> Arms:
    arms = xrays(folders, seed, names_known=True).arms()
    shared = ("opacus", "uniform_opacus", "not_private", OPACUS_ON_STAGES, OPACUS_AGAIN)
    return {name: cache(arms[name]) for name in shared}


def rare_target(folders: Folders, seed: int, targets: Sequence[Classes] = RARE_TARGETS) -> Problem:
    """A union of classes that is none of the sources, and 2.5% of the private records. Seeds take turns."""
    train, others = _fashion(folders)
    target, sources = targets[seed % len(targets)], choose_sources(_RARE_SOURCES, tuple(targets), seed=0)
    train = _unions(train.select(np.random.default_rng(seed).permutation(len(train))), [target])
    negatives, positives = (np.flatnonzero(train.labels[:, 0] == label) for label in (0, 1))
    chosen = np.concatenate([positives[:_RARE_POSITIVES], negatives[: _RARE_RECORDS - _RARE_POSITIVES]])
    is_public = np.arange(len(others)) < _FASHION_PUBLIC
    public, test = _unions(others.select(is_public), sources), _unions(others.select(~is_public), [target])
    return Problem(
        "binary", train.select(np.sort(chosen)), test, public, "labels", LAST_WIDTH, folders.work, seed
    )


def ten_classes(folders: Folders, seed: int, *, size: int) -> Problem:
    train, test = _fashion(folders)
    train = train.select(np.random.default_rng(seed).permutation(len(train)) < size)
    return Problem("multiclass", train, test, None, None, LAST_WIDTH, folders.work, seed)


def pacs(folders: Folders, seed: int, *, domain: str) -> Problem:
    """A fifth of the domain is the test set, and the other three domains are the public sources."""
    records = _pacs(folders)
    is_private = records.attributes["domain"] == domain
    private, public = records.select(is_private), records.select(~is_private)
    is_test = np.random.default_rng(seed).permutation(len(private)) < len(private) // 5
    train, test = private.select(~is_test), private.select(is_test)
    return Problem("multiclass", train, test, public, "domain", LAST_WIDTH, folders.work, seed)


@cache
def all_xrays(folders: Folders) -> Labelled:
    table = pa.concat_tables(pq.read_table(folders.file(name)) for name in XRAY_FILES).to_pydict()
    findings = [set(cell.split("|")) - {"No Finding"} for cell in table["labels"]]
    names = sorted(set.union(*findings))
    labels = np.array([[name in found for name in names] for found in findings])
    records = as_records(
        encoded(folders.work, [cell["bytes"] for cell in table["image"]], resnet(128)), labels, names
    )
    return replace(records, ids=string_array(list(map(str, table["patient_id"]))))


@cache
def _fashion(folders: Folders) -> tuple[Labelled, Labelled]:
    """The first images of the training file, and those of the test file."""
    train, test = read_fashion("train", folders.fashion), read_fashion("t10k", folders.fashion)
    pixels, classes = (
        np.concatenate([first[:_FASHION_TRAIN], second[:_FASHION_TEST]])
        for first, second in zip(train, test, strict=True)
    )
    store = encoded(folders.work, list(map(as_file, pixels)), resnet(64))
    records = as_records(store, classes[:, None] == np.arange(len(CLASS_NAMES)), CLASS_NAMES)
    return records.select(records.rows < _FASHION_TRAIN), records.select(records.rows >= _FASHION_TRAIN)


@cache
def _pacs(folders: Folders) -> Labelled:
    table = pq.read_table(folders.file("pacs/pacs64.parquet")).to_pydict()
    names, store = (
        sorted(set(table["label"])),
        encoded(folders.work, [one["bytes"] for one in table["image"]], resnet(64)),
    )
    records = as_records(store, np.array(table["label"])[:, None] == names, list(map(str, names)))
    return replace(records, attributes={"domain": string_array(table["domain"])})


def resnet(size: int) -> Model:
    return Model(name=BODY, image_size=size, readout="stages")


def encoded(work: Path, images: list[bytes], spec: Model) -> DiskArray:
    """What the head is given for each image file."""

    @torch.no_grad()
    def encode(folder: Path) -> None:
        model = initial_classifier(spec, locate_classifier(spec), ("any",))
        batches = (images[start : start + _BATCH_SIZE] for start in range(0, len(images), _BATCH_SIZE))
        pixels = (np.stack([decode(image, model.form.shape) for image in batch]) for batch in batches)
        DiskArray.write(folder, (model.features(torch.from_numpy(one)).float().numpy() for one in pixels))

    return DiskArray(cached(work / "features" / digest(spec.name, spec.image_size, b"".join(images)), encode))


def as_records(store: DiskArray, labels: NDArray[np.bool_], names: Sequence[str]) -> Labelled:
    contents = string_array([f"{store.folder.name}/{row}" for row in range(len(store))])
    return Records(store, np.arange(len(store)), contents, None, labels.astype(np.int8), tuple(names))


def _unions(records: Labelled, unions: Sequence[Classes]) -> Labelled:
    labels = np.stack([records.labels[:, union].max(axis=1) for union in unions], axis=1)
    names = tuple(" or ".join(CLASS_NAMES[index] for index in union) for union in unions)
    return replace(records, labels=labels, label_names=names)


def _row(name: str, title: str, metric: str, problem: partial[Problem]) -> Row:
    def arms(folders: Folders, seed: int) -> Arms:
        return problem(folders, seed).arms()

    return Row(name, title, metric, arms, trial=problem)


ROWS = [
    Row(
        "xrays-known",
        "X-rays, label names known",
        "AUROC",
        partial(xray_arms, names_known=True),
        trial=partial(xrays, names_known=True),
    ),
    Row(
        "xrays-hidden",
        "X-rays, label names hidden",
        "AUROC",
        partial(xray_arms, names_known=False),
        trial=partial(xrays, names_known=False),
    ),
    _row("fashion-rare", "Fashion-MNIST, rare targets", "AUROC", partial(rare_target)),
    *(
        _row(
            f"fashion-{size}", f"Fashion-MNIST, {size:,} records", "accuracy", partial(ten_classes, size=size)
        )
        for size in (500, 10_000)
    ),
    *(
        _row(f"pacs-{name}", f"PACS, {name.replace('_', ' ')}", "accuracy", partial(pacs, domain=name))
        for name in DOMAINS
    ),
]
