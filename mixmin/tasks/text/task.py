"""Language modelling, as the stages see it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from mixmin.config.data import Private
from mixmin.config.schema import Config
from mixmin.data.documents import Document
from mixmin.data.documents.tokens import RecordWindows, Texts, Vocabulary, read_texts
from mixmin.data.overlap import Overlap, document_overlaps
from mixmin.data.private import PrivateData, read_private
from mixmin.data.sources import Sources, Weights
from mixmin.errors import InputError
from mixmin.evaluation.language import LanguageModelling
from mixmin.mixture.scores import Likelihood
from mixmin.models.stored import StoredModel
from mixmin.tasks.text import models
from mixmin.tasks.text.jobs import WINDOWS_PER_UNIT, TextJobs
from mixmin.tasks.text.models import LanguageModel
from mixmin.tasks.text.predict import continue_prompts, model_card
from mixmin.tasks.text.scoring import fitted_proxies, proxy_kind, unfitted_proxies
from mixmin.tasks.text.sources import TextSources, text_sources
from mixmin.tasks.text.tokenizer import train_vocabulary
from mixmin.tasks.text.tuning import hold_out, nats_per_character
from mixmin.training.jobs import Finetuning, Pretraining
from mixmin.training.plain import seeded
from mixmin.training.ranks import Ranks
from proxies.text import PAD, Windows
from proxies.transformer import summed_loss

_WIDTH_STEP = 8
_WINDOWS_SCORED_AT_ONCE = 1024
_USUAL_TOKENS_PER_RECORD = 200
_SECONDS_PER_NGRAM_SCORE = 4e-9


class TextTask:
    likelihood: Likelihood = "sequence"
    measure = LanguageModelling()
    predict: ClassVar[staticmethod[..., Iterator[dict[str, Any]]]] = staticmethod(continue_prompts)

    def __init__(self, config: Config, ranks: Ranks, public_cache: Path, private_cache: Path) -> None:
        self.config, self.ranks = config, ranks
        self._public_cache, self._private_cache = public_cache, private_cache
        self._proxy_kind = proxy_kind(config)
        self._held_out: dict[str, frozenset[str]] = {}

    @cached_property
    def stored(self) -> StoredModel | None:
        return models.locate(self.config.model)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if size := models.new_vocab_size(self.config.model):
            return train_vocabulary(self.config.public, size, self._public_cache)
        return models.published_vocabulary(self.config.model, self.stored)

    @cached_property
    def public(self) -> TextSources:
        return text_sources(self.config, self.vocabulary, self._public_cache, self._held_out)

    @property
    def sources(self) -> Sources:
        return self.public.sources

    @property
    def public_digest(self) -> str:
        return self.public.digest

    def describe(self, weights: Weights) -> dict[str, Any]:
        return self.public.describe(weights)

    def read_private(self, keep: Sequence[str] = ()) -> PrivateData[Any]:
        return read_private(self.config.private, lambda spec, columns: self.read(spec, [*columns, *keep]))

    def read(self, spec: Private, keep: Sequence[str] = ()) -> Texts:
        return read_texts(spec, self.vocabulary, self._private_cache, keep=keep)

    def overlaps(self, records: Texts) -> list[Overlap]:
        """Decoded from the caches, which hold just what pretraining can draw."""
        public = {
            name: map(Document, store.documents(range(len(store.bounds)), self.vocabulary))
            for name, store in self.public.sets.items()
        }
        units = [None] * len(records) if records.ids is None else records.ids
        private = map(Document, records.store.documents(records.rows, self.vocabulary), units)
        return document_overlaps(private, public)

    def try_proxies(self) -> None:
        unfitted_proxies(self.config, self.vocabulary, self.ranks)

    def score(self, records: Texts) -> NDArray[np.float64]:
        """Of one window of each record. Scored whole, long texts all go to the broadest source."""
        proxies = fitted_proxies(self.config, self.public, self.vocabulary, self.ranks, self._public_cache)
        windows, width = (
            RecordWindows.one_of_each(records, self.config.model.max_length),
            len(self.sources.names),
        )
        return self._sums(windows, proxies.log_likelihoods, width, "Scoring", _WINDOWS_SCORED_AT_ONCE)[
            :, None
        ]

    def start(self) -> LanguageModel:
        with seeded(self.config.seed):
            model = models.start_model(self.config.model, self.stored, self.vocabulary)
        _require_causal(model)
        model.network.to(self.ranks.device)
        return model

    def save(self, model: LanguageModel, folder: Path) -> None:
        models.save_model(model, folder)

    def load(self, folder: Path) -> LanguageModel:
        model = models.load_model(folder)
        if model.tokenizer.get_vocab() != self.vocabulary.tokenizer.get_vocab():
            raise InputError(
                f"{folder} has another tokenizer than this config's; the public text or model has changed"
            )
        model.network.to(self.ranks.device)
        return model

    def pretraining(self, model: LanguageModel, weights: Weights) -> Pretraining:
        return TextJobs(self.config, self.public, model, weights).pretraining()

    def finetuning(self, model: LanguageModel, weights: Weights) -> Finetuning:
        return TextJobs(self.config, self.public, model, weights).finetuning()

    def apply(self, model: LanguageModel, records: Texts) -> NDArray[np.float64]:
        def measure(windows: Windows) -> NDArray[Any]:
            losses = summed_loss(model.network, self._on_device(windows)).cpu().numpy()
            return np.stack([losses, (windows[:, 1:] != PAD).sum(axis=1)], axis=1)

        return self._sums(
            self._windows(records), measure, 2, "Measuring", self.config.compute.physical_batch_size
        )

    def losses(self, model: LanguageModel, records: Texts) -> NDArray[np.float64]:
        losses = nats_per_character(self.apply(model, records)[:, 0], records, self.vocabulary)
        return np.stack([losses, losses], axis=1)

    def hold_out(self, choose: Callable[[Texts], NDArray[np.bool_]]) -> Texts:
        held, self._held_out = hold_out(self.config.public, self.vocabulary, self._public_cache, choose)
        return held

    def embed(self, model: LanguageModel, records: Texts) -> NDArray[np.float32]:
        def encode(windows: Windows) -> NDArray[Any]:
            tokens = self._on_device(windows)
            states = model.network.base_model(input_ids=tokens[:, :-1].clamp(min=0), use_cache=False)[0]
            counted = torch.cat([states, torch.ones_like(states[..., :1])], dim=2)
            return np.asarray((counted * (tokens[:, 1:, None] != PAD)).sum(dim=1).cpu())

        width = model.network.get_output_embeddings().in_features + 1
        sums = self._sums(
            self._windows(records), encode, width, "Encoding", self.config.compute.physical_batch_size
        )
        return (sums[:, :-1] / sums[:, -1:]).astype(np.float32)

    def estimate_seconds(self, num_records: dict[str, float]) -> dict[str, float]:
        """In passes of the model over one window. A training step is about three."""
        config, network, num_sources = self.config, self.start().network, len(self.sources.names)
        windows = torch.zeros((8, config.model.max_length), dtype=torch.int64, device=self.ranks.device)
        with torch.no_grad():
            summed_loss(network, windows)
            started = time.perf_counter()
            summed_loss(network, windows).cpu()
        seconds = (time.perf_counter() - started) / len(windows) / self.ranks.size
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

    def model_card(self, folder: Path) -> tuple[dict[str, str], str]:
        return model_card(folder)

    @torch.no_grad()
    def _sums(
        self,
        windows: RecordWindows,
        work: Callable[[Windows], NDArray[Any]],
        width: int,
        title: str,
        at_once: int,
    ) -> NDArray[np.float64]:
        """[records, width]: what `work` gives for each window, summed over a record's windows."""
        # Windows of like length go together, which leaves little padding to compute.
        order = np.argsort(windows.starts - windows.stops, kind="stable")

        def compute(part: slice) -> tuple[slice, NDArray[Any]]:
            batch = windows[order[part]]
            # A window's padding follows from its own length, so that no other record can change its result.
            widths = -(-(batch != PAD).sum(axis=1) // _WIDTH_STEP) * _WIDTH_STEP
            return part, np.concatenate([work(batch[widths == own, :own]) for own in np.unique(widths)[::-1]])

        sums = np.zeros((windows.records.max(initial=-1) + 1, width))
        for part, values in self.ranks.map(compute, len(windows), at_once, title):
            np.add.at(sums, windows.records[order[part]], values)
        return sums

    def _windows(self, records: Texts) -> RecordWindows:
        return RecordWindows.of(records, self.config.model.max_length)

    def _on_device(self, windows: Windows) -> torch.Tensor:
        return torch.from_numpy(windows).to(self.ranks.device)


@torch.no_grad()
def _require_causal(model: LanguageModel) -> None:
    first, second = model.network(input_ids=torch.tensor([[1, 2, 3], [1, 2, 4]])).logits[:, :2]
    if not torch.allclose(first, second, rtol=1e-5, atol=1e-6 * float(first.abs().max())):
        raise InputError("model: its predictions look at later tokens, so it is not a causal language model")
