"""A modality joined with an objective that has labels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from mixmin.config.data import Private, Public
from mixmin.config.names import DESCRIPTION
from mixmin.data.disk_array import DiskArray
from mixmin.data.labels import POSITIVE
from mixmin.data.sources import Weights
from mixmin.errors import InputError
from mixmin.mixture.positives import Reference
from mixmin.mixture.scores import LazyScores, Likelihood
from mixmin.models.stored import StoredModel
from mixmin.privacy.clipping import check_model
from mixmin.storage import read_json, write_json
from mixmin.tasks.base import Array, BaseTask, Context, ModelCard
from mixmin.tasks.supervised.features import Encoder
from mixmin.tasks.supervised.interfaces import Description, Modality, Objective, P
from mixmin.tasks.supervised.jobs import SupervisedJobs
from mixmin.tasks.supervised.predict import model_outputs
from mixmin.tasks.supervised.public import PublicSets
from mixmin.tasks.supervised.scoring import PROBE, Scorer, kind_of_proxy
from mixmin.tasks.supervised.sources import Labelled, splits_by_label
from mixmin.training.jobs import Finetuning, Pretraining
from mixmin.training.plain import seeded
from proxies.base import Inputs, Subset

_PUBLIC_SAMPLE = 512


class SupervisedTask(BaseTask[P, DiskArray]):
    likelihood: Likelihood = "label"
    public: PublicSets

    def __init__(self, context: Context, modality: Modality[P], objective: type[Objective]) -> None:
        super().__init__(context)
        self.objective = objective(self.config, lambda: [own.labels for _, own in self.public.sets.values()])
        self.modality, self.measure = modality, self.objective.measure
        self.public = PublicSets(self.objective, self._read_public, modality.overlaps)
        self._proxy_kind = kind_of_proxy(modality)

    def default_of(self, key: str) -> dict[str, object]:
        with seeded(self.config.seed):
            return super().default_of(key) or self.modality.default_of(key, self.objective.outputs)

    def read(self, spec: Private, keep: Sequence[str] = ()) -> Labelled:
        cache = self.context.private_cache
        return self.modality.read(spec, self._untrained, cache, self.objective.reader(spec), keep)

    def try_proxies(self) -> None:
        scorer = Scorer(self.modality, self.objective, self.public.labelled)
        scorer.unfitted(len(self.public.domains[0].label_names))

    @cached_property
    def reference(self) -> Reference | None:
        mixture, public = self.config.mixture, self.config.public.values()
        needs_likelihoods = mixture.rule == "published" or (
            mixture.input_shift and len(self.public.domains) > 1
        )
        return (
            self._scorer.reference() if any(map(splits_by_label, public)) and not needs_likelihoods else None
        )

    def score(self, records: Labelled) -> LazyScores:
        if encoder := self._scorer.encoder:
            self._require_records_kept_apart()
        inputs = self.features(encoder, records) if encoder else Subset(records.store, records.rows)
        if reference := self.reference:
            predicted, positive = self._scorer.probabilities(inputs), records.labels == POSITIVE
            return LazyScores(
                len(records), lambda rows: reference.statistics(predicted[rows], positive[rows])
            )
        return self._scorer.log_likelihoods(inputs, records.labels)

    def features(self, encoder: Encoder, records: Labelled) -> Inputs:
        """Of private records. A body that pretraining leaves alone serves every stage, so one pass does."""
        untouched = self.config.pretrain.method == "head" or not self.config.pretrain.steps
        is_fixed = untouched and encoder.digest == self._untrained_encoder.digest
        return encoder.cached(records, self.context.private_cache, whole_store=is_fixed)

    @property
    def stored(self) -> StoredModel | None:
        return self.modality.stored

    def initial_model(self) -> P:
        with seeded(self.config.seed):
            return self.modality.initial_model(self.objective.outputs).to(self.ranks.device)

    def save(self, model: P, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        exported = self.modality.export(model, self.objective.outputs, folder)
        write_json(folder / DESCRIPTION, {"format": 1, **self.objective.description, **exported})

    def load(self, folder: Path) -> P:
        for key, now in self._from_public.items():
            if read_json(folder / DESCRIPTION).get(key) != now:
                raise InputError(
                    f"the config and its public sets no longer give the {key!r} of {folder / DESCRIPTION}; "
                    "put back what has changed, or run the stages again"
                )
        with seeded(self.config.seed):
            return self.modality.load(folder, self.config).to(self.ranks.device)

    def model_card(self, folder: Path) -> ModelCard:
        header, code = self.modality.model_card(folder)
        file = f"{folder.name}/{DESCRIPTION}"
        return (
            header,
            f"{code}\n# {self.objective.activation_in_words(read_json(folder / DESCRIPTION), file)}",
        )

    def pretraining(self, model: P, weights: Weights) -> Pretraining | None:
        return self._jobs(model, weights).pretraining()

    def finetuning(self, model: P, weights: Weights) -> Finetuning:
        return self._jobs(model, weights).finetuning(self.features)

    @torch.no_grad()
    def apply(self, model: P, records: Labelled) -> Array:
        if not model.has_linear_head or not len(records):
            return self._apply_uncached(model, records)
        outputs = model.head(torch.from_numpy(self.embed(model, records)).to(self.ranks.device))
        return self.objective.activate(outputs.cpu(), self.objective.description)

    def apply_to_public(self, model: P, weights: Weights) -> Array:
        generator = np.random.default_rng(0)
        if not self.public.domains:  # A spread of logits that covers rare classes and common ones.
            logits = generator.normal(-1, 2.5, (_PUBLIC_SAMPLE, len(self.objective.outputs)))
            return self.objective.activate(torch.from_numpy(logits), self.objective.description)
        sizes = generator.multinomial(_PUBLIC_SAMPLE, self.sources.domain_shares(weights))
        domains = zip(self.public.domains, sizes, strict=True)
        samples = [domain.select(generator.integers(len(domain), size=size)) for domain, size in domains]
        return np.concatenate([self._apply_uncached(model, sample) for sample in samples])

    def losses(self, model: P, records: Labelled) -> Array:
        return self.objective.validation_losses(self.apply(model, records), records.labels)

    def embed(self, model: P, records: Labelled) -> NDArray[np.float32]:
        return self.features(Encoder(model, self.context), records)[np.arange(len(records))]

    def estimate_seconds(self, num_records: dict[str, float]) -> dict[str, float]:
        """In passes of the model over one record. A training step is about three."""
        config, settings, num_public = self.config, self.config.finetune, int(self.sources.domain_sizes.sum())
        seconds = self._seconds_per_pass(self._untrained, self._untrained.made_up_inputs(8))
        drawn = 3 * config.pretrain.steps * config.pretrain.batch_size
        fitted = (
            num_public if self._proxy_kind == PROBE else 32 * config.proxies.steps * len(self.public.domains)
        )
        cached = settings.method in (None, "head") and settings.augmentation == "none"
        epochs = 1 if cached else 4 * settings.steps * settings.sample_rate * settings.augmentations
        passes = {
            "learn_weights": fitted + num_records.get("learn_weights", 0),
            "pretrain": min(drawn, num_public) if config.pretrain.method == "head" else drawn,
            "finetune": epochs * num_records["finetune"],
        }
        return {stage: count * seconds for stage, count in passes.items()}

    @property
    def _from_public(self) -> Description:
        """The entries of an export's description that follow from the public sets, and decide how to read."""
        return self.objective.from_public

    @cached_property
    def _untrained(self) -> P:
        return self.initial_model()

    @cached_property
    def _untrained_encoder(self) -> Encoder:
        return Encoder(self._untrained, self.context)

    @cached_property
    def _scorer(self) -> Scorer[P]:
        encoder = self._untrained_encoder if self._proxy_kind == PROBE else None
        return Scorer(self.modality, self.objective, self.public.labelled, encoder)

    def _apply_uncached(self, model: P, records: Labelled) -> Array:
        outputs = model_outputs(model, records, self.ranks, self.config.compute.physical_batch_size)
        return self.objective.activate(outputs, self.objective.description)

    def _jobs(self, model: P, weights: Weights) -> SupervisedJobs[P]:
        model.code()  # What cannot be released is refused before it is trained.
        return SupervisedJobs(
            self.modality, self.objective, self.public, model, weights, self._public_features
        )

    def _public_features(self, encoder: Encoder, records: Labelled) -> Inputs:
        """Only the starting body's are shared. A trained body owes something to private records."""
        is_start = encoder.digest == self._untrained_encoder.digest
        return encoder.cached(records, self.context.public_cache if is_start else self.context.private_cache)

    def _read_public(self, spec: Public) -> Labelled:
        keep = [] if spec.split_by is None or splits_by_label(spec) else [spec.split_by]
        cache = self.context.public_cache
        return self.modality.read(spec, self._untrained, cache, self.objective.reader(spec), keep)

    def _require_records_kept_apart(self) -> None:
        """A body that mixes records would be refused by finetuning, after the weights' charge."""
        model = self.initial_model()
        model.train_only_the_head()
        inputs = {"inputs": model.made_up_inputs(4)}
        check_model(model, lambda module, batch: module(batch["inputs"]).sum(dim=1), inputs)
