"""The league's arms for a task whose records are the features of a frozen body."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

import mixmin
from experiments.harness.bench import Changes
from experiments.league.frozen import as_data, as_source, in_a_new_folder, stored_array
from experiments.league.opacus_head import Examples, Tuned, tuned_opacus
from experiments.league.row import DELTA, EPSILON, PARALLEL, Arms
from mixmin.config.schema import Config
from mixmin.data.disk_array import DiskArray
from mixmin.evaluation import macro_auroc
from mixmin.models.predictor import linear
from mixmin.pretrain import pretrain
from mixmin.runs.folder import BACKBONE, MODEL
from mixmin.runs.run import Run, open_run
from mixmin.storage import digest
from mixmin.tasks.supervised.sources import Labelled

NOT_LEARNED, BACKBONE_ALONE = "mixmin, with the mixture left at its prior", "mixmin, before finetuning"
WITHOUT_NOISE = "mixmin at ε = ∞"
OPACUS_ON_STAGES = "Opacus at its best, on the same stages as mixmin"
OPACUS_AGAIN = "The better Opacus column's best setting, with new noise"

_PRIOR: Changes = {"mixture.method": "fixed", "mixture.prior": "by_name"}
_PRETRAINED: dict[str, nn.Linear] = {}
_RIDGES = (1e-3, 1e-2, 0.1, 0.3, 1, 3, 10, 30, 100)


@dataclass(frozen=True)
class Problem:
    """All records share one store of features, of which the last `last_width` are the body's own output."""

    task: str
    train: Labelled
    test: Labelled
    public: Labelled | None
    split_by: str | None
    last_width: int
    work: Path
    seed: int
    names: torch.Tensor | None = None
    """The head that the model gives for the classes with no private data, with its biases last."""

    def arms(self) -> Arms:
        ours, opacus, has_public = cache(self.mixmin), cache(self._opacus), self.public is not None
        arms: dict[str, Callable[[], float]] = {
            "opacus": lambda: opacus("last", pretrained=False).best,
            "mixmin": lambda: ours()[MODEL],
            "not_private": self._ridge,
            WITHOUT_NOISE: lambda: self.mixmin({"privacy.epsilon": np.inf})[MODEL],
            OPACUS_AGAIN: lambda: max(opacus("last", pretrained=one) for one in {False, has_public}).again,
        }
        if self.last_width < self.train.store.shape[1]:
            arms[OPACUS_ON_STAGES] = lambda: opacus("stages", pretrained=has_public).best
        if self.names is not None:
            arms["public"] = lambda: self.mixmin({"privacy.epsilon": 0})[MODEL]
        if self.public is None:
            return arms
        return arms | {
            "public": lambda: self.score(self._predictions(self._pretrained("stages", _PRIOR))),
            "uniform_opacus": lambda: opacus("last", pretrained=True).best,
            "parallel": lambda: self.mixmin(PARALLEL)[MODEL],
            BACKBONE_ALONE: lambda: ours()[BACKBONE],
            NOT_LEARNED: lambda: self.mixmin(_PRIOR)[MODEL],
        }

    def score(self, predictions: np.ndarray) -> float:
        if self.task == "multiclass":
            return float((predictions.argmax(axis=1) == self.test.labels.argmax(axis=1)).mean())
        return macro_auroc(self.test.labels, predictions)

    @contextmanager
    def opened(self, changes: Changes) -> Iterator[Run]:
        with self._config("stages", changes) as config, open_run(config) as run:
            yield run

    def judged(self, run: Run, model: Any) -> tuple[float, float]:
        logits = torch.from_numpy(self._predictions(model))
        predicted = (logits.softmax(dim=1) if self.task == "multiclass" else logits.sigmoid()).numpy()
        return self.score(logits.numpy()), float(np.square(predicted - self.test.labels).mean())

    def _config(self, readout: str, *changes: Changes) -> AbstractContextManager[Config]:
        """The shortest one, with the data's size."""
        sets, classes = self.sets(readout), self.train.label_names
        private = {"name": "league", "classes": classes, "num_units": len(self.train.units()[0])}
        public: dict[str, Any] = {}
        if self.public is not None:
            public["other"] = as_data(sets["public"], self.work) | {"split_by": self.split_by}
        if self.names is not None:
            public["head"] = {"model": as_source(self.names, self.task, classes, self.work)}
        settings = {
            "task": self.task,
            "modality": "array",
            "private": private | as_data(sets["train"], self.work),
            "public": public,
            "privacy": {"epsilon": EPSILON, "delta": DELTA, "insecure_seed": self.seed},
            "split": {"test": 0},
        }
        return in_a_new_folder(settings, self.work, *changes)

    def mixmin(self, *changes: Changes) -> dict[str, float]:
        with self._config("stages", *changes) as config:
            release = mixmin.run(config)
            return {
                stage: self.score(self._predictions(_head_in(release / stage))) for stage in (MODEL, BACKBONE)
            }

    def _pretrained(self, readout: str, changes: Changes) -> nn.Linear:
        """Seeds that share their public records share this too."""
        public = self.sets(readout)["public"]
        if (
            key := digest(public.digest(), public.store.folder.name, self.train.label_names, changes)
        ) not in _PRETRAINED:
            with self._config(readout, changes) as config:
                _PRETRAINED[key] = _head_in(pretrain(config))
        return _PRETRAINED[key]

    @torch.no_grad()
    def _predictions(self, head: torch.nn.Module) -> np.ndarray:
        return np.asarray(head(_features(self.test)))

    def _opacus(self, readout: str, *, pretrained: bool) -> Tuned:
        sets, start = self.sets(readout), self.names
        if pretrained:
            head = self._pretrained(readout, {"mixture.method": "uniform"})
            start = torch.cat([head.weight, head.bias[:, None]], dim=1).detach()
        targets, owners = torch.from_numpy(self.train.labels).float(), torch.from_numpy(self.train.units()[1])
        activation = partial(torch.softmax, dim=-1) if self.task == "multiclass" else torch.sigmoid
        train, test = Examples(_features(sets["train"]), targets, owners), _features(sets["test"])
        return tuned_opacus(train, test, self.score, activation, start=start, seed=self.seed)

    def _ridge(self) -> float:
        """The best of a few, on the private records alone or with the public ones that have their labels."""
        choices = [[self.train]]
        if self.public is not None and self.public.label_names == self.train.label_names:
            choices.append([self.train, self.public])
        scores = []
        for parts in choices:
            features = torch.cat([_features(part) for part in parts])
            labels = torch.from_numpy(np.concatenate([part.labels for part in parts])).float()
            centred, test = features - features.mean(dim=0), _features(self.test) - features.mean(dim=0)
            # One decomposition serves every penalty.
            values, axes = torch.linalg.eigh(centred.T @ centred)
            test, along = test @ axes, axes.T @ (centred.T @ labels)
            for penalty in _RIDGES:
                head = along / (values + penalty * values.sum() / len(features))[:, None]
                scores.append(self.score((test @ head + labels.mean(dim=0)).numpy()))
        return max(scores)

    def sets(self, readout: str) -> dict[str, Labelled]:
        store = (
            self.train.store
            if readout == "stages"
            else _last_layer(self.train.store, self.last_width, self.work)
        )
        sets = {"train": self.train, "test": self.test, "public": self.public}
        return {name: replace(records, store=store) for name, records in sets.items() if records is not None}


@cache
def _last_layer(store: DiskArray, width: int, work: Path) -> DiskArray:
    return stored_array(work, np.ascontiguousarray(store[np.arange(len(store))][:, -width:]))


def _head_in(model: Path) -> nn.Linear:
    state = load_file(model / "model.safetensors")
    return linear(state["1.weight"], state["1.bias"])


def _features(records: Labelled) -> torch.Tensor:
    return torch.from_numpy(records.store[records.rows])
