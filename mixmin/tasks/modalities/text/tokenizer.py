"""A new tokenizer. It is trained on public text alone, since a vocabulary would give private words away."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from mixmin.config.data import Public
from mixmin.data.documents import read_documents
from mixmin.data.documents.tokens import Vocabulary, public_version
from mixmin.errors import explained
from mixmin.progress import log
from mixmin.storage import cached, digest

_CACHE_FORMAT = 1
_END_OF_TEXT = "<|endoftext|>"
_CHARACTERS_PER_ENTRY = 2000
_CHARACTERS_PER_TOKEN = 4


def train_vocabulary(public: Mapping[str, Public], size: int, cache: Path) -> Vocabulary:
    """Byte-level BPE, which can spell any text, from an equal share of the start of each set."""

    def sample() -> Iterator[str]:
        for _, spec in sorted(public.items()):
            left = size * _CHARACTERS_PER_ENTRY // len(public)
            left = min(left, _CHARACTERS_PER_TOKEN * (spec.max_tokens or left))
            for document in read_documents(spec, cache):
                yield document.text[:left]
                if (left := left - len(document.text)) <= 0:
                    break

    def train(folder: Path) -> None:
        log.info("Training a tokenizer on the public text")
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=[_END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(sample(), trainer)
        tokenizer.save(str(folder / "tokenizer.json"))

    versions = sorted(public_version(spec) for spec in public.values())
    folder = cached(cache / "tokenizers" / digest(_CACHE_FORMAT, size, versions), train)
    with explained(f"the cache {folder} is damaged; delete it, and it will be made again"):
        return Vocabulary.of((folder / "tokenizer.json").read_text(encoding="utf-8"), first=0, last=0)
