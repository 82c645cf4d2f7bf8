"""Tiny masked language models, and notes whose topic is their label."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.text.tiny import TOPICS, sentence

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.15}
SHAPES = {
    "bert": {"intermediate_size": 32},
    "distilbert": {"hidden_dim": 32},
    "roberta": {"intermediate_size": 32},
}


def write_encoder(folder, architecture):
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "It",
        "was",
        ".",
        *" ".join(TOPICS.values()).split(),
    ]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    settings = transformers.AutoConfig.for_model(
        architecture, vocab_size=len(words), pad_token_id=0, **SIZES, **SHAPES[architecture]
    )
    torch.manual_seed(0)
    transformers.AutoModelForMaskedLM.from_config(settings).save_pretrained(folder)
    return folder


def notes(count, seed):
    rng = np.random.default_rng(seed)
    return [
        {"note": sentence(rng, topic), "label": topic, "days": 3 * list(TOPICS).index(topic), "ward": row % 2}
        for row, topic in enumerate(rng.choice(list(TOPICS), count))
    ]
