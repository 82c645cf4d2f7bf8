"""One calibrated proxy for each domain of public records, and what they make of private ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Generic

import numpy as np

from mixmin.config.names import import_factory, names_code
from mixmin.data.disk_array import Indices
from mixmin.data.labels import Labels
from mixmin.errors import explained
from mixmin.mixture.positives import Reference
from mixmin.mixture.scores import LazyScores
from mixmin.progress import log
from mixmin.storage import digest
from mixmin.tasks.base import Array
from mixmin.tasks.proxy_cache import fit_or_load, proxy_kind, require_independence, scores_apart
from mixmin.tasks.supervised.features import Encoder
from mixmin.tasks.supervised.input_shift import DomainSample
from mixmin.tasks.supervised.interfaces import Modality, Objective, P
from mixmin.tasks.supervised.sources import Labelled, LabelSources
from mixmin.training.plain import seeded
from proxies.base import Inputs, Proxy, Subset
from proxies.calibration import NUM_FOLDS, CalibratedProxy
from proxies.probe import LinearProbe

PROBE = "probe"
"""The kind of proxy that reads the starting model's features. Every other kind reads the inputs."""

_CHECKED_RECORDS = 6
_REFERENCE_RECORDS, _FEWEST_OF_A_DOMAIN = 4000, 200


def kind_of_proxy(modality: Modality[P]) -> str:
    kinds = modality.proxy_kinds
    default = kinds[0] if kinds and not modality.config.model.pretrained else PROBE
    return proxy_kind(modality.context, (PROBE, *kinds), default)


@dataclass(frozen=True)
class _TrainingSet:
    inputs: Inputs
    labels: Labels
    groups: Indices
    digest: str


