"""Proxies of the labelled sources, and what they make of private labels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from mixmin.config.schema import Config
from mixmin.data.images.records import Images
from mixmin.data.label_sources import NO_LABEL, LabelSources
from mixmin.data.labels import NEGATIVE, POSITIVE, Labels
from mixmin.errors import InputError, PrivacyRefusal, explained
from mixmin.models.names import identity, import_factory, names_code
from mixmin.models.source_models import BUILT_IN
from mixmin.progress import log
from mixmin.storage import cached, digest
from mixmin.tasks.images.features import Encoder
from mixmin.tasks.images.origins import PoolSample
from mixmin.training.plain import seeded, train_proxy
from mixmin.training.ranks import Ranks
from proxies.base import Inputs, Proxy, Rows, Subset
from proxies.calibration import NUM_FOLDS, CalibratedProxy
from proxies.network import NetworkProxy
from proxies.probe import LinearProbe

Array = NDArray[np.float64]

_CACHE_FORMAT = 1
_NETWORK_WIDTH = 16
_UNTAUGHT = 1e-4


def proxy_kind(config: Config) -> str:
    kind = config.proxies.kind or ("probe" if config.model.pretrained else "network")
    if kind not in ("probe", "network") and not names_code(kind):
        raise InputError(f"proxies.kind: for images it is probe, network or module:factory, not {kind!r}")
    return kind


@dataclass(frozen=True)
class _Lesson:
    """The public records that one proxy is fitted on."""

    inputs: Inputs
    labels: Labels
    groups: Rows
    digest: str


@dataclass(frozen=True)
class Scorer:
    """One calibrated proxy for each pool of public images. A probe reads features, and other kinds pixels."""

    config: Config
    public: LabelSources
    encoder: Encoder | None
    ranks: Ranks
    cache: Path

    def probabilities(self, inputs: Inputs) -> list[Array]:
        """For each pool, [records, its labels]."""
        return [
            self._applied(inputs, _Lesson(self._inputs(pool), pool.labels, pool.units()[1], pool.digest()))
            for pool in self.public.pools
        ]

    def input_log_likelihoods(self, inputs: Inputs) -> Array:
        """[records, 1, sources]: how like its pool's images each input is, or 0 where that is not judged."""
        pools = self.public.pools
        if not self.config.mixture.input_shift or len(pools) == 1:
            return np.zeros((len(inputs), 1, 1))
        sample = PoolSample.draw(pools, [self._inputs(pool) for pool in pools], self.config.seed)
        name = digest("origins", [pool.digest() for pool in pools])
        chances = sample.balanced(self._applied(inputs, _Lesson(sample, sample.labels, sample.groups, name)))
        return np.log(chances[:, None, self.public.sources.pools])

    def unfitted(self, num_labels: int) -> CalibratedProxy:
        kind, seed, shape = proxy_kind(self.config), self.config.seed, self.public.pools[0].store.shape[1:]
        why = "" if self.config.proxies.kind else ", the default proxies.kind for this model"
        with seeded(seed), explained(f"proxies: cannot build {kind}{why}"):
            maker = self._maker(kind, shape, num_labels)
            return CalibratedProxy(maker, NUM_FOLDS if kind == "probe" else 1, seed)

    def _inputs(self, pool: Images) -> Inputs:
        return (
            Subset(pool.store, pool.rows) if self.encoder is None else self.encoder.cached(pool, self.cache)
        )

    def _applied(self, inputs: Inputs, lesson: _Lesson) -> Array:
        batch_size = self.config.compute.physical_batch_size * (1 if self.encoder is None else 32)
        proxy, everything = self._fitted(lesson), np.arange(len(inputs))
        blocks = self.ranks.map(
            lambda part: proxy.probabilities(inputs[everything[part]]), len(inputs), batch_size, "Scoring"
        )
        return np.concatenate([np.empty((0, lesson.labels.shape[1])), *blocks])

    def _fitted(self, lesson: _Lesson) -> CalibratedProxy:
        kind, settings, seed = proxy_kind(self.config), self.config.proxies, self.config.seed
        inputs, shape = lesson.inputs, self.public.pools[0].store.shape[1:]
        proxy = self.unfitted(lesson.labels.shape[1])
        made_from = self.encoder.digest if self.encoder else (shape, settings.steps)
        folder = (
            self.cache
            / "proxies"
            / digest(_CACHE_FORMAT, identity(kind), settings.args, made_from, seed, lesson.digest)
        )
        if not all(self.ranks.gather(folder.exists())):
            log.info("Fitting a proxy on %s public images", f"{len(inputs):,}")
            with seeded(seed):
                proxy.fit(inputs, lesson.labels, lesson.groups)
            # Ranks may differ in their BatchNorm statistics, and all must score with one proxy.
            state = self.ranks.from_leader(proxy.state_dict)
            cached(
                folder,
                lambda new: save_file(
                    {name: np.array(value, order="C") for name, value in state.items()},
                    new / "proxy.safetensors",
                ),
            )
        with explained(f"the cache {folder} is damaged; delete it, and it will be made again"):
            proxy.load_state_dict(load_file(folder / "proxy.safetensors"))
        _require_independence(proxy, inputs, kind)
        return proxy

    def _maker(self, kind: str, shape: tuple[int, ...], num_labels: int) -> Callable[[], Proxy]:
        settings = self.config.proxies
        if kind == "probe":
            return partial(LinearProbe, seed=self.config.seed, **settings.args)
        if kind != "network":
            return partial(import_factory(kind, "proxies.kind"), num_labels=num_labels, **settings.args)
        network = BUILT_IN["resnet9" if len(shape) == 3 else "resnet9_3d"]
        args = {"in_chans": shape[0], "width": _NETWORK_WIDTH} | settings.args
        train = partial(train_proxy, steps=settings.steps, seed=self.config.seed, ranks=self.ranks)
        return lambda: NetworkProxy(network(num_labels, **args).to(self.ranks.device), train)


def log_likelihoods(public: LabelSources, probabilities: list[Array], labels: Labels) -> Array:
    """[records, outputs, sources]. An unknown label is equally likely under every source."""
    chances = np.empty((*labels.shape, len(public.sources.names)))
    for source, (pool, taught) in enumerate(zip(public.sources.pools, public.label_indices.T, strict=True)):
        chances[:, :, source] = np.where(taught == NO_LABEL, _UNTAUGHT, probabilities[pool][:, taught])
    present, absent = (labels == POSITIVE)[:, :, None], (labels == NEGATIVE)[:, :, None]
    if public.shared_classes:
        return np.asarray(
            (present * np.log(chances / chances.sum(axis=1, keepdims=True))).sum(axis=1, keepdims=True)
        )
    return np.asarray(present * np.log(chances) + absent * np.log1p(-chances))


def _require_independence(proxy: CalibratedProxy, public: Inputs, kind: str) -> None:
    """A proxy that normalises over its batch would let one unit move every other's scores."""
    sample = public[np.arange(min(len(public), 6))]
    together = np.concatenate(
        [proxy.probabilities(sample[index : index + 1]) for index in range(len(sample))]
    )
    if not np.allclose(proxy.probabilities(sample), together, rtol=1e-2, atol=1e-5):
        raise PrivacyRefusal(
            f"proxies.kind: {kind} gives a record other scores in a batch than alone, so clipping cannot "
            "bound what a unit contributes; score each record by itself"
        )
