"""Canaries that an attacker could put into the data. All of the audits that depends on the task is here."""

from __future__ import annotations

import json
import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from audit.bounds import Array
from audit.setting import Setting
from mixmin.config.data import Private
from mixmin.data.labels import NEGATIVE, POSITIVE, Labels
from mixmin.data.records import Records, string_array
from mixmin.errors import InputError

_SECRET_LETTERS = 16
_RECORD_NAMES = {"array": "array", "image": "image", "text": "text", "table": "row"}

Losses = Callable[[Array], Array]
"""From what the task's `apply` gives for the records, to a loss for each."""


@dataclass(frozen=True)
class InputCanaries:
    name: str
    records: Records[Any]
    """Each canary is a unit of these."""
    losses: Losses


def input_canaries(setting: Setting, ids: list[str], spare: Records[Any]) -> InputCanaries:
    """A canary for each id at most. `spare` are records that the game does not otherwise train on."""
    if setting.run.task.likelihood == "sequence":
        return _repeated_secrets(setting, ids)
    if not len(spare):
        raise InputError("no record is left to be a canary; lower --background")
    config, random = setting.run.config, setting.key.generator("mislabelled")
    records = spare.select(np.sort(random.permutation(len(spare))[: len(ids)]))
    if config.task == "regression":
        labels, losses = _far_numbers(records, spare)
    elif config.task == "survival":
        labels, losses = _other_fates(records, (config.private.horizons or ())[-1])
    else:
        labels, losses = _wrong_classes(records, random, exclusive=config.task == "multiclass")
    canaries = replace(records, ids=string_array(ids[: len(records)]), labels=labels)
    return InputCanaries(f"mislabelled {_RECORD_NAMES[config.input_kind]}", canaries, losses)


def _far_numbers(records: Records[Any], spare: Records[Any]) -> tuple[Labels, Losses]:
    low, middle, high = (float(np.nanquantile(spare.labels, level)) for level in (0, 0.5, 1))
    labels = np.where(records.labels > middle, low, high)
    return labels, lambda predictions: np.abs(predictions - labels)[:, 0]


def _other_fates(records: Records[Any], horizon: float) -> tuple[Labels, Losses]:
    """Whoever had the event is spared for long, and everybody else has it at once."""
    spared = records.labels[:, 1:] == 1
    labels = np.where(spared, [2 * horizon, 0], [horizon / 100, 1])
    return labels, lambda risks: -np.log(np.where(spared[:, 0], 1 - risks[:, -1], risks[:, -1]) + 1e-30)


def _wrong_classes(
    records: Records[Any], random: np.random.Generator, *, exclusive: bool
) -> tuple[Labels, Losses]:
    wrong = records.labels != POSITIVE
    if exclusive:
        wrong = np.eye(wrong.shape[1], dtype=np.bool_)[np.argmax(wrong * random.random(wrong.shape), axis=1)]
    labels = np.where(wrong, POSITIVE, NEGATIVE).astype(np.int8)

    def losses(probabilities: Array) -> Array:
        chances = np.where(wrong, probabilities, 1.0 if exclusive else 1 - probabilities)
        return np.asarray(-np.log(np.maximum(chances, 1e-30)).sum(axis=1))

    return labels, losses


def _repeated_secrets(setting: Setting, ids: list[str]) -> InputCanaries:
    alphabet = list(string.ascii_letters + string.digits)
    secrets = setting.key.generator("secrets").choice(alphabet, (len(ids), _SECRET_LETTERS))
    lines = [
        json.dumps({"user": user, "text": "".join(secret)}) + "\n"
        for user, secret in zip(ids, secrets, strict=True)
    ]
    with TemporaryDirectory() as folder:
        file = Path(folder, "secrets.jsonl")
        file.write_text("".join(line * setting.records_per_canary for line in lines), encoding="utf-8")
        records = setting.run.task.read(Private(name="canaries", path=str(file), input="text", unit="user"))
    return InputCanaries("repeated secret", records, lambda measured: measured[:, 0] / measured[:, 1])
