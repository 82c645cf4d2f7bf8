"""What pretraining and finetuning train, on which batches."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Generic, cast

import numpy as np
import torch
from torch import Tensor, nn

from mixmin.data.disk_array import Indices
from mixmin.data.sources import Weights
from mixmin.mixture.evidence import precision
from mixmin.mixture.sampler import MixtureSampler
from mixmin.privacy.clipping import Batch, Loss
from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.privacy.keys import tag_units
from mixmin.tasks.base import Array
from mixmin.tasks.supervised.features import Encoder
from mixmin.tasks.supervised.interfaces import Modality, Objective, P
from mixmin.tasks.supervised.mixture import DistilledTargets, MixtureTargets, Targets, as_batch, by_domain
from mixmin.tasks.supervised.public import PublicSets
from mixmin.tasks.supervised.source_models import SourceModel
from mixmin.tasks.supervised.sources import Labelled, LabelSources
from mixmin.training.jobs import Finetuning, LinearHead, Pretraining
from mixmin.training.lora import add_adapters
from mixmin.training.padding import cut_to_the_longest
from mixmin.training.scaling import ScaledHead
from proxies.base import Inputs, Subset

_RATE_FROM_SCRATCH, _RATE_FROM_WEIGHTS, _RATE_OF_ADAPTERS = 2e-3, 1e-4, 2e-3
_RATE_OF_A_NEW_BODY = 1e-2  # Finetuning has few steps.
_HEAD_SPEED_UP = 20.0
_CHECKED_RECORDS, _PUBLIC_RECORDS, _PUBLIC_FEATURES = 4, 32, 256
_FEATURES_AT_HAND = 4096

Features = Callable[[Encoder, Labelled], Inputs]
"""The features of some records, from the cache in which they belong."""


class SupervisedJobs(Generic[P]):
    def __init__(
        self,
        modality: Modality[P],
        objective: Objective,
        public: PublicSets,
        model: P,
        weights: Weights,
        public_features: Features,
        source_outputs: Callable[[SourceModel, Labelled], Tensor],
    ) -> None:
        self.modality, self.objective, self.model = modality, objective, model
        self.config, self._public_features = modality.config, public_features
        self._sets, self._weights, self._source_outputs = public, weights, source_outputs

    @property
    def public(self) -> LabelSources:
        return self._sets.labelled

    @cached_property
    def mixture(self) -> MixtureTargets:
        joining, own = (
            self._sets.joining,
            (self.public, self._sets.of_sets(self._weights), self.objective.targets),
        )
        taught, teachers = joining.distilled(self._weights) if joining else (np.zeros(0), [])
        if not teachers:
            return MixtureTargets(*own)

        def soft(domain: int) -> Targets:
            outputs = (
                (
                    self._source_outputs(model, self.public.domains[domain]).double().numpy() @ model.matrix.T
                    + model.shift
                )
                @ share.T
                for model, share in teachers
            )
            return self.objective.soft_targets(torch.from_numpy(np.sum([*outputs], axis=0)))

        return DistilledTargets(*own, taught, soft)

    @cached_property
    def _inputs(self) -> list[Inputs]:
        return [Subset(domain.store, domain.rows) for domain in self.public.domains]

    def pretraining(self) -> Pretraining:
        settings, model = self.config.pretrain, self.model
        loss = self.objective.pretraining_loss(self.mixture)
        self._start_at_the_best_constant()
        if settings.method == "head":
            if model.has_linear_head:
                return self._pretraining_on_features(loss)
            model.train_only_the_head()
        has_head_first = model.has_linear_head and self.config.model.pretrained
        if not self.config.model.pretrained:
            # Published statistics stay as they are. A new model has yet to collect its own.
            for layer in model.modules():
                if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                    layer.training = True
        return Pretraining(
            shares=self.mixture.shares,
            sizes=self.public.sources.domain_sizes,
            module=model,
            loss=loss,
            learning_rate=self._learning_rate,
            head=model.head_parameters,
            head_first=partial(self._pretraining_on_features, loss) if has_head_first else None,
            head_speed_up=_HEAD_SPEED_UP if self.config.model.pretrained else 1.0,
            load=lambda *drawn: cut_to_the_longest(self._load(self._inputs, *drawn), model.lengths),
            num_draws=self.modality.num_draws(settings.augmentation),
        )

    def finetuning(self, features: Features) -> Finetuning:
        settings, model = self.config.finetune, self.model
        method, num_draws = settings.method or "head", self.modality.num_draws(settings.augmentation)
        loss = self.objective.finetuning_loss(self.mixture if self.config.public else None)
        finish: Callable[[], object] = lambda: None  # noqa: E731
        is_cached = method == "head" and model.has_linear_head and not num_draws
        public = self._public_sample(_CHECKED_RECORDS if is_cached else _PUBLIC_RECORDS)
        head = self._linear_head(loss, None if is_cached else self._encode)
        if method == "head":
            model.train_only_the_head()

        def examples(records: Labelled) -> UnitExamples:
            inputs = features(self._encoder, records) if is_cached else Subset(records.store, records.rows)
            return self._examples(records, inputs, num_draws)

        if method == "lora":
            seed = self.config.seed
            finish = add_adapters(model, loss, public, rank=settings.lora_rank, head=model.head, seed=seed)
            model.head.requires_grad_(True)
        is_new = not (self.config.model.pretrained or self.config.has_sources)
        return Finetuning(
            has_new_body=is_new,
            module=model,
            loss=loss,
            learning_rate=(_RATE_OF_A_NEW_BODY if is_new else self._learning_rate)
            if method == "full"
            else _RATE_OF_ADAPTERS,
            head=model.head_parameters,
            finish=finish,
            examples=examples,
            public=public,
            is_made_up=not self.config.public,
            fits_records=self.config.private.unit is not None,
            linear_head=head,
            lengths=model.lengths,
        )

    def _pretraining_on_features(self, loss: Loss) -> Pretraining:
        domains = self._encoded_domains()
        layer = cast(nn.Linear, self.model.head)
        head = ScaledHead(layer, self._sample(domains, _PUBLIC_FEATURES)["inputs"])
        return Pretraining(
            shares=self.mixture.shares,
            sizes=self.public.sources.domain_sizes,
            module=head,
            loss=loss,
            # Adam moves every weight alike, so this moves an output by about the same for any width.
            learning_rate=0.5 / math.sqrt(layer.in_features),
            finish=partial(head.write_to, layer),
            load=partial(self._load, domains),
        )

    def _linear_head(self, loss: Loss, encode: Callable[[Tensor], Tensor] | None) -> LinearHead | None:
        if not self.model.has_linear_head:
            return None
        layer = cast(nn.Linear, self.model.head)
        joining = self._sets.joining
        is_trained = (
            self.config.model.pretrained or joining or (self.config.public and self.config.pretrain.steps)
        )
        return LinearHead(
            layer=layer,
            loss=loss,
            is_made_up=not self.config.public,
            sample=self._sample_of_features,
            encode=encode,
            is_new=not (is_trained and self.model.has_learned),
            is_zero_shot=joining is not None and joining.is_zero_shot(self._weights),
            precision=precision(joining.evidence(self._weights)) if joining else 0.0,
            sites_differ=self.model.sites_differ,
            is_softmax=self.objective.exclusive,
            is_regression=self.config.task == "regression",
            base_rates=self.objective.base_rates,
            stiffening=self.objective.stiffening,
            groups=self.model.feature_groups,
            learned=self.model.learned,
        )

    def _encode(self, inputs: Tensor) -> Tensor:
        return torch.from_numpy(self._encoder(inputs.numpy()))

    def _encoded_domains(self) -> list[Inputs]:
        """A domain without weight is never drawn from, and need not be encoded."""
        return [
            self._public_features(self._encoder, domain) if share else inputs
            for domain, inputs, share in zip(
                self.public.domains, self._inputs, self.mixture.shares, strict=True
            )
        ]

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.model, self.modality.context)

    @property
    def _learning_rate(self) -> float:
        return _RATE_FROM_WEIGHTS if self.config.model.pretrained else _RATE_FROM_SCRATCH

    def _load(self, inputs: list[Inputs], domains: Indices, indices: Indices, draws: Array) -> Batch:
        batch = torch.from_numpy(by_domain(domains, indices, lambda domain, rows: inputs[domain][rows]))
        return {"inputs": self.modality.augment(batch, draws), **self.mixture(domains, indices)}

    def _sample(self, inputs: list[Inputs], size: int) -> Batch:
        sampler = MixtureSampler(
            self.mixture.shares, self.public.sources.domain_sizes, size, self.config.seed
        )
        return self._load(inputs, *sampler.batch(0), np.empty((size, 0)))

    def _public_sample(self, size: int) -> Batch:
        """Records in the form of private ones: from the mixture, or else made up."""
        if self.config.public:
            return self._sample(self._inputs, size)
        targets = self.objective.targets(self.objective.made_up_labels(size))
        return {"inputs": self.model.made_up_inputs(size), **as_batch(targets)}

    def _sample_of_features(self) -> Batch:
        if not self.config.public:
            made_up = self._public_sample(_PUBLIC_RECORDS)
            return made_up | {"inputs": self._encode(made_up["inputs"])}
        has_been_encoded = self.config.pretrain.method == "head" and self.config.pretrain.steps
        if self.model.has_cheap_body:
            sample = self._sample(self._inputs, _FEATURES_AT_HAND)
            return sample | {"inputs": self._encode(sample["inputs"])}
        if has_been_encoded and self.config.finetune.method != "lora":
            return self._sample(self._encoded_domains(), _FEATURES_AT_HAND)
        # From a fixed part of each domain, so that runs with other mixtures find it in the cache.
        size = max(_PUBLIC_RECORDS, min(_PUBLIC_FEATURES, 2 * _PUBLIC_FEATURES // len(self.public.domains)))
        parts = [np.random.default_rng(0).permutation(len(domain))[:size] for domain in self.public.domains]
        sizes = np.array([len(part) for part in parts])
        domains, drawn = MixtureSampler(self.mixture.shares, sizes, _PUBLIC_FEATURES, self.config.seed).batch(
            0
        )

        def features(domain: int, rows: Indices) -> Array:
            return self._public_features(self._encoder, self.public.domains[domain].select(parts[domain]))[
                rows
            ]

        indices = by_domain(domains, drawn, lambda domain, rows: parts[domain][rows])
        return {
            "inputs": torch.from_numpy(by_domain(domains, drawn, features)),
            **self.mixture(domains, indices),
        }

    @torch.no_grad()
    def _start_at_the_best_constant(self) -> None:
        """A new head would otherwise spend its first steps, and distort the body, on the base rates."""
        if not self.model.has_linear_head:
            return
        weights = dict(self.model.head.named_parameters())
        if "bias" in weights and not (self.config.model.pretrained and weights["weight"].any()):
            weights["bias"].copy_(torch.from_numpy(self.objective.initial_bias(self.mixture)))

    def _examples(self, records: Labelled, inputs: Inputs, num_draws: int) -> UnitExamples:
        def load(rows: Indices, draws: Array) -> Batch:
            batch = self.modality.augment(torch.from_numpy(inputs[rows]), draws)
            return {"inputs": batch, **as_batch(self.objective.targets(records.labels[rows]))}

        units, owners = records.units()
        return UnitExamples(tag_units(units), owners, load, num_draws)
