"""What each stage's result depends on, in a form that shows by name what has changed."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from mixmin.config.names import identity
from mixmin.config.schema import Config

Inputs = dict[str, str]

PRIVATE_DATA, PUBLIC_DATA, SCORES = "the private data", "the public data", "the scores file"
VERSION = "the version of mixmin"

_PRIVATE = ("task", "seed", "private.*", "privacy.*", "split.*", "mixture.method")
_SETTINGS = {
    "learn_weights": (*_PRIVATE, "public.*", "mixture.*", "model.*", "proxies.*"),
    "pretrain": ("task", "seed", "private.classes", "model.*", "pretrain.*"),
    "finetune": (*_PRIVATE, "finetune.*"),
}
# Files are known by their contents, and these other keys do not reach a mechanism.
_FILES = ("private.path", "private.test.path", "private.image_root", "public.*.path", "public.*.image_root")
_IGNORED = (*_FILES, "privacy.ledger", "privacy.lifetime_*", "mixture.max_repeats")


def settings(config: Config, stage: str) -> Inputs:
    """Keys at their defaults are left out, so that a key which a later version adds changes nothing.

    A default itself must therefore never change: a stored run could not tell.
    """
    patterns = _SETTINGS[stage]
    if stage == "learn_weights" and config.privacy.composition == "sequential":
        patterns += ("finetune.steps", "finetune.sample_rate", "finetune.refit_*")
    stated = dict(flattened(config.model_dump(exclude_defaults=True)))
    stated |= {key: identity(stated[key]) for key in ("model.name", "proxies.kind") if key in stated}
    return {
        key: json.dumps(value, default=str)
        for key, value in stated.items()
        if _matches(key, patterns) and not _matches(key, _IGNORED)
    }


def changes(before: Inputs, now: Inputs) -> list[str]:
    return sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))


def listed(names: list[str]) -> str:
    return ", ".join(names[:6]) + (", ..." if len(names) > 6 else "")


def flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
