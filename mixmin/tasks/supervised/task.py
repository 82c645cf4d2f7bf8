"""A modality joined with an objective that has labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mixmin.config.data import Private, Public
from mixmin.config.names import DESCRIPTION
from mixmin.data.cells import folded
from mixmin.data.disk_array import DiskArray
from mixmin.data.labels import POSITIVE
from mixmin.data.sources import Weights
from mixmin.errors import InputError, under
from mixmin.mixture.evidence import Evidence
from mixmin.mixture.positives import Reference
from mixmin.mixture.scores import LazyScores, Likelihood
from mixmin.models.predictor import Predictor
from mixmin.models.published import outputs_of
from mixmin.models.stored import StoredModel
from mixmin.privacy.clipping import check_model
from mixmin.storage import read_json, write_json
from mixmin.tasks.base import Array, BaseTask, Context, ModelCard
from mixmin.tasks.supervised.features import Encoder
from mixmin.tasks.supervised.interfaces import Description, Modality, Objective, P
from mixmin.tasks.supervised.jobs import Features, SupervisedJobs
from mixmin.tasks.supervised.predict import model_outputs
from mixmin.tasks.supervised.public import PublicSets
from mixmin.tasks.supervised.scoring import PROBE, Scorer, kind_of_proxy
from mixmin.tasks.supervised.source_models import (
    NAMES,
    NO_KNOWLEDGE,
    OWN_HEAD,
    SourceModel,
    load_source,
    own_source,
)
from mixmin.tasks.supervised.sources import Labelled, splits_by_label
from mixmin.training.jobs import Finetuning, Pretraining
from mixmin.training.plain import seeded
from proxies.base import Inputs, Subset

_PUBLIC_SAMPLE, _FEATURES_AT_ONCE = 512, 8192


class SupervisedTask(BaseTask[P, DiskArray]):
    likelihood: Likelihood = "label"
    public: PublicSets

    def __init__(self, context: Context, modality: Modality[P], objective: type[Objective]) -> None:
        super().__init__(context)
        self.objective = objective(self.config, lambda: [own.labels for _, own in self.public.sets.values()])
        self.modality, self.measure = modality, self.objective.measure
        self.public = PublicSets(self.objective, self._read_public, modality.overlaps, self._source_models)
        self._proxy_kind = kind_of_proxy(modality)

    def default_of(self, key: str) -> dict[str, object]:
        if key == "model.zero_shot":
            as_head = {"pretrain.method": "head", "pretrain.head_steps": 0, "pretrain.steps": 300}
            return (
                {key: True} | ({} if self.config.gives("pretrain.method") else as_head)
                if self._is_zero_shot
                else {}
            )
        with seeded(self.config.seed):
            return super().default_of(key) or self.modality.default_of(key, self.objective.outputs)

    def read(self, spec: Private, keep: Sequence[str] = ()) -> Labelled:
        cache = self.context.private_cache
        return self.modality.read(spec, self._untrained, cache, self.objective.reader(spec), keep)

    def try_proxies(self) -> None:
        if self.public.weighed.domains[0].store is not None:
            Scorer(self.modality, self.objective, self.public.weighed).unfitted(
                len(self.public.domains[0].label_names)
            )

    @cached_property
    def reference(self) -> Reference | None:
        mixture, public = self.config.mixture, self.config.public.values()
        needs_likelihoods = mixture.rule == "published" or (
            mixture.input_shift and len(self.public.domains) > 1
        )
        by_label = any(map(splits_by_label, public)) and bool(
            self.config.pretrain.steps or not self.config.has_models
        )
        return (
            self._scorer.reference(lambda own: self._of_models(own, self._public_features))
            if by_label and not needs_likelihoods
            else None
        )

    def score(self, records: Labelled) -> LazyScores:
        if encoder := self._scorer.encoder:
            self._require_records_kept_apart()
        inputs = self.features(encoder, records) if encoder else Subset(records.store, records.rows)
        of_models = self._of_models(records, self.features)
        if reference := self.reference:
            predicted, positive = self._scorer.probabilities(inputs, of_models), records.labels == POSITIVE
            return LazyScores(
                len(records), lambda rows: reference.statistics(predicted[rows], positive[rows])
            )
        return self._scorer.log_likelihoods(inputs, records.labels, of_models)

    def features(self, encoder: Encoder, records: Labelled) -> Inputs:
        """Of private records. A body that pretraining leaves alone serves every stage, so one pass does."""
        untouched = self.config.pretrain.method == "head" or not self.config.pretrain.steps
        is_fixed = untouched and encoder.digest == self._untrained_encoder.digest
        return encoder.cached(records, self.context.private_cache, whole_store=is_fixed)

    @property
    def stored(self) -> StoredModel | None:
        return self.modality.stored

    @cached_property
    def stored_sources(self) -> dict[str, StoredModel]:
        found = {}
        for name, spec in self.config.public_models.items():
            with under(f"public.{name}.model"):
                found[name] = self.modality.locate(spec.model)
        return found

    def initial_model(self) -> P:
        with seeded(self.config.seed):
            return self.modality.initial_model(self.objective.outputs).to(self.ranks.device)

    def save(self, model: P, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        exported = self.modality.export(model, self.objective.description, folder)
        write_json(folder / DESCRIPTION, {"format": 1, **self.description(model), **exported})

    def load(self, folder: Path) -> P:
        if key := self._is_stale(described := read_json(folder / DESCRIPTION)):
            raise InputError(
                f"the config and its public sets no longer give the {key!r} of {folder / DESCRIPTION}; "
                "put back what has changed, or run the stages again"
            )
        with seeded(self.config.seed):
            model = self.modality.load(folder, self.config).to(self.ranks.device)
        model.learned = {key: described[key] for key in self.objective.LEARNED}
        return model

    def as_read_by(self, model: P, records: Labelled) -> Labelled:
        """Where `learn_encoding` has changed how the model takes them. Each follows from its own record."""
        return records

    def model_card(self, folder: Path) -> ModelCard:
        header, code = self.modality.model_card(folder)
        file = f"{folder.name}/{DESCRIPTION}"
        return (
            header,
            f"{code}\n# {self.objective.activation_in_words(read_json(folder / DESCRIPTION), file)}",
        )

    def pretraining(self, model: P, weights: Weights) -> Pretraining | None:
        return self._jobs(model, weights).pretraining()

    def join_sources(self, model: P, weights: Weights) -> None:
        if (joining := self.public.joining) and model.has_linear_head:
            own, parts = joining.exact(weights)
            if any(map(joining.is_exact, joining.models[:-1])):
                model.join(own, parts)
            else:
                Predictor.join(model, own, [])

    def evidence(self, weights: Weights) -> Evidence:
        return self.public.joining.evidence(weights) if self.public.joining else {}

    def apply_release(self, name: str, folder: Path, records: Labelled) -> Array:
        assert self.public.joining is not None
        source = next(one for one in self.public.joining.models if one.name == name)
        outputs = (
            self._source_outputs(source, records, self.features).double().numpy() @ source.matrix.T
            + source.shift
        )
        ours = [
            outputs[:, source.labels.index(one)] if one in source.labels else 0 * outputs[:, 0]
            for one in self.objective.outputs
        ]
        return self.objective.activate(torch.from_numpy(np.stack(ours, axis=1)), self.objective.description)

    def finetuning(self, model: P, weights: Weights) -> Finetuning:
        job = self._jobs(model, weights).finetuning(self.features)
        return replace(job, examples=lambda records: job.examples(self.as_read_by(model, records)))

    def apply(self, model: P, records: Labelled) -> Array:
        return self.objective.activate(self.outputs(model, records), self.description(model))

    @torch.no_grad()
    def outputs(self, model: P, records: Labelled) -> Tensor:
        if not model.has_linear_head or not len(records):
            return self._uncached_outputs(model, records)
        outputs: Tensor = model.head(torch.from_numpy(self.embed(model, records)).to(self.ranks.device))
        return outputs.cpu()

    def apply_to_public(self, model: P, weights: Weights) -> Array:
        generator = np.random.default_rng(0)
        if not self.public.domains:  # A spread of logits that covers rare classes and common ones.
            logits = generator.normal(-1, 2.5, (_PUBLIC_SAMPLE, len(self.objective.outputs)))
            return self.objective.activate(torch.from_numpy(logits), self.objective.description)
        sizes = generator.multinomial(
            _PUBLIC_SAMPLE, self.public.labelled.sources.domain_shares(self.public.of_sets(weights))
        )
        domains = zip(self.public.domains, sizes, strict=True)
        samples = [domain.select(generator.integers(len(domain), size=size)) for domain, size in domains]
        outputs = torch.cat([self._uncached_outputs(model, sample) for sample in samples])
        return self.objective.activate(outputs, self.description(model))

    def losses(self, model: P, records: Labelled) -> Array:
        return self.objective.validation_losses(self.apply(model, records), records.labels)

    def embed(self, model: P, records: Labelled) -> NDArray[np.float32]:
        return self.features(Encoder(model, self.context), self.as_read_by(model, records))[
            np.arange(len(records))
        ]

    def estimate_seconds(self, num_records: dict[str, float]) -> dict[str, float]:
        """In passes of the model over one record. A training step is about three."""
        config, settings, num_public = self.config, self.config.finetune, sum(map(len, self.public.domains))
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

    def _is_stale(self, described: Description) -> str | None:
        """An entry of an export's description that follows from the public sets, and is no longer so."""
        return next(
            (key for key, now in self.objective.from_public.items() if described.get(key) != now), None
        )

    def description(self, model: P) -> Description:
        return {**self.objective.description, **model.learned}

    @cached_property
    def _untrained(self) -> P:
        return self.initial_model()

    @cached_property
    def _untrained_encoder(self) -> Encoder:
        return Encoder(self._untrained, self.context)

    @cached_property
    def _scorer(self) -> Scorer[P]:
        has_probes = self._proxy_kind == PROBE and self.public.weighed.domains[0].store is not None
        return Scorer(
            self.modality,
            self.objective,
            self.public.weighed,
            self._untrained_encoder if has_probes else None,
        )

    @property
    def _is_zero_shot(self) -> bool:
        """Unless the config says. A classifier of our very classes keeps its head as it is."""
        spec, ours = self.config.model, self.objective.outputs
        if not (self.config.private.classes and spec.pretrained and self.stored) or spec.label_words:
            return False
        if self.modality.knows_words or spec.prompts:
            return True
        is_a_source = any(one.version == self.stored.version for one in self.stored_sources.values())
        own = None if is_a_source else outputs_of(self.stored)
        return (
            own is not None and own.labels != ours and set(map(folded, ours)) <= set(map(folded, own.labels))
        )

    def _source_models(self) -> list[SourceModel]:
        modality, objective, model, found = self.modality, self.objective, self._untrained, []
        with seeded(self.config.seed):
            if self.config.model.zero_shot and modality.knows_words:
                head = modality.head_from_names(model, objective.outputs, exclusive=objective.exclusive)
                found.append(own_source(NAMES, head, objective))
            elif self.config.model.zero_shot:
                with under("model.zero_shot"):
                    if self.stored is None or self.config.model.prompts:
                        raise InputError(
                            "the model has no text tower and is no sentence encoder, so it knows no words"
                        )
                    found.append(
                        load_source(
                            OWN_HEAD, self.config.model.name, self.stored, {}, modality, objective, model
                        )
                    )
            for name, spec in self.config.public_models.items():
                stored = self.stored_sources[name]
                with under(f"public.{name}.model"):
                    found.append(
                        load_source(name, spec.model, stored, spec.aliases, modality, objective, model)
                    )
        return [*found, own_source(NO_KNOWLEDGE, None, objective)]

    def _of_models(self, records: Labelled, features: Features) -> list[Array]:
        """What each source that is a model predicts, as a proxy would."""
        models = self.public.joining.models if self.public.joining else []
        return [
            self.objective.as_proxy(self._source_outputs(one, records, features), one.description)
            for one in models
        ]

    @torch.no_grad()
    def _source_outputs(self, source: SourceModel, records: Labelled, features: Features) -> Tensor:
        """[records, its labels], each from its own record."""
        size, nothing = self.config.compute.physical_batch_size, torch.zeros(len(records), len(source.labels))
        if isinstance(source.joinable, nn.Linear):
            inputs, blocks = features(self._untrained_encoder, records), np.arange(len(records))
            parts = (
                inputs[blocks[start : start + _FEATURES_AT_ONCE]]
                for start in range(0, len(blocks), _FEATURES_AT_ONCE)
            )
            return torch.cat([nothing[:0], *(source.joinable(torch.from_numpy(part)) for part in parts)])
        return (
            model_outputs(source.network, records, self.ranks, size, source.inputs)
            if source.network
            else nothing
        )

    def _uncached_outputs(self, model: P, records: Labelled) -> Tensor:
        size = self.config.compute.physical_batch_size
        return model_outputs(model, self.as_read_by(model, records), self.ranks, size)

    def _jobs(self, model: P, weights: Weights) -> SupervisedJobs[P]:
        model.code()  # What cannot be released is refused before it is trained.
        return SupervisedJobs(
            self.modality,
            self.objective,
            self.public,
            model,
            weights,
            self._public_features,
            partial(self._source_outputs, features=self._public_features),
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
