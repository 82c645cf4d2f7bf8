"""A language model of each text source."""

from __future__ import annotations

from functools import partial

import numpy as np

from mixmin.config.names import import_factory
from mixmin.data.documents.tokens import Vocabulary
from mixmin.errors import InputError, explained
from mixmin.progress import log
from mixmin.tasks.base import Context
from mixmin.tasks.modalities.text.models import new_network
from mixmin.tasks.modalities.text.public import PublicText
from mixmin.tasks.proxy_cache import fit_or_load, proxy_kind, require_independence
from mixmin.training.plain import seeded, train_proxy
from proxies.ngram import NgramProxies
from proxies.text import TextProxies
from proxies.transformer import TransformerProxies

_SMALL_TRANSFORMER = {"n_embd": 64, "n_layer": 2, "n_head": 2}
_CHECKED_WINDOWS = 4


def kind_of_proxy(context: Context) -> str:
    return proxy_kind(context, ("ngram", "transformer"), "ngram")


def fitted_proxies(context: Context, public: PublicText) -> TextProxies:
    config, kind, domains = context.config, kind_of_proxy(context), list(public.domains.values())
    proxies = unfitted_proxies(context, public.vocabulary)

    def fit() -> None:
        log.info("Fitting proxies of %s sources", f"{len(domains):,}")
        proxies.fit(domains)

    training = () if kind == "ngram" else (config.proxies.steps, config.seed)
    fit_or_load(context, proxies, fit, kind, training, public.digest)
    checked = [domains[turn % len(domains)] for turn in range(_CHECKED_WINDOWS)]
    sample = np.concatenate([domain[np.array([turn % len(domain)])] for turn, domain in enumerate(checked)])
    if (shape := np.shape(proxies.log_likelihoods(sample))) != (len(sample), len(domains)):
        raise InputError(
            f"proxies.kind: {kind} must give [windows, sources] log-likelihoods, and gives "
            f"{list(shape)} for {len(sample)} windows and {len(domains)} sources"
        )
    require_independence(proxies.log_likelihoods, sample, kind, rtol=1e-4, atol=1e-3)
    return proxies


def unfitted_proxies(context: Context, vocabulary: Vocabulary) -> TextProxies:
    config, ranks, kind = context.config, context.ranks, kind_of_proxy(context)
    args = config.proxies.args
    with seeded(config.seed), explained(f"proxies: cannot build {kind}"):
        if kind == "ngram":
            return NgramProxies(vocabulary.size, **args)
        if kind != "transformer":
            made: TextProxies = import_factory(kind, "proxies.kind")(vocab_size=vocabulary.size, **args)
            return made
        make = partial(new_network, "gpt2", _SMALL_TRANSFORMER | args, vocabulary, config.model.max_length)
        make()  # So that wrong arguments are refused now.
        train = partial(train_proxy, steps=config.proxies.steps, seed=config.seed, ranks=ranks)
        return TransformerProxies(lambda: make().to(ranks.device), train)
