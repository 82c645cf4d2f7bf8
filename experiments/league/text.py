"""The league's text rows. Every arm trains a head on a frozen encoder, over a text's first 64 tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from experiments.league.frozen import stored_array
from experiments.league.head_arms import Problem
from experiments.league.row import Arms, Folders, Row
from mixmin.config.sections import Model
from mixmin.data.disk_array import DiskArray
from mixmin.data.records import Records, string_array
from mixmin.models.encoders import TextClassifier, initial_encoder
from mixmin.models.label_words import start_from_words
from mixmin.models.stored import StoredModel
from mixmin.storage import cached, digest
from mixmin.tasks.supervised.sources import Labelled
from proxies.text import PAD

CLASSES = ("negative", "positive")
MINILM = Model(name="sentence-transformers/all-MiniLM-L6-v2", max_length=64, readout="mean")
DISTILBERT = Model(name="distilbert/distilbert-base-uncased", max_length=64, readout="mean")
WITH_WORDS = Model(
    name=DISTILBERT.name, max_length=64, label_words={"negative": "terrible", "positive": "great"}
)
SENTIMENT = Model(name="distilbert/distilbert-base-uncased-finetuned-sst-2-english", max_length=128)
DOMAINS = ("kitchen_housewares", "dvd", "software", "MR")

_PUBLIC_REVIEWS, _PRIVATE_REVIEWS, _TEST_REVIEWS, _PHRASES = 400, 1000, 400, 1000
_BATCH_SIZE = 128


def reviews(folders: Folders, seed: int, *, domain: str) -> tuple[Problem, Problem]:
    """A domain's reviews are dealt anew at each seed, and the other fifteen domains are the sources. In the
    second problem, most of those mislead."""
    records = _reviews(folders)
    domains, random = records.attributes["domain"], np.random.default_rng(seed)
    private = records.select(random.permutation(np.flatnonzero(domains == domain)))
    train, test = (
        private.select((np.arange(len(private)) < _PRIVATE_REVIEWS) == side) for side in (True, False)
    )
    others = sorted(set(domains) - {domain})
    public = records.select(
        np.concatenate([np.flatnonzero(domains == one)[:_PUBLIC_REVIEWS] for one in others])
    )
    problem = Problem("multiclass", train, test, public, "domain", records.store.shape[1], folders.work, seed)

    is_turned = np.isin(public.attributes["domain"], random.permutation(others)[: (len(others) + 1) // 2])
    turned = replace(public, labels=np.where(is_turned[:, None], 1 - public.labels, public.labels))
    return problem, replace(problem, public=turned)


def review_arms(folders: Folders, seed: int, *, domain: str) -> Arms:
    problem, turned = reviews(folders, seed, domain=domain)
    misled = turned.arms()
    return {
        **problem.arms(),
        "mixmin, with 8 of 15 sources' labels turned round": misled["mixmin"],
        "Public data alone, with 8 of 15 sources' labels turned round": misled["public"],
    }


def _misled(folders: Folders, seed: int, *, domain: str) -> Problem:
    return reviews(folders, seed, domain=domain)[1]


def sst2(folders: Folders, seed: int) -> Arms:
    """The same training phrases at each seed, and GLUE's development set to test on."""
    new, worded = (phrases(folders, spec, seed) for spec in (DISTILBERT, WITH_WORDS))
    return {
        **new.arms(),
        "mixmin, from the label words": worded.arms()["mixmin"],
        "The label words alone, with no private data": worded.arms()["public"],
    }


def _with_biases(head: torch.nn.Module) -> torch.Tensor:
    return torch.cat([head.get_parameter("weight"), head.get_parameter("bias")[:, None]], dim=1).detach()


def from_a_classifier(folders: Folders, seed: int, *, domain: str) -> Problem:
    """No public set, and a sentiment classifier that was trained on SST-2 as the model."""
    table = pq.read_table(folders.file("text/mtl16/mtl16.parquet"))
    table = table.filter(~pc.field("repeat") & (pc.field("domain") == domain))
    rows = table.take(
        np.random.default_rng(0).permutation(len(table))[: _PRIVATE_REVIEWS + _TEST_REVIEWS]
    ).to_pydict()
    records = _records(encoded(folders.work, SENTIMENT, rows["text"]), rows["label"])
    is_private = np.random.default_rng(seed).permutation(len(records)) < _PRIVATE_REVIEWS
    parts, head = (
        (records.select(is_private), records.select(~is_private)),
        _with_biases(_encoder(SENTIMENT).head),
    )
    return Problem("multiclass", *parts, None, None, records.store.shape[1], folders.work, seed, head)


