"""Text from a language model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

import torch

from mixmin.data.documents import Document
from mixmin.data.documents.chats import USER, Turn
from mixmin.data.documents.tokens import Vocabulary
from mixmin.models.transformers_loader import library
from mixmin.progress import track
from mixmin.storage import digest
from mixmin.tasks.modalities.text.models import LanguageModel, vocabulary_of

_SORTED_AT_ONCE = 4096


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    max_tokens: int = 256
    seed: int = 0
    batch_size: int = 32
    no_repeat_ngram_size: int = 0
    num_beams: int = 1


def continuations(model: LanguageModel, prompts: Sequence[Document], sampling: Sampling) -> Iterator[str]:
    """What follows each prompt, or a chat model's answer to it, in the order of the prompts."""
    vocabulary, device = vocabulary_of(model.tokenizer), model.network.device
    for start in range(0, len(prompts), _SORTED_AT_ONCE):
        contexts = [_context(model, vocabulary, one) for one in prompts[start : start + _SORTED_AT_ONCE]]
        texts = [""] * len(contexts)
        with torch.random.fork_rng(devices=[device] * (device.type == "cuda")):
            # torch keeps 32 bits of a seed on the CPU.
            torch.manual_seed(int(digest(sampling.seed, start)[:8], 16))
            batches = list(_batches(contexts, sampling.batch_size, model.max_length - sampling.max_tokens))
            for batch in (batches[number] for number in track(range(len(batches)), "Generating")):
                written = _write(model, vocabulary, [contexts[at] for at in batch], sampling)
                for at, new in zip(batch, written, strict=True):
                    # Some tokenizers drop the space before the first word of what they decode.
                    before, after = vocabulary.tokenizer.decode_batch([contexts[at], contexts[at] + new])
                    texts[at] = after[len(before) :]
        yield from map(str.strip, texts) if model.is_chat else texts


def _context(model: LanguageModel, vocabulary: Vocabulary, prompt: Document) -> list[int]:
    if prompt.turns or model.is_chat:
        return vocabulary.encode_question(prompt.turns or (Turn(USER, prompt.text),))
    return next(vocabulary.encode([prompt]))[1][:-1]


def _batches(contexts: list[list[int]], size: int, room: int) -> Iterator[list[int]]:
    """Padding takes up some of a small model's few positions, so prompts longer than `room` get none."""
    order = sorted(range(len(contexts)), key=lambda at: len(contexts[at]))
    for _, group in groupby(order, key=lambda at: max(len(contexts[at]), room)):
        members = list(group)
        yield from (members[start : start + size] for start in range(0, len(members), size))


def _write(
    model: LanguageModel, vocabulary: Vocabulary, contexts: list[list[int]], sampling: Sampling
) -> list[list[int]]:
    """New tokens, without the one that ends a text. A full window goes on from its later half."""
    network, length = model.network, model.max_length
    own_ends = network.generation_config.eos_token_id
    ends = {vocabulary.last, *(own_ends if isinstance(own_ends, list) else ())}
    # A checkpoint's own settings, such as a top_k, would otherwise fill in whatever is not given here.
    network.generation_config = library().GenerationConfig(
        eos_token_id=sorted(ends), pad_token_id=vocabulary.last
    )
    choice = {
        "do_sample": True,
        "temperature": float(sampling.temperature),
        "top_p": sampling.top_p,
        "top_k": 0,
    }
    lengths, width = torch.tensor([*map(len, contexts)], device=network.device), max(map(len, contexts))
    window = torch.tensor(
        [[vocabulary.last] * (width - len(one)) + one for one in contexts], device=network.device
    )
    written: list[list[int]] = [[] for _ in contexts]
    going, left = list(range(len(contexts))), sampling.max_tokens
    while going and left:
        window = window if window.shape[1] < length else window[:, -(length // 2) :]
        whole = network.generate(
            window,
            attention_mask=(
                torch.arange(window.shape[1], device=window.device) >= width - lengths[going, None]
            ).long(),
            max_new_tokens=min(left, length - window.shape[1]),
            no_repeat_ngram_size=sampling.no_repeat_ngram_size,
            num_beams=sampling.num_beams,
            use_cache=True,
            **(choice if sampling.temperature else {}),
        )
        new = whole[:, window.shape[1] :].tolist()
        for at, tokens in zip(going, new, strict=True):
            written[at] += takewhile(lambda token: token not in ends, tokens)
        rows = [row for row, tokens in enumerate(new) if ends.isdisjoint(tokens)]
        going, left, window = [going[row] for row in rows], left - len(new[0]), whole[rows]
    return written
