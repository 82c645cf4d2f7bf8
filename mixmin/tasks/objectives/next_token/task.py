"""Language modelling, as the stages see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mixmin.config.data import Private
from mixmin.data.apart import require_public_apart
from mixmin.data.documents.tokens import Texts, TokenStore, read_texts
from mixmin.data.documents.windows import RecordWindows
from mixmin.data.sources import Weights
from mixmin.errors import InputError
from mixmin.evaluation.language import LanguageModelling
from mixmin.mixture.scores import Likelihood
from mixmin.models.stored import StoredModel
from mixmin.privacy.clipping import Batch, each_record
from mixmin.tasks.base import Array, BaseTask, Context, ModelCard
from mixmin.tasks.modalities.text import models
from mixmin.tasks.modalities.text.models import LanguageModel
from mixmin.tasks.modalities.text.public import PublicText
from mixmin.tasks.modalities.text.selection import is_a_choice
from mixmin.tasks.objectives.next_token.jobs import WINDOWS_PER_UNIT, NextTokenJobs
from mixmin.tasks.objectives.next_token.predict import model_card
from mixmin.tasks.objectives.next_token.scoring import fitted_proxies, kind_of_proxy, unfitted_proxies
from mixmin.tasks.proxy_cache import scores_apart
from mixmin.training.jobs import Finetuning, Pretraining
from mixmin.training.plain import seeded
from proxies.base import Block
from proxies.text import PAD, Windows
from proxies.transformer import summed_loss

_WIDTH_STEP = 8
_WINDOWS_SCORED_AT_ONCE = 1024
_USUAL_TOKENS_PER_RECORD = 200
_SECONDS_PER_NGRAM_SCORE = 4e-9


class NextTokenTask(BaseTask[LanguageModel, TokenStore]):
    likelihood: Likelihood = "sequence"
    measure = LanguageModelling()
    public: PublicText

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.public, self._proxy_kind = PublicText(context), kind_of_proxy(context)

    def default_of(self, key: str) -> dict[str, object]:
        if key == "mixture.rule" and self.config.public:
            require_public_apart(self.config)
            return {key: "tokens" if self._can_choose_windows() else "adaptive"}
        return super().default_of(key)

    def read(self, spec: Private, keep: Sequence[str] = ()) -> Texts:
        return read_texts(spec, self.public.vocabulary, self.context.private_cache, keep=keep)

    def try_proxies(self) -> None:
        unfitted_proxies(self.context, self.public.vocabulary)

    def score(self, records: Texts) -> Array:
        """Of one window of each record. Scored whole, long texts all go to the broadest source."""
        if selection := self.public.selection:
            counts: NDArray[Any] = selection.log_counts(self._windows(records), len(records))
            return counts[:, None]
        proxies, width = fitted_proxies(self.context, self.public), len(self.sources.names)
        windows = RecordWindows.one_of_each(records, self.config.model.max_length)

        def scores(tokens: Windows, _: Windows) -> Block:
            return scores_apart(proxies.log_likelihoods, tokens, self._proxy_kind)

        return self._sums(windows, scores, width, "Scoring", _WINDOWS_SCORED_AT_ONCE)[:, None]

    @property
    def stored(self) -> StoredModel | None:
        return self.public.stored

    def initial_model(self) -> LanguageModel:
        with seeded(self.config.seed):
            model = models.start_model(self.config.model, self.stored, self.public.vocabulary)
        _require_causal(model)
        model.network.to(self.ranks.device)
        return model

    def save(self, model: LanguageModel, folder: Path) -> None:
        models.save_model(model, folder)

    def load(self, folder: Path) -> LanguageModel:
        model = models.load_model(folder)
        if model.tokenizer.get_vocab() != self.public.vocabulary.tokenizer.get_vocab():
            raise InputError(
                f"{folder} has another tokenizer than this config's; the public text or model has changed"
            )
        model.network.to(self.ranks.device)
        return model

    def pretraining(self, model: LanguageModel, weights: Weights) -> Pretraining:
        return NextTokenJobs(self.config, self.public, model, weights).pretraining()

    def finetuning(self, model: LanguageModel, weights: Weights) -> Finetuning:
        return NextTokenJobs(self.config, self.public, model, weights).finetuning()

    def apply(self, model: LanguageModel, records: Texts) -> Array:
        """[records, 2]: the summed loss in nats of each text, or of a chat's answers, and their tokens."""

        def measure(windows: Windows, targets: Windows) -> Block:
            batch = {"windows": self._on_device(windows), "targets": self._on_device(targets)}
            losses = each_record(model.network, lambda one: summed_loss(model.network, **one), batch)
            return np.stack([losses.cpu().numpy(), (targets[:, 1:] != PAD).sum(axis=1)], axis=1)

        return self._sums(
            self._windows(records), measure, 2, "Measuring", self.config.compute.physical_batch_size
        )

    def losses(self, model: LanguageModel, records: Texts) -> Array:
        """In nats per character. Per token, a smaller vocabulary would win by having easier tokens."""
        lengths = [len(text) for text in records.store.documents(records.rows, self.public.vocabulary)]
        losses = self.apply(model, records)[:, 0] / np.maximum(lengths, 1)
        return np.stack([losses, losses], axis=1)

    def embed(self, model: LanguageModel, records: Texts) -> NDArray[np.float32]:
        def summed_states(batch: Batch) -> torch.Tensor:
            tokens = batch["tokens"]
            states = model.network.base_model(input_ids=tokens[:, :-1].clamp(min=0), use_cache=False)[0]
            counted = torch.cat([states, torch.ones_like(states[..., :1])], dim=2)
            return (counted * (tokens[:, 1:, None] != PAD)).sum(dim=1)

        def encode(windows: Windows, _: Windows) -> Block:
            return np.asarray(
                each_record(model.network, summed_states, {"tokens": self._on_device(windows)}).cpu()
            )

        width = model.network.get_output_embeddings().in_features + 1
        sums = self._sums(
            self._windows(records), encode, width, "Encoding", self.config.compute.physical_batch_size
        )
        return (sums[:, :-1] / sums[:, -1:]).astype(np.float32)

    def estimate_seconds(self, num_records: dict[str, float]) -> dict[str, float]:
        """In passes of the model over one window. A training step is about three."""
        config, network, num_sources = self.config, self.initial_model().network, len(self.sources.names)
        windows = torch.zeros((8, config.model.max_length), dtype=torch.int64)
        seconds = self._seconds_per_pass(partial(summed_loss, network), windows)
        per_record = _USUAL_TOKENS_PER_RECORD / config.model.max_length + 0.5
        scored = num_records.get("learn_weights", 0) * num_sources
        if self._proxy_kind == "ngram":
            scoring = scored * config.model.max_length * _SECONDS_PER_NGRAM_SCORE
        else:
            scoring = seconds * (scored + 3 * 32 * config.proxies.steps * num_sources)
        settings, drawn = config.finetune, num_records["finetune"] * per_record
        if config.private.num_units:
            drawn = min(drawn, config.private.num_units * (settings.max_records_per_unit or WINDOWS_PER_UNIT))
        return {
            "learn_weights": scoring,
            "pretrain": 3 * seconds * config.pretrain.steps * config.pretrain.batch_size,
            "finetune": 4 * seconds * drawn * settings.steps * settings.sample_rate,
        }

    def model_card(self, folder: Path) -> ModelCard:
        return model_card(folder)

    @torch.no_grad()
    def _sums(
        self,
        windows: RecordWindows,
        work: Callable[[Windows, Windows], Block],
        width: int,
        title: str,
        at_once: int,
    ) -> Array:
        """[records, width]: what `work` gives for a window and its targets, summed over a record."""
        # Windows of like length go together, which leaves little padding to compute.
        order = np.argsort(windows.starts - windows.stops, kind="stable")

        def compute(part: slice) -> tuple[slice, Block]:
            batch, targets = windows[order[part]], windows.targets(order[part])
            # A window's padding follows from its own length, so that no other record can change its result.
            widths = -(-(batch != PAD).sum(axis=1) // _WIDTH_STEP) * _WIDTH_STEP
            cuts = [np.s_[widths == end, :end] for end in np.unique(widths)[::-1]]
            return part, np.concatenate([work(batch[cut], targets[cut]) for cut in cuts])

        sums = np.zeros((windows.records.max(initial=-1) + 1, width))
        for part, values in self.ranks.map(compute, len(windows), at_once, title):
            np.add.at(sums, windows.records[order[part]], values)
        return sums

    def _can_choose_windows(self) -> bool:
        """Tokens are the finest sources, unless the config names others or the public text is too short."""
        config, mixture = self.config, self.config.mixture
        has_sources = (
            mixture.clusters or config.proxies.kind or any(one.split_by for one in config.public.values())
        )
        if has_sources or isinstance(mixture.prior, dict) or config.value_of("mixture.method") != "learned":
            return False
        return is_a_choice(list(self.public.sets.values()), config)

    def _windows(self, records: Texts) -> RecordWindows:
        return RecordWindows.of(records, self.config.model.max_length)

    def _on_device(self, windows: Windows) -> torch.Tensor:
        return torch.from_numpy(windows).to(self.ranks.device)


@torch.no_grad()
def _require_causal(model: LanguageModel) -> None:
    first, second = model.network(input_ids=torch.tensor([[1, 2, 3], [1, 2, 4]])).logits[:, :2]
    if not torch.allclose(first, second, rtol=1e-5, atol=1e-6 * float(first.abs().max())):
        raise InputError("model: its predictions look at later tokens, so it is not a causal language model")
