"""A transformers encoder with a head: tokens in, logits out. An export loads with `from_pretrained`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mixmin.config.names import DESCRIPTION
from mixmin.config.sections import Model
from mixmin.errors import InputError, explained
from mixmin.models.mean_readout import ask_for_the_mean, average_tokens, reads_the_mean
from mixmin.models.predictor import Predictor
from mixmin.models.stored import SAFETENSORS, StoredModel
from mixmin.models.transformers_loader import (
    is_in_the_head,
    library,
    read_config,
    read_network,
    read_tokenizer,
)
from mixmin.storage import read_json
from proxies.text import PAD

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

_LONGEST_MADE_UP = 32
_PROBLEM_TYPES = {"multiclass": "single_label_classification", "regression": "regression"}


class TextClassifier(Predictor):
    """Takes [records, max_length] tokens, filled up at the end with `PAD`."""

    def __init__(self, network: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, max_length: int) -> None:
        super().__init__()
        self.network, self.tokenizer, self.max_length = network, tokenizer, max_length
        self.lengths = _lengths
        self.find_head()

    def forward(self, tokens: Tensor) -> Tensor:
        present = tokens != PAD
        ids = torch.where(present, tokens.long(), self.tokenizer.pad_token_id)
        logits: Tensor = self.network(input_ids=ids, attention_mask=present.long()).logits
        return logits.float()

    @property
    def preprocessing(self) -> object:
        """ModernBERT pools by a setting, which shows in none of its layers."""
        return {"mean": reads_the_mean(self.network.config)}

    def made_up_inputs(self, count: int) -> Tensor:
        generator, longest = torch.Generator().manual_seed(0), min(self.max_length, _LONGEST_MADE_UP)
        words = torch.randint(len(self.tokenizer), (count, longest), generator=generator)
        texts = self.tokenizer.batch_decode([row[: 2 + at * 5 % longest] for at, row in enumerate(words)])
        return self.tokens_of(texts)

    def tokens_of(self, texts: Sequence[str]) -> Tensor:
        rows = torch.full((len(texts), self.max_length), PAD, dtype=torch.int32)
        for row, text in zip(rows, texts, strict=True):
            ids = self.tokenizer(text).input_ids[: self.max_length]
            row[: len(ids)] = torch.tensor(ids)
        return rows

    def inputs_for(self, other: TextClassifier) -> Callable[[Tensor], Tensor]:
        if self.tokenizer.get_vocab() == other.tokenizer.get_vocab():
            return lambda tokens: tokens[:, : other.max_length]
        return lambda tokens: other.tokens_of(
            [self.tokenizer.decode(row[row != PAD], skip_special_tokens=True) for row in tokens]
        )


def _lengths(tokens: Tensor) -> Tensor:
    return (tokens != PAD).sum(dim=1)


def initial_encoder(spec: Model, stored: StoredModel, outputs: tuple[str, ...]) -> TextClassifier:
    """The model before pretraining. It gets a head of zeros, unless its own has these classes."""
    with explained(f"model: cannot build {spec.name}"):
        with stored.reading(*[SAFETENSORS] if spec.pretrained else []) as folder:
            published, tokenizer = read_config(folder, {}), read_tokenizer(folder)
            settings = read_config(folder, {"num_labels": len(outputs), **stored.settings(spec.args)})
            is_new_readout = spec.readout == "mean" and not reads_the_mean(published)
            has_new_layer = is_new_readout and ask_for_the_mean(settings)
            auto = library().AutoModelForSequenceClassification
            if spec.pretrained:
                network = read_network(
                    auto, folder, settings, _is_in_the_head_or_last_layer if has_new_layer else is_in_the_head
                )
            else:
                network = auto.from_config(settings, trust_remote_code=False, dtype="float32")
        if tokenizer.pad_token_id is None or not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"model.name: to classify text it must be an encoder such as BERT, with a tokenizer.json and "
                f"a padding token, and {spec.name} lacks one of these"
            )
        if (most := most_tokens(settings) or spec.max_length) < spec.max_length:
            raise InputError(f"model.max_length: it is {spec.max_length}, and the model takes {most} tokens")
        require_room_for_text(tokenizer, spec.max_length)
        model = TextClassifier(network, tokenizer, spec.max_length)
        if has_new_layer:
            tokens = model.made_up_inputs(2)[-1]
            average_tokens(network, tokens[None, tokens != PAD].long())
    was_classifier = type(network).__name__ in (published.architectures or ()) and not is_new_readout
    if spec.pretrained and not was_classifier:
        _pass_on_the_first_state(model)
    if spec.pretrained and not (was_classifier and tuple(published.id2label.values()) == outputs):
        for parameter in model.head.parameters():
            nn.init.zeros_(parameter)
    return model


def _is_in_the_head_or_last_layer(network: PreTrainedModel, name: str) -> bool:
    layer = next(filter(str.isdigit, name.split(".")), None)
    return is_in_the_head(network, name) or layer == str(network.config.num_hidden_layers - 1)


def most_tokens(settings: PreTrainedConfig) -> int | None:
    """None where the model has no limit. RoBERTa's first two positions are taken by its padding."""
    positions: int | None = getattr(settings, "max_position_embeddings", None)
    return 512 if positions == 514 else positions


