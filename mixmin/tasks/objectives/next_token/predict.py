"""Continuing prompts, and how the model card tells readers to do so without mixmin."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from mixmin.data.documents import Document
from mixmin.tasks.base import ModelCard, Prediction
from mixmin.tasks.modalities.text.models import load_model
from mixmin.tasks.objectives.next_token.generate import Sampling, continuations
from mixmin.training.ranks import Ranks

_NEW_TOKENS = 48


def continue_prompts(folder: Path, inputs: Sequence[str], ranks: Ranks) -> Iterator[Prediction]:
    """Greedily. Running text never gets the same three tokens twice, since it would loop."""
    model = load_model(folder).to(ranks.device)
    continuing = Sampling(0, max_tokens=_NEW_TOKENS, no_repeat_ngram_size=3)
    texts = continuations(model, list(map(Document, inputs)), Sampling(0) if model.is_chat else continuing)
    for prompt, text in zip(inputs, texts, strict=True):
        yield {"prompt": prompt, "continuation": text}


def model_card(folder: Path) -> ModelCard:
    lines = [
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        f'model = AutoModelForCausalLM.from_pretrained("{folder.name}")',
        f'tokenizer = AutoTokenizer.from_pretrained("{folder.name}")',
    ]
    return {"library_name": "transformers", "pipeline_tag": "text-generation"}, "\n".join(lines)
