"""A run's config: its keys, with the defaults that follow from them, and checked against each other."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import PrivateAttr, model_validator

from mixmin.config.checks import check_keys, check_stages
from mixmin.config.data import PublicModel
from mixmin.config.defaults import DEFAULTS
from mixmin.config.names import local_folder
from mixmin.config.section import Section
from mixmin.config.sections import Keys, Mixture, Pretrain
from mixmin.config.tables import with_shared_keys


class Config(Keys):
    """One run, from the data to the released model."""

    _is_what_if: bool = PrivateAttr(default=False)

    def gives(self, key: str) -> bool:
        """Whether the user wrote this dotted key."""
        section, last = self._place_of(key)
        return last in section.model_fields_set

    def value_of(self, key: str) -> Any:
        """Of a dotted key, also where its stage is idle."""
        return getattr(*self._place_of(key))

    def with_defaults(self, values: Mapping[str, Any]) -> Self:
        """With these values, by dotted key, for the keys that the user left out."""
        update: dict[str, Any] = {}
        for key, value in values.items():
            if not self.gives(key) and value != self.value_of(key):
                (section, last), name = self._place_of(key), key.partition(".")[0]
                update[name] = value if section is self else update.get(name, section).filled({last: value})
        return self.model_copy(update=update) if update else self

    def _place_of(self, key: str) -> tuple[Section, str]:
        name, _, last = key.rpartition(".")
        return getattr(self, name).declared if name else self, last

    def what_if(self, epsilon: float, output: Path) -> Self:
        """This run at another ε, outside the guarantee and the ledger's total."""
        privacy = self.privacy.model_copy(update={"epsilon": float(epsilon)})
        evaluation = self.evaluation.model_copy(update={"release": False})
        copy = self.model_copy(update={"privacy": privacy, "output": output, "evaluation": evaluation})
        copy._is_what_if = True
        return copy

    @property
    def not_private_because(self) -> str | None:
        if self.privacy.epsilon == math.inf:
            return "privacy.epsilon is inf, so nothing was clipped or noised"
        if self.privacy.insecure_seed is not None:
            return "privacy.insecure_seed fixed the noise, so it can be rebuilt and taken away"
        if self._is_what_if:
            return "it is one of the runs of `mixmin compare`, which the ledger's total leaves out"
        return None

    @property
    def chooses_share(self) -> bool:
        return self.split.weights == "auto" and self.mixture.method == "learned"

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        declared = {"mixture": self.mixture.declared, "pretrain": self.pretrain.declared, **(update or {})}
        keys = super().model_copy(update=declared)
        return super().model_copy(update=declared | _idle_stages(keys), deep=deep)

    @model_validator(mode="before")
    @classmethod
    def _sections_agree(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            return written
        written = _with_models_apart(written)
        keys = Keys.model_validate(with_shared_keys(written))
        for key, default in DEFAULTS.items():
            name, _, last = key.partition(".")
            if default.value and last not in (section := getattr(keys, name)).model_fields_set:
                keys = keys.model_copy(update={name: section.filled({last: default.value(keys)})})
        check_keys(keys)
        keys = keys.model_copy(update=_idle_stages(keys))
        check_stages(keys)
        return {name: getattr(keys, name) for name in keys.model_fields_set}


def _with_models_apart(written: dict[str, Any]) -> dict[str, Any]:
    public, model = written.get("public"), written.get("model")
    if (
        written.get("modality") == "table"
        and isinstance(model, dict)
        and isinstance(name := model.get("name"), str)
        and local_folder(name)
    ):
        # A table's model starts from its sources, so the release becomes one.
        public = {**(public or {}), "start": {"model": name}}
        written = written | {
            "model": {key: own for key, own in model.items() if key not in ("name", "pretrained")}
        }
    entries = public.items() if isinstance(public, dict) else ()
    if not (models := {name: own for name, own in entries if isinstance(own, dict) and own.get("model")}):
        return written
    written = written | {
        "public": {name: own for name, own in entries if name not in models},
        "public_models": models,
    }
    first = next(iter(models.values()))["model"]
    if written.get("modality") in ("table", "array") or not isinstance(
        model := written.get("model", {}), dict
    ):
        return written
    return written | {"model": {"name": PublicModel(model=first).model} | model}


def _idle_stages(keys: Keys) -> dict[str, Section]:
    """Without sources there is nothing to mix, and at ε = 0 the mixture stays at its prior."""
    mixture, idle = keys.mixture, dict[str, Section]()
    if not keys.public:
        idle["pretrain"] = Pretrain().filled({"steps": 0}).in_place_of(keys.pretrain)
    if not keys.has_sources:
        idle["mixture"] = Mixture().filled({"method": "uniform"}).in_place_of(mixture)
    elif keys.privacy.epsilon == 0 and mixture.method == "learned":
        at_prior = mixture.model_copy(update={"prior": mixture.prior})
        method = "uniform" if mixture.prior == "uniform" else "fixed"
        idle["mixture"] = at_prior.filled({"method": method}).in_place_of(mixture)
    return idle
