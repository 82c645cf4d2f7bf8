"""Reading what transformers saved. It is slow to import, so that is put off."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mixmin.errors import InputError, suggest
from mixmin.models.unfilled import refuse_unfilled

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast


def library() -> ModuleType:
    import transformers

    return transformers  # type: ignore[no-any-return]


def read_config(folder: Path, args: Mapping[str, object]) -> PreTrainedConfig:
    """`args` can only change settings of the architecture: the loader never sees them."""
    stored = library().AutoConfig.from_pretrained(folder, trust_remote_code=False)
    require_settings(stored, args)
    config: PreTrainedConfig = type(stored).from_dict(stored.get_config_dict(folder)[0], **args)
    return config


def require_settings(config: PreTrainedConfig, args: Mapping[str, object]) -> None:
    """A config takes any key, so a misspelt size would silently give a model of billions of parameters."""
    # A config keeps its choice of kernels under a private name.
    if unknown := [key for key in args if not hasattr(config, key) and not hasattr(config, f"_{key}")]:
        hint = suggest(unknown[0], list(config.to_dict()))
        raise InputError(f"args: {config.model_type} has no setting {unknown[0]!r}; {hint}")


def read_network(
    auto_class: Any,
    folder: Path,
    config: PreTrainedConfig,
    may_be_new: Callable[[PreTrainedModel, str], bool] = lambda _network, _name: False,
) -> PreTrainedModel:
    """Only from the files in `folder` itself, since its lineage speaks of no others.

    They must fill every tensor but those that `may_be_new`.
    """
    index = folder / "model.safetensors.index.json"
    shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ()
    elsewhere = {
        "adapter_config.json": (folder / "adapter_config.json").exists(),
        "transformers_weights in config.json": getattr(config, "transformers_weights", None),
        index.name: any(Path(shard).name != shard for shard in shards),
    }
    if pointer := next((name for name, points in elsewhere.items() if points), None):
        raise InputError(
            f"model.name: {pointer} in {folder} brings in other weights than the model's own; merge them, "
            "and save the whole model to a folder of its own"
        )
    network: PreTrainedModel
    network, report = auto_class.from_pretrained(
        folder,
        config=config,
        use_safetensors=True,
        trust_remote_code=False,
        dtype="float32",
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    for name, saved, needed in sorted(report["mismatched_keys"]):
        if not may_be_new(network, name):
            raise InputError(
                f"model.name: {name} is {list(saved)} in {folder} and {list(needed)} in the model, "
                "so it would stay random; take out the model.args that change its shape"
            )
    missing = [name for name in report["missing_keys"] if not may_be_new(network, name)]
    refuse_unfilled(folder, missing, report["unexpected_keys"])
    return network


def is_in_the_head(network: PreTrainedModel, name: str) -> bool:
    """Of a classifier: all that follows its body, and the pooler, which pretraining often has no use for."""
    first, *others = name.split(".")
    # CLIP's and SigLIP's classifiers have no part that they call their base.
    is_outside = (
        first == "classifier" if network.base_model is network else first != network.base_model_prefix
    )
    return is_outside or "pooler" in others


def read_tokenizer(folder: Path) -> PreTrainedTokenizerFast:
    return library().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
