"""Starting, saving and loading a language model. transformers is slow to import, so that is put off."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from mixmin.config.names import DESCRIPTION, import_factory, local_folder, names_code
from mixmin.config.sections import Model
from mixmin.data.documents.chats import PLAIN_TEMPLATE, ChatTemplate
from mixmin.data.documents.tokens import Vocabulary
from mixmin.errors import InputError, explained, suggest
from mixmin.models.stored import SAFETENSORS, StoredModel
from mixmin.models.transformers_loader import (
    library,
    read_config,
    read_network,
    read_tokenizer,
    require_settings,
)
from mixmin.storage import read_json, write_json

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

_USUAL_VOCAB_SIZE = 8192
_INITIAL_NORM = 0.7


class LanguageModel(nn.Module):
    def __init__(self, network: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, max_length: int) -> None:
        super().__init__()
        self.network, self.tokenizer, self.max_length = network, tokenizer, max_length
        self.is_chat = False
        """Whether it was finetuned to answer, and not to continue."""


def locate(spec: Model) -> StoredModel | None:
    """The files that `spec` names, or None for a model that is built from code alone."""
    if names_code(spec.name) or _is_architecture(spec):
        return None
    folder = local_folder(spec.name)
    return StoredModel.local(folder) if folder else StoredModel.on_hub(spec.name, spec.args.get("revision"))


def new_vocab_size(spec: Model) -> int | None:
    """The size of the tokenizer to train, or None where the model brings its own."""
    return spec.vocab_size or (_USUAL_VOCAB_SIZE if _is_architecture(spec) else None)


def published_vocabulary(spec: Model, stored: StoredModel | None) -> Vocabulary:
    return vocabulary_of(_published_tokenizer(spec, stored))


def vocabulary_of(tokenizer: PreTrainedTokenizerFast) -> Vocabulary:
    first, last = tokenizer.bos_token_id, tokenizer.eos_token_id
    if last is None or not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError("model.name: its tokenizer needs a tokenizer.json, and a token that ends a text")
    own = tokenizer.chat_template and ChatTemplate(
        tokenizer.get_chat_template(), tokenizer.special_tokens_map
    )
    serialised = tokenizer.backend_tokenizer.to_str()
    return Vocabulary.of(serialised, last if first is None else first, last, own or None)


def start_model(spec: Model, stored: StoredModel | None, vocabulary: Vocabulary) -> LanguageModel:
    is_new = new_vocab_size(spec) is not None
    with explained(f"model: cannot build {spec.name}"):
        tokenizer = _wrapped(vocabulary, spec.max_length) if is_new else _published_tokenizer(spec, stored)
        sizes = _sizes(vocabulary) if is_new else {}
        if names_code(spec.name):
            network = _from_factory(spec, sizes)[0]
        elif stored is None:
            network = new_network(spec.name, spec.args, vocabulary, spec.max_length)
        elif spec.pretrained:
            with stored.reading(SAFETENSORS) as folder:
                network = _network_in(folder, stored.settings(spec.args))
        else:
            with stored.reading() as folder:
                shape = read_config(folder, {})
            network = _from_config(
                shape.model_type, shape.to_diff_dict() | stored.settings(spec.args) | sizes
            )
    positions = getattr(network.config, "max_position_embeddings", None) or spec.max_length
    if positions < spec.max_length:
        raise InputError(
            f"model.max_length: it is {spec.max_length}, and the model has {positions} positions"
        )
    if network.get_input_embeddings().num_embeddings < vocabulary.size:
        raise InputError(f"model: it has fewer embeddings than its tokenizer's {vocabulary.size} tokens")
    return LanguageModel(network.eval(), tokenizer, spec.max_length)


def new_network(
    architecture: str, args: Mapping[str, object], vocabulary: Vocabulary, length: int
) -> PreTrainedModel:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as KNOWN

    if architecture not in KNOWN:
        raise InputError(
            f"model.name: transformers has no causal architecture {architecture!r}; "
            f"{suggest(architecture, list(KNOWN))}"
        )
    usual = library().AutoConfig.for_model(architecture)
    require_settings(usual, args)
    positions = usual.attribute_map.get("max_position_embeddings", "max_position_embeddings")
    settings = {positions: length, **args, **_sizes(vocabulary)}
    if width := getattr(library().AutoConfig.for_model(architecture, **settings), "hidden_size", None):
        # The usual 0.02 suits a width near 1,000. A narrow model that starts so small is stuck at unigrams.
        settings.setdefault("initializer_range", _INITIAL_NORM / math.sqrt(width))
    return _from_config(architecture, settings)


def save_model(model: LanguageModel, folder: Path) -> None:
    model.network.save_pretrained(folder)
    if model.is_chat and not model.tokenizer.chat_template:
        model.tokenizer.chat_template = PLAIN_TEMPLATE
    model.tokenizer.save_pretrained(folder)
    description = {"format": 1, "task": "causal_lm", "max_length": model.max_length}
    write_json(folder / DESCRIPTION, description | ({"chat": True} if model.is_chat else {}))


def load_model(folder: Path) -> LanguageModel:
    description = read_json(folder / DESCRIPTION)
    with explained(f"cannot load the language model in {folder}"):
        network = _network_in(folder, {})
        model = LanguageModel(network.eval(), read_tokenizer(folder), description["max_length"])
    model.is_chat = description.get("chat", False)
    return model


def _is_architecture(spec: Model) -> bool:
    return not (spec.pretrained or names_code(spec.name) or "/" in spec.name or local_folder(spec.name))


def _sizes(vocabulary: Vocabulary) -> dict[str, object]:
    return {
        "vocab_size": vocabulary.size,
        "bos_token_id": vocabulary.first,
        "eos_token_id": vocabulary.last,
        "pad_token_id": None,
    }


def _wrapped(vocabulary: Vocabulary, max_length: int) -> PreTrainedTokenizerFast:
    first, last = map(vocabulary.tokenizer.id_to_token, (vocabulary.first, vocabulary.last))
    return library().PreTrainedTokenizerFast(
        tokenizer_object=vocabulary.tokenizer, bos_token=first, eos_token=last, model_max_length=max_length
    )


def _published_tokenizer(spec: Model, stored: StoredModel | None) -> PreTrainedTokenizerFast:
    with explained(f"model: cannot load the tokenizer of {spec.name}"):
        if stored is None:
            return _from_factory(spec, {})[1]
        with stored.reading() as folder:
            return read_tokenizer(folder)


def _from_factory(
    spec: Model, sizes: Mapping[str, object]
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """Given `vocab_size` and the special tokens it returns a model, and otherwise its tokenizer too."""
    made = import_factory(spec.name, "model.name")(**sizes, **spec.args)
    if isinstance(made, tuple) == bool(sizes):
        raise InputError(
            "model.name: give or return (model, tokenizer); with model.vocab_size a factory returns the model"
        )
    network, tokenizer = (made, None) if sizes else made
    if type(network) is not getattr(library(), type(network).__name__, None):
        raise InputError(
            f"model.name: the factory gives a {type(network).__name__}, which from_pretrained could not load "
            "again; return one of transformers' own causal language models"
        )
    return network.float(), tokenizer


def _from_config(architecture: str, settings: Mapping[str, object]) -> PreTrainedModel:
    config = library().AutoConfig.for_model(**{**settings, "model_type": architecture})
    return library().AutoModelForCausalLM.from_config(config, trust_remote_code=False, dtype="float32")


def _network_in(folder: Path, args: Mapping[str, object]) -> PreTrainedModel:
    return read_network(library().AutoModelForCausalLM, folder, read_config(folder, args))
