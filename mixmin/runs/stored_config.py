"""The config as it was resolved, kept with the run. Keys that the file leaves out come from here."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import TypeAdapter

from mixmin import migration
from mixmin.config.defaults import DEFAULTS
from mixmin.config.names import identity
from mixmin.config.schema import Config
from mixmin.config.section import Section
from mixmin.config.sections import Finetune, Mixture, Model, Pretrain, Proxies, Split
from mixmin.errors import InputError, explained
from mixmin.runs.folder import WEIGHTS, RunFolder
from mixmin.storage import digest, read_json, write_json

_SECTIONS: dict[str, type[Section]] = {
    "split": Split,
    "mixture": Mixture,
    "model": Model,
    "proxies": Proxies,
    "pretrain": Pretrain,
    "finetune": Finetune,
}
# These name a model or its code. Like the data and the budget, they are always the file's to say.
_NAMING = ("model.name", "model.pretrained", "model.args", "model.prompts", "proxies.kind", "proxies.args")
_KEPT = (
    "seed",
    "privacy.composition",
    "private.sent_only",
    *(
        key
        for name, section in _SECTIONS.items()
        for key in (f"{name}.{field}" for field in section.model_fields)
        if key not in _NAMING
    ),
)
_FOR_PRETRAINING = ("seed", "task", "modality", "public", "mixture", "model", "pretrain")


@dataclass(frozen=True)
class StoredConfig:
    settings: dict[str, Any] = field(default_factory=dict)
    """By dotted key."""
    given: list[str] = field(default_factory=list)
    """The keys that the user had written."""
    basis: dict[str, str] = field(default_factory=dict)
    """Digests of the other keys that defaults follow from."""

    @classmethod
    def of(cls, config: Config, held: Collection[str] = ()) -> StoredConfig:
        settings = {key: config.value_of(key) for key in _KEPT}
        given = [key for key in _KEPT if config.gives(key) or key in held]
        # That there is nothing to learn holds only until the public data gains a source.
        if settings["mixture.method"] == "uniform" and "mixture.method" not in given:
            del settings["mixture.method"]
        return cls(settings, given, _basis(config))

    def keeping(self, keys: Collection[str], before: StoredConfig) -> StoredConfig:
        """With these keys as they were."""
        settings = self.settings | {key: value for key, value in before.settings.items() if key in keys}
        given = [key for key in _KEPT if key in (before.given if key in keys else self.given)]
        return StoredConfig(settings, given, self.basis)

    def for_pretraining(self) -> StoredConfig:
        """What another machine needs. All of it is public."""

        def is_needed(key: str) -> bool:
            return key.partition(".")[0] in _FOR_PRETRAINING

        return StoredConfig(
            {key: value for key, value in self.settings.items() if is_needed(key)},
            list(filter(is_needed, self.given)),
            {key: value for key, value in self.basis.items() if is_needed(key)},
        )

    def left_out_of(self, config: Config, *, rerun: bool) -> dict[str, Any]:
        """The values of the keys that `config` leaves out.

        A user who changes something, or asks to pay again, and has taken a key out, means its default.
        """
        stored = {key: self.settings[key] for key in _KEPT if key in self.settings}
        now = _basis(config) | {key: config.value_of(key) for key in stored if config.gives(key)}
        # Without a basis these are only defaults, and say nothing of what the user had written.
        before = self.basis | stored if self.basis else {}
        changed = {key for key, value in now.items() if before.get(key, value) != value}
        taken_out = {key for key in self.given if not config.gives(key)} if rerun or changed else set()
        outdated = taken_out | {
            key for key, one in DEFAULTS.items() if (changed | taken_out) & {*one.follows}
        }
        return {
            key: _checked(config, key, value)
            for key, value in stored.items()
            if not config.gives(key) and key not in outdated
        }


def read_config(folder: RunFolder, config: Config) -> StoredConfig:
    """A machine that only pretrains has release/ alone, whose weights say what they were learned for."""
    if folder.config.exists():
        file, content = folder.config, migration.read_stored_config(folder.config, config)
    else:
        try:
            file, content = folder.release / WEIGHTS, read_json(folder.release / WEIGHTS)
        except InputError:
            return StoredConfig()
        content = migration.config_in_weights(content, config)
    with explained(f"{file} is damaged"):
        return TypeAdapter(StoredConfig).validate_python(content)


def write_config(folder: RunFolder, stored: StoredConfig) -> None:
    write_json(folder.config, {"format": 2, **asdict(stored)})


def _basis(config: Config) -> dict[str, str]:
    values: Mapping[str, object] = {
        "task": config.task,
        "modality": config.input_kind,
        "private.unit": config.private.unit,
        "public": {name: spec.split_by for name, spec in config.public.items()}
        | dict.fromkeys(config.public_models, "model"),
        "model.name": identity(config.model.name),
        "model.pretrained": config.model.pretrained,
        "proxies.kind": config.proxies.kind is None,
    }
    return {key: digest(value)[:12] for key, value in values.items()}


def _checked(config: Config, key: str, value: object) -> object:
    if value == config.value_of(key):
        return value
    name, _, last = key.rpartition(".")
    info = type(getattr(config, name) if name else config).model_fields[last]
    with explained(f"the stored config of {config.output} is damaged at {key}"):
        return TypeAdapter(info.rebuild_annotation()).validate_python(value)
