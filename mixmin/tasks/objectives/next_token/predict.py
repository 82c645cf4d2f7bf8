"""Continuing prompts, and how the model card tells readers to do so without mixmin."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from mixmin.data.documents import Document
from mixmin.tasks.base import ModelCard, Prediction
from mixmin.tasks.modalities.text.models import load_model, vocabulary_of
from mixmin.training.ranks import Ranks

_NEW_TOKENS = 48


def continue_prompts(folder: Path, inputs: Sequence[str], ranks: Ranks) -> Iterator[Prediction]:
    """Greedily, and never with the same three tokens twice, since greedy decoding loops."""
    model = load_model(folder)
    network, vocabulary = model.network.to(ranks.device), vocabulary_of(model.tokenizer)
    for prompt, tokens in vocabulary.encode(map(Document, inputs)):
        context = tokens[:-1][-max(model.max_length - _NEW_TOKENS, model.max_length // 2) :]
        given = torch.tensor([context], device=ranks.device)
        whole = network.generate(
            given,
            attention_mask=torch.ones_like(given),
            max_new_tokens=min(_NEW_TOKENS, model.max_length - len(context)),
            do_sample=False,
            no_repeat_ngram_size=3,
            eos_token_id=vocabulary.last,
            pad_token_id=vocabulary.last,
        )
        # Some tokenizers drop the space before the first word of what they decode.
        before, after = vocabulary.tokenizer.decode_batch([context, whole[0].tolist()])
        yield {"prompt": prompt.text, "continuation": after[len(before) :]}


def model_card(folder: Path) -> ModelCard:
    lines = [
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        f'model = AutoModelForCausalLM.from_pretrained("{folder.name}")',
        f'tokenizer = AutoTokenizer.from_pretrained("{folder.name}")',
    ]
    return {"library_name": "transformers", "pipeline_tag": "text-generation"}, "\n".join(lines)
