"""What pretraining and finetuning train, on which windows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from mixmin.config.schema import Config
from mixmin.data.disk_array import Indices
from mixmin.data.documents.tokens import RecordWindows, Texts
from mixmin.data.sources import Weights
from mixmin.mixture.sampler import MixtureSampler
from mixmin.privacy.clipping import Batch
from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.privacy.keys import tag_units
from mixmin.tasks.modalities.text.models import LanguageModel
from mixmin.tasks.modalities.text.public import PublicText
from mixmin.training.jobs import Finetuning, Pretraining
from mixmin.training.lora import add_adapters
from proxies.transformer import window_loss

WINDOWS_PER_UNIT = 4

_RATE_FROM_WEIGHTS, _RATE_OF_ADAPTERS = 1e-4, 2e-3
_RATE_TIMES_WIDTH = 0.4
_PUBLIC_WINDOWS = 16


@dataclass(frozen=True)
class NextTokenJobs:
    config: Config
    public: PublicText
    model: LanguageModel
    weights: Weights

    def pretraining(self) -> Pretraining:
        if self.config.pretrain.method == "head":
            self._train_only_the_head()
        return Pretraining(
            module=self.model.network, loss=window_loss, learning_rate=self._learning_rate, load=self._load
        )

    def finetuning(self) -> Finetuning:
        settings, network, seed = self.config.finetune, self.model.network, self.config.seed
        head = network.get_output_embeddings()
        sampler = MixtureSampler(self.weights[0], self.public.sources.pool_sizes, _PUBLIC_WINDOWS, seed + 1)
        public = self._load(*sampler.batch(0))
        finish: Callable[[], object] = lambda: None  # noqa: E731
        if settings.method == "head":
            self._train_only_the_head()
        elif settings.method == "lora":
            finish = add_adapters(network, window_loss, public, rank=settings.lora_rank, head=head, seed=seed)
            if settings.head_learning_rate or settings.head_clip_share:
                head.requires_grad_(True)
        trained = {id(parameter) for parameter in head.parameters() if parameter.requires_grad}
        return Finetuning(
            module=network,
            loss=window_loss,
            learning_rate=_RATE_OF_ADAPTERS if settings.method == "lora" else self._learning_rate,
            head=tuple(name for name, parameter in network.named_parameters() if id(parameter) in trained),
            finish=finish,
            examples=self._examples,
            public=public,
            max_examples=WINDOWS_PER_UNIT,
        )

    @property
    def _learning_rate(self) -> float:
        """Adam moves every weight alike, so a wider model needs shorter steps."""
        if self.config.model.pretrained:
            return _RATE_FROM_WEIGHTS
        return _RATE_TIMES_WIDTH / int(self.model.network.get_input_embeddings().embedding_dim)

    def _train_only_the_head(self) -> None:
        self.model.network.requires_grad_(False).get_output_embeddings().requires_grad_(True)

    def _load(self, pools: Indices, indices: Indices, _draws: NDArray[np.float64] | None = None) -> Batch:
        sources = list(self.public.pools.values())
        windows = [sources[pool][indices[row : row + 1]] for row, pool in enumerate(pools)]
        return {"tokens": torch.from_numpy(np.concatenate(windows))}

    def _examples(self, records: Texts) -> UnitExamples:
        units, owners = records.units()
        windows = RecordWindows.of(records, self.model.max_length)
        return UnitExamples(
            tag_units(units),
            owners[windows.records],
            lambda rows, _: {"tokens": torch.from_numpy(windows[rows])},
        )