def phrases(folders: Folders, spec: Model, seed: int, size: int | None = _PHRASES) -> Problem:
    table = pq.read_table(folders.file("text/sst2/sst2.parquet"))
    splits = np.array(table["split"])
    train = np.random.default_rng(0).permutation(np.flatnonzero(splits == "train"))[:size]
    train = train[np.argsort(pc.utf8_length(table["text"]).to_numpy()[train], kind="stable")]  # Less padding.
    rows = table.take(np.concatenate([train, np.flatnonzero(splits == "dev")])).to_pydict()
    records = _records(encoded(folders.work, spec, rows["text"]), rows["label"])
    private, test = records.select(records.rows < len(train)), records.select(records.rows >= len(train))
    head = _with_biases(_encoder(spec).head) if spec.label_words else None
    return Problem("multiclass", private, test, None, None, records.store.shape[1], folders.work, seed, head)


@cache
def _reviews(folders: Folders) -> Labelled:
    table = pq.read_table(folders.file("text/mtl16/mtl16.parquet")).filter(~pc.field("repeat"))
    domains, random, chosen = np.array(table["domain"]), np.random.default_rng(0), []
    for domain in sorted(set(domains)):
        size = None if domain in DOMAINS else _PUBLIC_REVIEWS
        chosen.append(random.permutation(np.flatnonzero(domains == domain))[:size])
    rows = table.take(np.concatenate(chosen)).to_pydict()
    records = _records(encoded(folders.work, MINILM, rows["text"]), rows["label"])
    return replace(records, attributes={"domain": string_array(rows["domain"])})


def encoded(work: Path, spec: Model, texts: Sequence[str]) -> DiskArray:
    """What the head is given. Each batch is cached as it ends."""

    @torch.no_grad()
    def encode(batch: Sequence[str], folder: Path) -> None:
        model = _encoder(spec)
        given = model.tokenizer(list(batch), truncation=True, max_length=spec.max_length).input_ids
        tokens = torch.tensor([ids + [PAD] * (spec.max_length - len(ids)) for ids in given])
        np.save(
            folder / "features.npy",
            torch.cat(
                [model.features(part[:, : int((part != PAD).sum(dim=1).max())]) for part in tokens.split(32)]
            ).float(),
        )

    batches = (texts[start : start + _BATCH_SIZE] for start in range(0, len(texts), _BATCH_SIZE))
    key = spec.model_dump_json()
    folders = [cached(work / "features" / digest(key, batch), partial(encode, batch)) for batch in batches]
    return stored_array(work, np.concatenate([np.load(folder / "features.npy") for folder in folders]))


def _encoder(spec: Model) -> TextClassifier:
    return _loaded(spec.model_dump_json())


@cache
def _loaded(written: str) -> TextClassifier:
    spec = Model.model_validate_json(written)
    classes = (
        tuple(map(str.upper, CLASSES)) if spec.name == SENTIMENT.name else CLASSES
    )  # So that it keeps its head.
    model = initial_encoder(spec, stored := StoredModel.on_hub(spec.name), classes)
    if spec.label_words:
        start_from_words(model, spec, stored, CLASSES)
    return model


def _records(store: DiskArray, labels: Sequence[int]) -> Labelled:
    contents = string_array([str(row) for row in range(len(store))])
    return Records(store, np.arange(len(store)), contents, None, np.eye(2, dtype=np.int8)[labels], CLASSES)


ROWS = [
    *(
        Row(
            f"reviews-{name.lower()}",
            f"Reviews, {title}",
            "accuracy",
            partial(review_arms, domain=name),
            trial=partial(_misled, domain=name),
        )
        for name, title in zip(DOMAINS, ("kitchen goods", "DVDs", "software", "films (MR)"), strict=True)
    ),
    *(
        Row(
            f"sentiment-{name}",
            f"Reviews, {title}, from a classifier",
            "accuracy",
            lambda folders, seed, name=name: from_a_classifier(folders, seed, domain=name).arms(),  # type: ignore[misc]
            trial=partial(from_a_classifier, domain=name),
        )
        for name, title in zip(DOMAINS, ("kitchen goods", "DVDs", "software"), strict=False)
    ),
    Row(
        "sst2",
        f"SST-2, {_PHRASES:,} phrases",
        "accuracy",
        sst2,
        trial=lambda folders, seed: phrases(folders, DISTILBERT, seed),
    ),
]
