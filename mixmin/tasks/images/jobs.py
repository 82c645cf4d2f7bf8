"""What pretraining and finetuning train, on which batches."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import logit
from torch import Tensor, nn

from mixmin.config.schema import Config
from mixmin.data.disk_array import Indices
from mixmin.data.images.records import Images
from mixmin.data.label_sources import LabelSources
from mixmin.data.sources import Weights
from mixmin.errors import InputError, suggest
from mixmin.mixture.sampler import MixtureSampler
from mixmin.models.classifier import Classifier
from mixmin.privacy.clipping import Batch, check_model
from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.privacy.keys import tag_units
from mixmin.tasks.images.augment import NUM_DRAWS, augment
from mixmin.tasks.images.features import Encoder, FeatureHead
from mixmin.tasks.images.targets import LabelLoss, MixtureTargets, by_pool, hard_targets
from mixmin.training.jobs import Finetuning, Pretraining
from mixmin.training.lora import add_adapters
from mixmin.training.ranks import Ranks
from proxies.base import Inputs, Subset

_RATE_FROM_SCRATCH, _RATE_FROM_WEIGHTS, _RATE_OF_ADAPTERS = 2e-3, 1e-4, 2e-3
_HEAD_SPEED_UP = 20.0
_CHECKED_IMAGES, _PUBLIC_IMAGES, _PUBLIC_FEATURES = 4, 32, 256
_FEATURES_AT_ONCE = 4096
_LARGEST_CLASS_WEIGHT = 50.0


@dataclass(frozen=True)
class ImageJobs:
    config: Config
    public: LabelSources
    model: Classifier
    weights: Weights
    ranks: Ranks
    cache: Path

    def pretraining(self) -> Pretraining:
        settings, model = self.config.pretrain, self.model
        loss = LabelLoss(self.public.shared_classes)
        self._start_at_the_base_rates()
        if settings.method == "head" and model.has_linear_head:
            # A pool without weight is never drawn from, and need not be encoded.
            pools = [
                self._encoder.cached(pool, self.cache) if share else self._pixels[index]
                for index, (pool, share) in enumerate(
                    zip(self.public.pools, self._targets.shares, strict=True)
                )
            ]
            head = FeatureHead(model.head, self._sample(pools, _PUBLIC_FEATURES)["inputs"].numpy())
            return Pretraining(
                module=head, loss=loss, load=partial(self._load, pools), **self._head_only(head)
            )
        self._train_only_the_head(settings.method == "head")
        if not self.config.model.pretrained:
            # Published statistics stay as they are. A new model has yet to collect its own.
            for layer in model.modules():
                if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                    layer.training = True
        return Pretraining(
            module=model,
            loss=loss,
            learning_rate=self._learning_rate,
            head=model.head_parameters,
            head_speed_up=_HEAD_SPEED_UP if self.config.model.pretrained else 1.0,
            load=partial(self._load, self._pixels),
            num_draws=NUM_DRAWS[settings.augmentation],
        )

    def finetuning(self, features: Callable[[Encoder, Images], Inputs]) -> Finetuning:
        settings, model = self.config.finetune, self.model
        method, num_draws = settings.method or "head", NUM_DRAWS[settings.augmentation]
        loss = LabelLoss(self.config.task == "multiclass", self._class_weights())
        self._train_only_the_head(method == "head")
        if method == "head" and model.has_linear_head and not num_draws:
            # The body runs outside the clipping, so it is checked here that it keeps records apart.
            check_model(model, loss, self._sample(self._pixels, _CHECKED_IMAGES))
            sample = self._sample_of_features()
            head = FeatureHead(model.head, sample["inputs"].numpy())
            return Finetuning(
                module=head,
                loss=loss,
                examples=lambda records: _examples(records, features(self._encoder, records), 0),
                public=sample,
                physical_batch_size=_FEATURES_AT_ONCE,
                **self._head_only(head),
            )
        finish: Callable[[], object] = lambda: None  # noqa: E731
        if method == "lora":
            finish = add_adapters(model, rank=settings.lora_rank, head=model.head, seed=self.config.seed)
            model.head.requires_grad_(True)
        return Finetuning(
            module=model,
            loss=loss,
            learning_rate=self._learning_rate if method == "full" else _RATE_OF_ADAPTERS,
            head=model.head_parameters,
            finish=finish,
            examples=lambda records: _examples(records, Subset(records.store, records.rows), num_draws),
            public=self._sample(self._pixels, _PUBLIC_IMAGES),
        )

    @cached_property
    def _targets(self) -> MixtureTargets:
        return MixtureTargets(self.public, self.weights)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.model, self.ranks, self.config.compute.physical_batch_size)

    @cached_property
    def _pixels(self) -> list[Inputs]:
        return [Subset(pool.store, pool.rows) for pool in self.public.pools]

    @property
    def _learning_rate(self) -> float:
        return _RATE_FROM_WEIGHTS if self.config.model.pretrained else _RATE_FROM_SCRATCH

    def _head_only(self, head: FeatureHead) -> dict[str, Any]:
        """Adam moves every weight alike, so this rate moves a logit by about the same for any number of
        features."""
        return {
            "learning_rate": 0.5 / math.sqrt(head.linear.in_features),
            "finish": lambda: head.write_to(self.model.head),
        }

    def _train_only_the_head(self, only: bool) -> None:
        if only:
            self.model.requires_grad_(False).head.requires_grad_(True)

    def _load(
        self, inputs: list[Inputs], pools: Indices, places: Indices, draws: NDArray[np.float64]
    ) -> Batch:
        records = by_pool(pools, lambda pool, own: inputs[pool][places[own]])
        return {"inputs": augment(torch.from_numpy(records), draws), **self._targets(pools, places)}

    def _sample(self, inputs: list[Inputs], size: int) -> Batch:
        sampler = MixtureSampler(self._targets.shares, self.public.sources.pool_sizes, size, self.config.seed)
        return self._load(inputs, *sampler.batch(0), np.empty((size, 0)))

    def _sample_of_features(self) -> Batch:
        """From a fixed part of each pool, so that runs with other mixtures find it in the cache."""
        size = max(_PUBLIC_IMAGES, min(_PUBLIC_FEATURES, 2 * _PUBLIC_FEATURES // len(self.public.pools)))
        parts = [np.random.default_rng(0).permutation(len(pool))[:size] for pool in self.public.pools]
        sizes = np.array([len(part) for part in parts])
        pools, places = MixtureSampler(self._targets.shares, sizes, _PUBLIC_FEATURES, self.config.seed).batch(
            0
        )
        features = [
            self._encoder.cached(self.public.pools[pool].select(parts[pool]), self.cache)[
                places[pools == pool]
            ]
            for pool in np.unique(pools)
        ]
        records = np.array([parts[pool][place] for pool, place in zip(pools, places, strict=True)])
        return {"inputs": torch.from_numpy(np.concatenate(features)), **self._targets(pools, records)}

    @torch.no_grad()
    def _start_at_the_base_rates(self) -> None:
        """A new head would otherwise spend its first steps, and distort the body, on learning how rare
        labels are."""
        head: Any = self.model.head
        is_new = not self.config.model.pretrained or not head.weight.any()
        if self.model.has_linear_head and head.bias is not None and is_new:
            rates = self._targets.rates()
            head.bias.copy_(torch.from_numpy(np.log(rates) if self.public.shared_classes else logit(rates)))

    def _class_weights(self) -> Tensor | None:
        declared, classes = self.config.finetune.class_weights, self.config.private.classes
        if declared == "none":
            return None
        if declared == "public":
            rates = self._targets.rates()
            balancing = rates.mean() / rates if self.config.task == "multiclass" else (1 - rates) / rates
            weights = np.minimum(balancing, _LARGEST_CLASS_WEIGHT).tolist()
        elif unknown := sorted(declared.keys() - set(classes)):
            raise InputError(
                f"finetune.class_weights: there is no class {unknown[0]!r}; {suggest(unknown[0], classes)}"
            )
        else:
            weights = [declared.get(name, 1.0) for name in classes]
        return torch.tensor(weights, device=self.ranks.device)


def _examples(records: Images, inputs: Inputs, num_draws: int) -> UnitExamples:
    def load(rows: Indices, draws: NDArray[np.float64]) -> Batch:
        return {
            "inputs": augment(torch.from_numpy(inputs[rows]), draws),
            **hard_targets(records.labels[rows]),
        }

    units, owners = records.units()
    return UnitExamples(tag_units(units), owners, load, num_draws)
