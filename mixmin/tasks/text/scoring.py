"""Proxies of the text sources, and what they make of private text."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from mixmin.config.schema import Config
from mixmin.data.documents.tokens import Vocabulary
from mixmin.errors import InputError, PrivacyRefusal, explained
from mixmin.models.names import identity, import_factory, names_code
from mixmin.progress import log
from mixmin.storage import cached, digest
from mixmin.tasks.text.models import new_network
from mixmin.tasks.text.sources import TextSources
from mixmin.training.plain import seeded, train_proxy
from mixmin.training.ranks import Ranks
from proxies.ngram import NgramProxies
from proxies.text import TextProxies, Windows
from proxies.transformer import TransformerProxies

_CACHE_FORMAT = 2
_SMALL_TRANSFORMER = {"n_embd": 64, "n_layer": 2, "n_head": 2}


def proxy_kind(config: Config) -> str:
    kind = config.proxies.kind or "ngram"
    if kind not in ("ngram", "transformer") and not names_code(kind):
        raise InputError(f"proxies.kind: for text it is ngram, transformer or module:factory, not {kind!r}")
    return kind


def fitted_proxies(
    config: Config, public: TextSources, vocabulary: Vocabulary, ranks: Ranks, cache: Path
) -> TextProxies:
    kind, settings, pools = proxy_kind(config), config.proxies, list(public.pools.values())
    proxies = unfitted_proxies(config, vocabulary, ranks)
    training = () if kind == "ngram" else (settings.steps, config.seed)
    folder = cache / "proxies" / digest(_CACHE_FORMAT, identity(kind), settings.args, training, public.digest)
    if not all(ranks.gather(folder.exists())):
        log.info("Fitting proxies of %s sources", f"{len(pools):,}")
        with seeded(config.seed):
            proxies.fit(pools)
        state = ranks.from_leader(proxies.state_dict)
        contiguous = {name: np.array(value, order="C") for name, value in state.items()}
        cached(folder, lambda new: save_file(contiguous, new / "proxies.safetensors"))
    with (
        seeded(config.seed),
        explained(f"the cache {folder} is damaged; delete it, and it will be made again"),
    ):
        proxies.load_state_dict(load_file(folder / "proxies.safetensors"))
    sample = [pools[turn % len(pools)][np.array([turn % len(pools[turn % len(pools)])])] for turn in range(4)]
    _require_independence(proxies, sample, len(pools), kind)
    return proxies


def unfitted_proxies(config: Config, vocabulary: Vocabulary, ranks: Ranks) -> TextProxies:
    kind = proxy_kind(config)
    with seeded(config.seed), explained(f"proxies: cannot build {kind}"):
        return _new_proxies(config, vocabulary, ranks)


def _new_proxies(config: Config, vocabulary: Vocabulary, ranks: Ranks) -> TextProxies:
    kind, args = proxy_kind(config), config.proxies.args
    if kind == "ngram":
        return NgramProxies(vocabulary.size, **args)
    if kind != "transformer":
        made: TextProxies = import_factory(kind, "proxies.kind")(vocab_size=vocabulary.size, **args)
        return made
    make = partial(new_network, "gpt2", _SMALL_TRANSFORMER | args, vocabulary, config.model.max_length)
    make()
    train = partial(train_proxy, steps=config.proxies.steps, seed=config.seed, ranks=ranks)
    return TransformerProxies(lambda: make().to(ranks.device), train)


def _require_independence(proxies: TextProxies, sample: list[Windows], num_sources: int, kind: str) -> None:
    """A proxy that adapts to its batch would let one unit move every other's scores."""
    together: NDArray[np.float64] = np.asarray(proxies.log_likelihoods(np.concatenate(sample)))
    if together.shape != (len(sample), num_sources):
        raise InputError(
            f"proxies.kind: {kind} must give [windows, sources] log-likelihoods, and gives "
            f"{list(together.shape)} for {len(sample)} windows and {num_sources} sources"
        )
    alone = np.concatenate([proxies.log_likelihoods(window) for window in sample])
    if not np.allclose(together, alone, rtol=1e-4, atol=1e-3):
        raise PrivacyRefusal(
            f"proxies.kind: {kind} gives a window other scores in a batch than alone, so clipping cannot "
            "bound what a unit contributes; score each window by itself"
        )
