"""The words by which a reader can tell what a cluster holds."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from mixmin.data.disk_array import Indices
from mixmin.tasks.modalities.text.domains import Chunks
from proxies.text import PAD

_NUM_WORDS = 10
_TOKENS_READ = 8192
_WORD = re.compile(r"[^\W\d_]{3,20}")


def typical_words(chunks: Chunks, clusters: Sequence[Indices], tokenizer: Tokenizer) -> list[list[str]]:
    """For each cluster, the words that add most to its divergence from all clusters together."""
    counts = []
    for members in clusters:
        size = min(len(members), _TOKENS_READ // chunks.length + 1)
        sample = chunks[members[np.arange(size) * len(members) // size]]
        texts = tokenizer.decode_batch([row[row != PAD].tolist() for row in sample])
        counts.append(Counter(_WORD.findall(" ".join(texts).casefold())))
    everywhere: Counter[str] = Counter()
    for found in counts:
        everywhere.update(found)
    return [_most_telling(found, everywhere, everywhere.total()) for found in counts]


def _most_telling(counts: Counter[str], everywhere: Counter[str], total: int) -> list[str]:
    scale = total / max(counts.total(), 1)
    gains = {
        word: round(count * math.log(scale * count / everywhere[word]), 6) for word, count in counts.items()
    }
    return sorted(gains, key=lambda word: (-gains[word], word))[:_NUM_WORDS]
