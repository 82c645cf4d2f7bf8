"""Image classification, as the stages see it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from mixmin.config.data import Private, Public
from mixmin.config.schema import Config
from mixmin.data.images.records import Images, read_images
from mixmin.data.label_sources import LabelSources, label_sources, splits_by_label
from mixmin.data.labels import LabelReader
from mixmin.data.overlap import Overlap, record_overlaps
from mixmin.data.private import PrivateData, read_private
from mixmin.data.sources import Sources, Weights
from mixmin.evaluation.classification import Classification
from mixmin.mixture.scores import Likelihood
from mixmin.models.classifier import Classifier
from mixmin.models.families import load_classifier, locate_classifier, save_classifier, start_classifier
from mixmin.models.stored import StoredModel
from mixmin.privacy.clipping import check_model
from mixmin.storage import digest
from mixmin.tasks.images.card import model_card
from mixmin.tasks.images.features import Encoder
from mixmin.tasks.images.jobs import ImageJobs
from mixmin.tasks.images.predict import as_probabilities, predict_files, probabilities
from mixmin.tasks.images.scoring import Scorer, log_likelihoods, proxy_kind
from mixmin.tasks.images.tuning import brier_scores, hold_out
from mixmin.training.jobs import Finetuning, Pretraining
from mixmin.training.plain import seeded
from mixmin.training.ranks import Ranks
from proxies.base import Inputs, Subset

_PUBLIC_SAMPLE = 512


class ImageTask:
    likelihood: Likelihood = "label"
    predict: ClassVar[staticmethod[..., Iterator[dict[str, Any]]]] = staticmethod(predict_files)

    def __init__(self, config: Config, ranks: Ranks, public_cache: Path, private_cache: Path) -> None:
        self.config, self.ranks, self.classes = config, ranks, config.private.classes
        self.exclusive = config.task == "multiclass"
        self.measure = Classification(self.classes, self.exclusive, self._apply_to_public)
        self._public_cache, self._private_cache = public_cache, private_cache
        self._proxy_kind = proxy_kind(config)

    @cached_property
    def stored(self) -> StoredModel | None:
        return locate_classifier(self.config.model)

    @cached_property
    def public(self) -> LabelSources:
        return label_sources(self._public_sets, self.classes, exclusive=self.exclusive)

    @property
    def sources(self) -> Sources:
        return self.public.sources

    @cached_property
    def public_digest(self) -> str:
        return digest(self.sources.names, [pool.digest() for pool in self.public.pools])

    def describe(self, weights: Weights) -> dict[str, Any]:
        return {}

    def read_private(self, keep: Sequence[str] = ()) -> PrivateData[Any]:
        return read_private(self.config.private, lambda spec, columns: self.read(spec, [*columns, *keep]))

    def read(self, spec: Private, keep: Sequence[str] = ()) -> Images:
        """Labelled records that are as sensitive as the private ones."""
        labels = LabelReader(spec, self.classes, self.exclusive)
        shape = self._untrained.form.shape
        return read_images(
            spec, shape, self._private_cache, labels=labels, label_names=self.classes, keep=keep
        )

    def overlaps(self, records: Images) -> list[Overlap]:
        public = {name: own for name, (_, own) in self._public_sets.items()}
        return record_overlaps(records, public)

    def try_proxies(self) -> None:
        scorer = Scorer(self.config, self.public, None, self.ranks, self._public_cache)
        scorer.unfitted(len(self.public.pools[0].label_names))

    def score(self, records: Images) -> NDArray[np.float64]:
        encoder, inputs = None, Subset(records.store, records.rows)
        if self._proxy_kind == "probe":
            self._require_records_kept_apart()
            encoder = self._untrained_encoder
        scorer = Scorer(self.config, self.public, encoder, self.ranks, self._public_cache)
        seen = self.features(encoder, records) if encoder else inputs
        of_labels = log_likelihoods(self.public, scorer.probabilities(seen), records.labels)
        return of_labels + scorer.input_log_likelihoods(seen)

    def features(self, encoder: Encoder, records: Images) -> Inputs:
        """Of private records. A body that pretraining leaves alone serves every stage, so one pass does."""
        return encoder.cached(records, self._private_cache, whole_store=self._body_is_fixed(encoder))

    def start(self) -> Classifier:
        with seeded(self.config.seed):
            return start_classifier(self.config.model, self.stored, self.classes).to(self.ranks.device)

    def save(self, model: Classifier, folder: Path) -> None:
        save_classifier(model, folder, self.config.task, self.classes)

    def load(self, folder: Path) -> Classifier:
        with seeded(self.config.seed):
            return load_classifier(folder, self.config.model.name).to(self.ranks.device)

    def pretraining(self, model: Classifier, weights: Weights) -> Pretraining:
        return self._jobs(model, weights).pretraining()

    def finetuning(self, model: Classifier, weights: Weights) -> Finetuning:
        return self._jobs(model, weights).finetuning(self.features)

    def apply(self, model: Classifier, records: Images) -> NDArray[np.float64]:
        if not model.has_linear_head or not len(records):
            batch_size = self.config.compute.physical_batch_size
            return probabilities(
                model, records, exclusive=self.exclusive, ranks=self.ranks, batch_size=batch_size
            )
        with torch.no_grad():
            logits = model.head(torch.from_numpy(self.embed(model, records)).to(self.ranks.device))
        return as_probabilities(logits, exclusive=self.exclusive)

    def losses(self, model: Classifier, records: Images) -> NDArray[np.float64]:
        return brier_scores(self.apply(model, records), records.labels, exclusive=self.exclusive)

    def hold_out(self, choose: Callable[[Images], NDArray[np.bool_]]) -> Images:
        return hold_out(self._public_sets, self.classes, choose, exclusive=self.exclusive)

    def embed(self, model: Classifier, records: Images) -> NDArray[np.float32]:
        encoder = Encoder(model, self.ranks, self.config.compute.physical_batch_size)
        return self.features(encoder, records)[np.arange(len(records))]

    def estimate_seconds(self, num_records: dict[str, float]) -> dict[str, float]:
        """In passes of the model over one image. A training step is about three."""
        config, model, num_public = self.config, self._untrained, int(self.sources.pool_sizes.sum())
        pixels = torch.zeros((8, *model.form.shape), device=self.ranks.device)
        with torch.no_grad():
            model(pixels)
            started = time.perf_counter()
            model(pixels).cpu()
        seconds = (time.perf_counter() - started) / len(pixels) / self.ranks.size
        drawn = 3 * config.pretrain.steps * config.pretrain.batch_size
        proxies = (
            num_public if self._proxy_kind == "probe" else 32 * config.proxies.steps * len(self.public.pools)
        )
        settings = config.finetune
        cached = settings.method in (None, "head") and settings.augmentation == "none"
        epochs = 1 if cached else 4 * settings.steps * settings.sample_rate * settings.augmentations
        passes = {
            "learn_weights": proxies + num_records.get("learn_weights", 0),
            "pretrain": min(drawn, num_public) if config.pretrain.method == "head" else drawn,
            "finetune": epochs * num_records["finetune"],
        }
        return {stage: count * seconds for stage, count in passes.items()}

    def model_card(self, folder: Path) -> tuple[dict[str, str], str]:
        return model_card(folder)

    @cached_property
    def _untrained(self) -> Classifier:
        return self.start()

    @cached_property
    def _public_sets(self) -> dict[str, tuple[Public, Images]]:
        return {name: (spec, self._read_public(spec)) for name, spec in self.config.public.items()}

    def _apply_to_public(self, model: Classifier, weights: Weights) -> NDArray[np.float64]:
        generator, batch_size = np.random.default_rng(0), self.config.compute.physical_batch_size
        sizes = generator.multinomial(_PUBLIC_SAMPLE, self.sources.pool_shares(weights))
        samples = [
            pool.select(generator.integers(len(pool), size=size))
            for pool, size in zip(self.public.pools, sizes, strict=True)
        ]
        return np.concatenate(
            [
                probabilities(
                    model, sample, exclusive=self.exclusive, ranks=self.ranks, batch_size=batch_size
                )
                for sample in samples
            ]
        )

    def _jobs(self, model: Classifier, weights: Weights) -> ImageJobs:
        model.code()  # What cannot be released is refused before it is trained.
        return ImageJobs(self.config, self.public, model, weights, self.ranks, self._public_cache)

    def _body_is_fixed(self, encoder: Encoder) -> bool:
        untouched = self.config.pretrain.method == "head" or not self.config.pretrain.steps
        return untouched and encoder.digest == self._untrained_encoder.digest

    @cached_property
    def _untrained_encoder(self) -> Encoder:
        return Encoder(self._untrained, self.ranks, self.config.compute.physical_batch_size)

    def _read_public(self, spec: Public) -> Images:
        return read_images(
            spec,
            self._untrained.form.shape,
            self._public_cache,
            labels=LabelReader(spec, (*spec.classes, *self.classes)),
            label_names=spec.classes,
            keep=[] if spec.split_by is None or splits_by_label(spec) else [spec.split_by],
        )

    def _require_records_kept_apart(self) -> None:
        model = self.start()
        model.requires_grad_(False).head.requires_grad_(True)
        pixels = torch.randint(256, (4, *model.form.shape), generator=torch.Generator().manual_seed(0))
        check_model(model, lambda model, batch: model(batch["inputs"]).sum(dim=1), {"inputs": pixels})
