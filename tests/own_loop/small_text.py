"""A small problem for `PrivateTrainer`."""

import dataclasses

import datasets
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import mixmin

WORDS = ["<pad>", *"abcdefghij"]
USERS = [f"user {number % 9}" for number in range(24)]
ARGUMENTS = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: place for place, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")


def texts():
    random = np.random.default_rng(0)
    text = [" ".join(random.choice(WORDS[1:], random.integers(2, 20))) for _ in USERS]
    labels = random.integers(2, size=len(USERS))
    return datasets.Dataset.from_dict({"text": text, "label": labels, "user": USERS, **tokenizer()(text)})


def classifier(seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.DistilBertConfig(
        vocab_size=len(WORDS),
        max_position_embeddings=24,
        n_layers=1,
        n_heads=2,
        dim=8,
        hidden_dim=8,
        **settings,
    )
    return transformers.DistilBertForSequenceClassification(config)


def language_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_positions=32, n_layer=1, n_head=2, n_embd=8, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def new_trainer(folder, model=None, kind=None, **changes):
    """`changes` are the trainer's arguments, or those of its TrainingArguments."""
    args = {"max_steps": 4, "use_cpu": True, "disable_tqdm": True, "learning_rate": 0.01}
    args |= {name: changes.pop(name) for name in ARGUMENTS & changes.keys()}
    own = {"epsilon": 1, "delta": 1e-5, "sample_rate": 1, "name": "ward", "units": "user", "num_units": 9}
    own |= {"train_dataset": texts(), "processing_class": tokenizer()}
    return (kind or mixmin.PrivateTrainer)(
        classifier() if model is None else model,
        transformers.TrainingArguments(folder, **args),
        **own | changes,
    )
