"""What the stages ask of a task."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mixmin.config.data import Private
from mixmin.config.schema import Config
from mixmin.data.apart import require_public_apart
from mixmin.data.overlap import Overlap
from mixmin.data.private import PrivateData, read_private
from mixmin.data.records import Records
from mixmin.data.sources import Sources, Weights
from mixmin.evaluation.measure import Entries, Measure
from mixmin.mixture.evidence import Evidence
from mixmin.mixture.positives import Reference
from mixmin.mixture.scores import LazyScores, Likelihood
from mixmin.models.stored import StoredModel
from mixmin.privacy.budget import Budget
from mixmin.training.jobs import Finetuning, Pretraining
from mixmin.training.ranks import Ranks

Module = TypeVar("Module", bound=nn.Module)
Store = TypeVar("Store")

Array = NDArray[np.float64]
Prediction = dict[str, str | float]
ModelCard = tuple[dict[str, str], str]
"""A card's front matter, and Python code that loads the export without mixmin."""


@dataclass(frozen=True)
class Context:
    config: Config
    ranks: Ranks
    public_cache: Path
    private_cache: Path
    """The only place where anything that follows from private records may be cached."""


class PublicData(Protocol[Store]):
    """The config's public sets. Nothing here depends on private data."""

    @property
    def sources(self) -> Sources: ...

    @property
    def digest(self) -> str:
        """Changes with the data, and not with where it lies."""

    @property
    def digest_in_any_order(self) -> str:
        """The same for its rows in any order, unless their order decides what is read."""

    def describe(self, weights: Weights) -> dict[str, object]:
        """Further entries for weights.json."""

    def overlaps(self, records: Records[Store]) -> list[Overlap]:
        """The sets in which some of these private records appear too."""

    def hold_out(self, choose: Callable[[Records[Store]], NDArray[np.bool_]]) -> Records[Store]:
        """Remove the chosen records of one set, to stand in for private ones. Call it before all else."""


class BaseTask(ABC, Generic[Module, Store]):
    """A task opens no ledger, and is given a key only to `learn_encoding`. All ranks call every method.

    Guarantee: a unit's scores and examples depend on that unit's records and on public data alone.
    """

    likelihood: Likelihood
    measure: Measure
    public: PublicData[Store]

    def __init__(self, context: Context) -> None:
        self.context, self.config, self.ranks = context, context.config, context.ranks

    @property
    def sources(self) -> Sources:
        return self.public.sources

    def default_of(self, key: str) -> dict[str, object]:
        """A key that was left out, with the value that suits the model's files and the public data."""
        if key == "mixture.method" and self.config.has_sources:
            require_public_apart(self.config)
            return {key: "learned" if self.sources.offered.sum(axis=1).max() > 1 else "uniform"}
        return {}

    def read_private(self, keep: Sequence[str] = ()) -> PrivateData[Store]:
        return read_private(self.config.private, lambda spec, columns: self.read(spec, [*columns, *keep]))

    @abstractmethod
    def read(self, spec: Private, keep: Sequence[str] = ()) -> Records[Store]:
        """Read and check private records, with the further columns in `keep`."""

    @abstractmethod
    def try_proxies(self) -> None:
        """Raise if they cannot be built as the config asks. Nothing is fitted."""

    @cached_property
    def reference(self) -> Reference | None:
        """What the learner holds the positives against, where public labels stand in for the outputs."""
        return None

    @abstractmethod
    def score(self, records: Records[Store]) -> Array | LazyScores:
        """[records, outputs, sources] log-likelihoods under the proxies, which are fitted unless cached.

        A task that has a `reference` gives its statistics in their place.
        """

    @property
    @abstractmethod
    def stored(self) -> StoredModel | None:
        """The files of the starting model, if it has any."""

    @cached_property
    def stored_sources(self) -> dict[str, StoredModel]:
        """The files of the models in `public`, by name."""
        return {}

    @abstractmethod
    def initial_model(self) -> Module:
        """A new model, as it is before pretraining."""

    @abstractmethod
    def save(self, model: Module, folder: Path) -> None: ...

    @abstractmethod
    def load(self, folder: Path) -> Module: ...

    @abstractmethod
    def model_card(self, folder: Path) -> ModelCard: ...

    @abstractmethod
    def pretraining(self, model: Module, weights: Weights) -> Pretraining | None:
        """None if the model has now been fitted, and needs no gradient steps."""

    def join_sources(self, model: Module, weights: Weights) -> None:
        """End pretraining by joining in the sources that are models."""

    def evidence(self, weights: Weights) -> Evidence:
        """What the releases among the sources have brought into the backbone."""
        return {}

    @abstractmethod
    def finetuning(self, model: Module, weights: Weights) -> Finetuning: ...

    @property
    def num_open_columns(self) -> int:
        """Those that `learn_encoding` needs a mechanism for. It follows from public data."""
        return 0

    def learn_encoding(self, model: Module, records: Records[Store], budget: Budget) -> None:
        """Settle what neither the config nor public data says of the inputs, before a job is made.

        Guarantee: `records` reach the model through the budget's `RANGES` alone.
        """

    def curves(self, before: Module, after: Module) -> list[Entries]:
        """How each input moves the outputs before and after finetuning, where inputs have names."""
        return []

    @abstractmethod
    def apply(self, model: Module, records: Records[Store]) -> Array:
        """A row for each record, in the form that `measure` judges."""

    def apply_release(self, name: str, folder: Path, records: Records[Store]) -> Array:
        """The same for an earlier release, which may be the source `name`."""
        return self.apply(self.load(folder), records)

    def apply_to_public(self, model: Module, weights: Weights) -> Array:
        """The same for a sample of the public mixture, if `measure` needs one to publish its metrics."""
        return np.empty((0, 0))

    @abstractmethod
    def losses(self, model: Module, records: Records[Store]) -> Array:
        """[records, 2]: a loss by which any two models compare, and the `what_if` of `choose_best`."""

    @abstractmethod
    def embed(self, model: Module, records: Records[Store]) -> NDArray[np.float32]:
        """[records, features]: what the head is given."""

    @abstractmethod
    def estimate_seconds(self, num_records: dict[str, float]) -> dict[str, float]:
        """A rough time for each stage, given how many private records each reads."""

    @torch.no_grad()
    def _seconds_per_pass(self, forward: Callable[[Tensor], Tensor], batch: Tensor) -> float:
        """Of one row of `batch`, with all ranks at work."""
        batch = batch.to(self.ranks.device)
        forward(batch)
        started = time.perf_counter()
        forward(batch).cpu()
        return (time.perf_counter() - started) / len(batch) / self.ranks.size