def require_room_for_text(tokenizer: PreTrainedTokenizerFast, max_length: int) -> None:
    if max_length <= (added := tokenizer.num_special_tokens_to_add()):
        raise InputError(f"model.max_length: it is {max_length}, and {added} tokens are added to every text")


def load_encoder(folder: Path) -> TextClassifier:
    description = read_json(folder / DESCRIPTION)
    with explained(f"cannot load the model in {folder}"):
        network = read_network(library().AutoModelForSequenceClassification, folder, read_config(folder, {}))
        return TextClassifier(network, read_tokenizer(folder), description["max_length"])


def published_encoder(stored: StoredModel, max_length: int) -> TextClassifier:
    """A classifier with its own head."""
    with explained(f"model: cannot load {stored.folder}"), stored.reading(SAFETENSORS) as folder:
        settings = read_config(folder, {})
        network = read_network(library().AutoModelForSequenceClassification, folder, settings)
        return TextClassifier(
            network, read_tokenizer(folder), min(max_length, most_tokens(settings) or max_length)
        )


def export_encoder(
    model: TextClassifier, task: str, outputs: tuple[str, ...], folder: Path
) -> dict[str, Any]:
    """With the `problem_type` by which `pipeline` chooses between a softmax, a sigmoid and neither."""
    settings = model.network.config
    settings.id2label = dict(enumerate(outputs))
    settings.label2id = {name: index for index, name in enumerate(outputs)}
    settings.problem_type = _PROBLEM_TYPES.get(task, "multi_label_classification")
    model.network.save_pretrained(folder)
    model.tokenizer.model_max_length = model.max_length
    model.tokenizer.save_pretrained(folder)
    return {"modality": "text", "max_length": model.max_length}


@torch.no_grad()
def _pass_on_the_first_state(model: TextClassifier) -> None:
    """Most architectures put a square layer between the first token's state and the head. It is new, or was
    trained for another task, and would scramble a frozen body's features; so it starts as the identity."""
    between: list[nn.Linear] = []

    def note(layer: nn.Linear, _: object, output: Tensor) -> None:
        if output.ndim == 2 and layer is not model.head and layer.in_features == layer.out_features:
            between.append(layer)

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    features = model.features(model.made_up_inputs(2))
    for hook in hooks:
        hook.remove()
    for layer in between:
        nn.init.eye_(layer.weight)
        if layer.bias is not None:
            # A ReLU would otherwise drop half of the state, whose entries are mostly within ±1.
            layer.bias.fill_(float(features.min() >= 0))
