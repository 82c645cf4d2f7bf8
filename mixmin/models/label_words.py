"""A head that starts from a masked language model's own words for the classes: "It was [MASK]. TEXT".

A sequence classifier reads the state of its first token, and the answer is in the state at the mask. But a
transformer knows the order of its tokens only by their position embeddings. So the tokenizer puts the mask
first, and the embeddings of the first few positions are reordered to match. The network then computes just
what the language model would, and the export is an ordinary classifier that needs no code of ours.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from tokenizers import Tokenizer, processors
from torch import Tensor, nn

from mixmin.config.sections import MASK, Model
from mixmin.errors import InputError, explained
from mixmin.models.encoders import TextClassifier, require_room_for_text
from mixmin.models.stored import SAFETENSORS, StoredModel
from mixmin.models.transformers_loader import library, read_config, read_network

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

# The head starts undecided on these, whichever word the model likes best (Zhao et al., arXiv:2102.09690).
_CONTENT_FREE = ("N/A", "Text.", "This is it.", "the one")


@torch.no_grad()
def start_from_words(
    model: TextClassifier, spec: Model, stored: StoredModel, outputs: tuple[str, ...]
) -> None:
    """Change `model` in place. A lone class's logit is its word's less that of the other word."""
    tokenizer, words = model.tokenizer, spec.label_words
    masked = _masked_model(spec, stored, tokenizer)
    first, last = tokenizer("").input_ids
    template = tokenizer(
        spec.template.replace(MASK, tokenizer.mask_token), add_special_tokens=False
    ).input_ids
    opening = [first, *template]
    at = opening.index(tokenizer.mask_token_id)
    order = [at, *range(at), *range(at + 1, len(opening))]

    texts = tokenizer(list(_CONTENT_FREE), add_special_tokens=False).input_ids
    natural = [torch.tensor([[*opening, *text, last]]) for text in texts]
    states = torch.stack([masked.base_model(input_ids=ids)[0][0, at] for ids in natural])
    _reorder_positions(model.network, natural[0], order)
    model.tokenizer = _opening_with(tokenizer, [opening[index] for index in order], last)
    require_room_for_text(model.tokenizer, model.max_length)
    reordered = [model.tokenizer(text, return_tensors="pt").input_ids for text in _CONTENT_FREE]
    found = model.network.base_model(input_ids=reordered[0])[0][0, 0]
    if not (model.has_linear_head and torch.allclose(found, states[0], atol=1e-3)):
        raise _unsuitable()

    names = [*outputs, *(name for name in words if name not in outputs)]
    slopes = _slopes(masked, states.mean(dim=0), _word_ids(tokenizer, {name: words[name] for name in names}))
    weight = slopes[:1] - slopes[1:] if len(outputs) == 1 else slopes - slopes.mean(dim=0)
    centre = torch.cat([model.features(ids) for ids in reordered]).mean(dim=0)
    model.head.load_state_dict({"weight": weight, "bias": -weight @ centre})


def _masked_model(spec: Model, stored: StoredModel, tokenizer: PreTrainedTokenizerFast) -> PreTrainedModel:
    with explained(f"model.label_words: cannot load {spec.name}"), stored.reading(SAFETENSORS) as folder:
        settings = read_config(folder, stored.settings(spec.args))
        kinds = [name.rpartition("For")[2] for name in settings.architectures or ()]
        if tokenizer.mask_token is None or not {"MaskedLM", "PreTraining"}.intersection(kinds):
            raise InputError(
                f"model.label_words: {spec.name} was not saved as a masked language model, so it has no "
                "words for a mask; take one such as distilbert/distilbert-base-uncased"
            )
        return read_network(library().AutoModelForMaskedLM, folder, settings).eval()


def _word_ids(tokenizer: PreTrainedTokenizerFast, words: Mapping[str, str]) -> list[int]:
    ids = []
    for name, word in words.items():
        tokens = tokenizer(f" {word.strip()}", add_special_tokens=False).input_ids
        if len(tokens) != 1 or tokens[0] == tokenizer.unk_token_id or tokens[0] in ids:
            raise InputError(
                f"model.label_words.{name}: each class needs a word of its own that is one token, and "
                f"{word!r} is {tokenizer.convert_ids_to_tokens(tokens)}"
            )
        ids += tokens
    return ids


def _slopes(masked: PreTrainedModel, state: Tensor, ids: list[int]) -> Tensor:
    """[words, width]: the language model's own head, made linear around `state`."""

    def logits(given: Tensor) -> Tensor:
        def replace(_: nn.Module, __: object, output: dict[str, Tensor]) -> None:
            output["last_hidden_state"] = given[None, None]

        with masked.base_model.register_forward_hook(replace):
            found: Tensor = masked(input_ids=torch.tensor([ids[:1]])).logits[0, 0, ids]
        return found

    slopes: Tensor = torch.autograd.functional.jacobian(logits, state)
    return slopes


def _reorder_positions(network: PreTrainedModel, ids: Tensor, order: list[int]) -> None:
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    if not isinstance(table, nn.Embedding):
        raise _unsuitable()
    seen: list[Tensor] = []  # RoBERTa does not count from 0.
    with table.register_forward_pre_hook(lambda _, given: seen.append(given[0].flatten())):
        network.base_model(input_ids=ids)
    table.weight[seen[0][: len(order)]] = table.weight[seen[0][order]]


def _opening_with(
    tokenizer: PreTrainedTokenizerFast, opening: list[int], last: int
) -> PreTrainedTokenizerFast:
    """Of the general class, since a model's own would put its usual opening back when it is loaded."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.post_processor = processors.TemplateProcessing(
        single="opening $A closing",
        special_tokens=[
            {"id": name, "ids": ids, "tokens": tokenizer.convert_ids_to_tokens(ids)}
            for name, ids in (("opening", opening), ("closing", [last]))
        ],
    )
    return library().PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        **tokenizer.special_tokens_map,
    )


def _unsuitable() -> InputError:
    return InputError(
        "model.label_words: it needs a model with absolute position embeddings, such as BERT, DistilBERT or "
        "RoBERTa; leave it out for a new head"
    )