@dataclass(frozen=True)
class Scorer(Generic[P]):
    modality: Modality[P]
    objective: Objective
    public: LabelSources
    encoder: Encoder | None = None
    """A probe needs one."""

    def log_likelihoods(self, inputs: Inputs, labels: Labels, of_models: Sequence[Array] = ()) -> LazyScores:
        """[records, outputs, sources], of the labels and, under `mixture.input_shift`, of the inputs too."""
        predictions = [*(self._predictions(inputs, proxy) for proxy in self._proxies), *of_models]
        judges_inputs = self.modality.config.mixture.input_shift and len(self._sets) > 1
        of_inputs = self._input_log_likelihoods(inputs) if judges_inputs else np.zeros((len(inputs), 1, 1))

        def of_rows(rows: Indices) -> Array:
            own = [one[rows] for one in predictions]
            return self.objective.log_likelihoods(self.public, own, labels[rows]) + of_inputs[rows]

        return LazyScores(len(inputs), of_rows)

    def probabilities(self, inputs: Inputs, of_models: Sequence[Array] = ()) -> Array:
        """[records, labels], for the labels of all domains side by side."""
        return np.hstack([*(self._predictions(inputs, proxy) for proxy in self._proxies), *of_models])

    def reference(self, of_models: Callable[[Labelled], list[Array]] = lambda _: []) -> Reference:
        """A model's labels count as those of all public records."""
        sets, generator = self._sets, np.random.default_rng(0)
        size = max(_REFERENCE_RECORDS // len(sets), _FEWEST_OF_A_DOMAIN)
        samples = [np.sort(generator.permutation(len(one))[:size]) for one in sets]
        widths = [len(domain.label_names) for domain in self.public.domains]
        of_records, of_labels = (
            np.repeat(range(len(sets)), [*map(len, samples)]),
            np.repeat(range(len(widths)), widths),
        )
        labels = (np.cumsum(widths) - widths)[self.public.sources.domains] + self.public.label_indices.clip(
            min=0
        )
        probabilities = [
            self.probabilities(Subset(self._inputs(one), rows), [own[rows] for own in of_models(one)])
            for one, rows in zip(sets, samples, strict=True)
        ]
        return Reference(
            np.vstack(probabilities), (of_records[:, None] == of_labels) | (of_labels >= len(sets)), labels
        )

    def unfitted(self, num_labels: int) -> CalibratedProxy:
        config = self.modality.config
        why = "" if config.proxies.kind else ", the default proxies.kind for this model"
        with seeded(config.seed), explained(f"proxies: cannot build {self._kind}{why}"):
            num_models = NUM_FOLDS if self._kind == PROBE else 1
            return CalibratedProxy(partial(self._new_proxy, num_labels), num_models, config.seed)

    @cached_property
    def _kind(self) -> str:
        return kind_of_proxy(self.modality)

    @cached_property
    def _proxies(self) -> list[CalibratedProxy]:
        return [self._fitted(self._training_set(domain)) for domain in self._sets]

    @property
    def _sets(self) -> list[Labelled]:
        """The domains that have records, and so are no models."""
        return [domain for domain in self.public.domains if domain.store is not None]

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.public.domains[0].store.shape[1:]

    def _input_log_likelihoods(self, inputs: Inputs) -> Array:
        """[records, 1, sources]: how like its domain's inputs each of these is."""
        domains, seed = self._sets, self.modality.config.seed
        sample = DomainSample.draw(domains, [self._inputs(domain) for domain in domains], seed)
        name = digest("origins", [domain.digest() for domain in domains])
        training = _TrainingSet(sample, sample.labels, sample.groups, name)
        probabilities = self._predictions(inputs, self._fitted(training))
        # A model suits all inputs as well as the mean set does.
        models = (0, len(self.public.domains) - len(domains))
        by_domain = np.pad(sample.balanced(probabilities), ((0, 0), models), constant_values=1 / len(domains))
        return np.log(by_domain[:, None, self.public.sources.domains])

    def _training_set(self, domain: Labelled) -> _TrainingSet:
        labels = self.objective.proxy_labels(domain.labels)
        name = digest(domain.digest(), labels.tobytes())
        return _TrainingSet(self._inputs(domain), labels, domain.units()[1], name)

    def _inputs(self, domain: Labelled) -> Inputs:
        if self.encoder is None:
            return Subset(domain.store, domain.rows)
        return self.encoder.cached(domain, self.modality.context.public_cache)

    def _fitted(self, training: _TrainingSet) -> CalibratedProxy:
        context, config = self.modality.context, self.modality.config
        proxy = self.unfitted(training.labels.shape[1])

        def fit() -> None:
            log.info("Fitting a proxy on %s public records", f"{len(training.inputs):,}")
            proxy.fit(training.inputs, training.labels, training.groups)

        made_from = (
            self.encoder.digest
            if self.encoder
            else (self._shape, config.proxies.steps, self.modality.encoding)
        )
        fit_or_load(context, proxy, fit, self._kind, made_from, config.seed, training.digest)
        sample = training.inputs[np.arange(min(len(training.inputs), _CHECKED_RECORDS))]
        require_independence(proxy.probabilities, sample, self._kind, rtol=1e-2, atol=1e-5)
        return proxy

    def _predictions(self, inputs: Inputs, proxy: CalibratedProxy) -> Array:
        context, rows = self.modality.context, np.arange(len(inputs))
        at_once = context.config.compute.physical_batch_size * (32 if self.encoder else 1)
        blocks = context.ranks.map(
            lambda part: scores_apart(proxy.probabilities, inputs[rows[part]], self._kind),
            len(inputs),
            at_once,
            "Scoring",
        )
        return np.concatenate([np.empty((0, proxy.num_labels)), *blocks])

    def _new_proxy(self, num_labels: int) -> Proxy:
        config = self.modality.config
        if self._kind == PROBE:
            return LinearProbe(seed=config.seed, **config.proxies.args)
        if not names_code(self._kind):
            return self.modality.proxy(self._kind, self._shape, num_labels)
        made: Proxy = import_factory(self._kind, "proxies.kind")(num_labels=num_labels, **config.proxies.args)
        return made
