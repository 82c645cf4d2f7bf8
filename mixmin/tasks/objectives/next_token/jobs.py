"""What pretraining and finetuning train, on which windows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from mixmin.config.schema import Config
from mixmin.data.disk_array import Indices
from mixmin.data.documents import Document
from mixmin.data.documents.tokens import Texts
from mixmin.data.documents.windows import RecordWindows
from mixmin.data.sources import Weights
from mixmin.mixture.sampler import MixtureSampler
from mixmin.privacy.clipping import Batch
from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.privacy.keys import tag_units
from mixmin.tasks.modalities.text.models import LanguageModel
from mixmin.tasks.modalities.text.public import PublicText
from mixmin.training.jobs import Finetuning, Pretraining
from mixmin.training.lora import add_adapters
from mixmin.training.padding import cut_by_unit
from proxies.text import PAD
from proxies.transformer import window_loss

WINDOWS_PER_UNIT = 4

_RATE_FROM_WEIGHTS, _RATE_OF_ADAPTERS = 1e-4, 2e-3
_RATE_TIMES_WIDTH = 0.4
_PUBLIC_WINDOWS = 16
# Plain prose and not random tokens, on which a model's loss says nothing of the noise that it bears.
_MADE_UP_TEXTS = (
    "Thank you for your letter. I have read the draft, and I think that we can agree on it by Friday.",
    "The patient was seen in the morning. She had slept well, and her temperature was back to normal.",
    "Prices rose by 3 per cent last year, mostly because of the cost of energy and of housing.",
    "We walked down to the river after lunch, but it began to rain and we had to turn back.",
    "How do I change my password? Open the settings, choose your account, and follow the steps.",
    "Each party shall give the other thirty days of notice, in writing, before it ends this agreement.",
    "Cut the onions, fry them in a little oil until they are soft, and then add the rice.",
    "A prime number is a whole number greater than one that has no divisor but one and itself.",
)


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
            shares=self.public.sources.domain_shares(self.weights),
            sizes=self.public.sources.domain_sizes,
            module=self.model.network,
            loss=window_loss,
            learning_rate=self._learning_rate,
            load=self._load,
        )

    def finetuning(self) -> Finetuning:
        settings, network, seed = self.config.finetune, self.model.network, self.config.seed
        head = network.get_output_embeddings()
        public = self._public_sample()
        self.model.is_chat = self.config.private.holds_chats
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
            is_made_up=not self.config.public,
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

    def _public_sample(self) -> Batch:
        """Windows like the private ones: from the mixture, or else made up."""
        if self.config.public:
            sources, seed = self.public.sources, self.config.seed + 1
            shares = sources.domain_shares(self.weights)
            return self._load(*MixtureSampler(shares, sources.domain_sizes, _PUBLIC_WINDOWS, seed).batch(0))
        encoded = self.public.vocabulary.encode(map(Document, _MADE_UP_TEXTS))
        windows = [torch.tensor(tokens[: self.model.max_length]) for _, tokens in encoded]
        return {"tokens": pad_sequence(windows, batch_first=True, padding_value=PAD)}

    def _load(self, domains: Indices, indices: Indices, _draws: NDArray[np.float64] | None = None) -> Batch:
        sources = self.public.domains_for(self.weights)
        windows = [sources[domain][indices[row : row + 1]] for row, domain in enumerate(domains)]
        return {"tokens": torch.from_numpy(np.concatenate(windows))}

    def _examples(self, records: Texts) -> UnitExamples:
        units, owners = records.units()
        windows = RecordWindows.of(records, self.model.max_length)

        def load(rows: Indices, _: object) -> Batch:
            targets = torch.from_numpy(windows.targets(rows))
            # An answer is only a part of its window, so it gets the mean loss of its own tokens.
            counted = (targets[:, 1:] != PAD) | (not self.model.is_chat)
            tokens = torch.from_numpy(windows[rows])
            return {"tokens": tokens, "targets": targets, "divisor": counted.sum(dim=1).clamp(min=1)}

        examples = UnitExamples(tag_units(units), owners[windows.records], load)
        return cut_by_unit(examples, ["tokens", "targets"], windows.stops - windows.starts)
