"""What a stage's result depends on, in a form that shows by name what has changed."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import mixmin
import proxies
from mixmin.config.names import identity
from mixmin.config.schema import Config
from mixmin.data.records import Records
from mixmin.privacy.plan import FINETUNE, LEARN_WEIGHTS
from mixmin.storage import digest, digest_files
from mixmin.tasks.base import PublicData

Fingerprint = dict[str, str]
"""Config keys with their values, and the names below with digests. To rename one takes a migration."""

PRIVATE_DATA, PUBLIC_DATA, SCORES = "digest.private_data", "digest.public_data", "digest.scores"
TEST_RECORDS, PUBLIC_ORDER = "digest.test_records", "digest.public_order"
THE_MIXTURE, THE_LINEAGE, THE_BACKBONE = "digest.mixture", "digest.lineage", "digest.backbone"
THE_MODEL, CANDIDATES, PRIVATE_INPUTS = "digest.model", "digest.candidates", "digest.private_inputs"
PRIVATE_CODES, GIVEN_INPUTS = "digest.private_codes", "digest.given_inputs"
SHARE, CODE, COMMIT = "automatic.share", "version.mixmin", "version.model"
_IN_WORDS = {
    PRIVATE_DATA: "the private data",
    PRIVATE_CODES: "the codes in the private data",
    PUBLIC_DATA: "the public data",
    SCORES: "the scores file",
    TEST_RECORDS: "the test records",
    PUBLIC_ORDER: "the order of the public data",
    THE_MIXTURE: "the mixture",
    THE_LINEAGE: "the lineage",
    THE_BACKBONE: "the backbone",
    THE_MODEL: "the model",
    CANDIDATES: "the candidates' models",
    SHARE: "the share that split.weights: auto chose",
    CODE: "the version of mixmin",
    COMMIT: "the Hub's commit of model.name",
}
WHILE_UNFINISHED = (CODE, COMMIT, PUBLIC_ORDER)
"""These could put the same noise on other gradients, which matters only while the key exists."""

ANY_ORDER = ".any_order"
"""After the name of some data, it names a second digest, which sorting the rows does not change."""

PRETRAIN = "pretrain"

# Any key that is not left out here counts, so a new one cannot be forgotten. These count by their digests.
_FILES = (
    *("private.path", "private.test.path", "private.image_root", "private.exclude", "private.blank"),
    "private.dictionary",
    *("public.*.path", "public.*.image_root", "public.*.blank", "public_models.*.model"),
)
_ALWAYS_LEFT_OUT = (
    *_FILES,
    "private.unit_name",
    "output",
    "compute.*",
    "evaluation.*",
    "privacy.ledger",
    "privacy.lifetime_*",
)
# What a stage leaves out either comes after it, or reaches it through the digest of an earlier result.
_LEFT_OUT = {
    LEARN_WEIGHTS: ("mixture.max_repeats", "pretrain.*", "finetune.*"),
    PRETRAIN: ("private.*", "privacy.*", "split.*", "public*", "mixture.*", "proxies.*", "finetune.*"),
    FINETUNE: ("public*", "mixture.*", "model.*", "proxies.*", "pretrain.*"),
}
_EXCEPT = {
    PRETRAIN: (
        "private.classes",
        "private.label_range",
        "private.columns.*",
        "private.decimal",
        "private.horizons",
        "private.series.*",
        "mixture.max_repeats",
    ),
    FINETUNE: ("mixture.method",),
}
_CALIBRATED_WITH_THE_WEIGHTS = ("finetune.steps", "finetune.sample_rate", "finetune.refit_*")


def settings(config: Config, stage: str) -> Fingerprint:
    """Of a resolved config, with its defaults. How the data is read shows in its digests as well, so of
    those keys the defaults are omitted."""
    left_out, kept = (*_ALWAYS_LEFT_OUT, *_LEFT_OUT[stage]), _EXCEPT.get(stage, ())
    if stage == LEARN_WEIGHTS and config.privacy.composition == "sequential":
        kept = _CALIBRATED_WITH_THE_WEIGHTS
    names = {"model.name": config.model.name, "proxies.kind": str(config.proxies.kind)}
    values = config.model_dump(exclude_none=True, exclude={"private", "public"})
    values |= config.model_dump(exclude_defaults=True, include={"private", "public"})
    return {
        key: json.dumps(identity(names[key]) if key in names else value, default=str)
        for key, value in flattened(values)
        if _matches(key, kept) or not _matches(key, left_out)
    }


def settings_in(fingerprint: Fingerprint) -> Fingerprint:
    """Without the digests of data and code."""
    return {key: value for key, value in fingerprint.items() if key.partition(".")[0] in Config.model_fields}


@cache
def source_digest() -> str:
    """Code can change while the version stays."""
    packages = (Path(package.__path__[0]) for package in (mixmin, proxies))
    return digest([digest_files(file) for package in packages for file in sorted(package.rglob("*.py"))])


def of_records(name: str, records: Records[Any]) -> Fingerprint:
    return {name: records.digest(), name + ANY_ORDER: records.digest(ordered=False)}


def of_private(records: Records[Any]) -> Fingerprint:
    codes = {PRIVATE_CODES: records.digest_of_codes()}
    return of_records(PRIVATE_DATA, records) | of_inputs(records) | codes


def of_inputs(records: Records[Any] | None, name: str = PRIVATE_INPUTS) -> Fingerprint:
    """By this the ledger knows the same people under another outcome. `changes` passes over it."""
    if records is None:
        return {}
    inputs = sorted(zip(records.contents.tolist(), records.split_ids.tolist(), strict=True))
    return {name + ANY_ORDER: digest(inputs)}


def of_public(public: PublicData[Any]) -> Fingerprint:
    return {PUBLIC_DATA: public.digest, PUBLIC_DATA + ANY_ORDER: public.digest_in_any_order}


def changes(before: Fingerprint, now: Fingerprint, *, finished: bool = False) -> list[str]:
    """A `finished` result serves its rows in any order. Noise that is still in use serves only one."""

    def is_same(key: str) -> bool:
        if key == PRIVATE_CODES and key not in before:  # It was charged when a code was read as a number.
            return True
        unordered = before.get(key + ANY_ORDER) if finished else None
        return before.get(key) == now.get(key) or (
            unordered is not None and unordered == now.get(key + ANY_ORDER)
        )

    return sorted(
        key for key in before.keys() | now.keys() if not key.endswith(ANY_ORDER) and not is_same(key)
    )


def has_same_records(finished: Fingerprint, records: Records[Any]) -> bool:
    return PRIVATE_DATA not in changes(finished, of_records(PRIVATE_DATA, records), finished=True)


def listed(names: list[str]) -> str:
    return ", ".join(_IN_WORDS.get(name, name) for name in names[:6]) + (", ..." if len(names) > 6 else "")


def flattened(section: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
