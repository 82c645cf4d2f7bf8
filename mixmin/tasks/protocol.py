"""All that differs between images and text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from mixmin.config.data import Private
from mixmin.config.schema import Config
from mixmin.data.overlap import Overlap
from mixmin.data.private import PrivateData
from mixmin.data.records import Records
from mixmin.data.sources import Sources, Weights
from mixmin.evaluation.measure import Measure
from mixmin.mixture.scores import Likelihood
from mixmin.models.stored import StoredModel
from mixmin.training.jobs import Finetuning, Pretraining
from mixmin.training.ranks import Ranks

Model = Any
"""What `start` and `load` give, and only the task looks into."""


class Task(Protocol):
    """A task reads private data only through `read_private`, and caches it only in `private_cache`.

    It draws no noise and opens no ledger. What it owes the guarantee is that a unit's scores and examples
    depend on that unit's records and on public data, and on nothing else. All ranks call every method.
    """

    likelihood: Likelihood
    predict: ClassVar[staticmethod[..., Iterator[dict[str, Any]]]]
    """Given a model's folder, files or prompts, the config if any and the ranks: a row for each input."""

    def __init__(self, config: Config, ranks: Ranks, public_cache: Path, private_cache: Path) -> None: ...

    @property
    def stored(self) -> StoredModel | None:
        """The files of the starting model, if it has any. They are looked up once."""
        ...

    @property
    def sources(self) -> Sources:
        """From the public data alone."""
        ...

    @property
    def public_digest(self) -> str:
        """Changes with the public data, and not with where it lies."""
        ...

    @property
    def measure(self) -> Measure:
        """How the outputs of `apply` are judged: `Classification` or `LanguageModelling`."""
        ...

    def describe(self, weights: Weights) -> dict[str, Any]:
        """Further public entries for weights.json."""
        ...

    def read_private(self, keep: Sequence[str] = ()) -> PrivateData[Any]:
        """Read and check all private records, with the further columns in `keep`."""
        ...

    def read(self, spec: Private, keep: Sequence[str] = ()) -> Records[Any]:
        """Other records that are as sensitive as the private ones, such as another hospital's."""
        ...

    def overlaps(self, records: Records[Any]) -> list[Overlap]:
        """The public sets in which some of these private records appear too."""
        ...

    def try_proxies(self) -> None:
        """Raise if they cannot be built as the config asks. Nothing is fitted."""
        ...

    def score(self, records: Records[Any]) -> NDArray[np.float64]:
        """[records, outputs, sources] log-likelihoods under the proxies, which are fitted unless cached."""
        ...

    def start(self) -> Model:
        """A new model, as it is before pretraining."""
        ...

    def save(self, model: Model, folder: Path) -> None: ...

    def load(self, folder: Path) -> Model: ...

    def pretraining(self, model: Model, weights: Weights) -> Pretraining: ...

    def finetuning(self, model: Model, weights: Weights) -> Finetuning: ...

    def apply(self, model: Model, records: Records[Any]) -> NDArray[np.float64]:
        """A row a record: each class's probability, or a text's summed loss in nats and its number of
        tokens."""
        ...

    def losses(self, model: Model, records: Records[Any]) -> NDArray[np.float64]:
        """[records, 2]: a loss by which any two models compare, and the `what_if` of `choose_best`."""
        ...

    def hold_out(self, choose: Callable[[Records[Any]], NDArray[np.bool_]]) -> Records[Any]:
        """Take the records that `choose` picks out of one public set, to stand in for private ones.

        It is called before all else, and the sources are then without them.
        """
        ...

    def embed(self, model: Model, records: Records[Any]) -> NDArray[np.float32]:
        """[records, features]: what the head is given, for a text averaged over its tokens."""
        ...

    def estimate_seconds(self, num_records: dict[str, float]) -> dict[str, float]:
        """A rough time for each stage, given how many private records each reads."""
        ...

    def model_card(self, folder: Path) -> tuple[dict[str, str], str]:
        """The card's front matter, and Python code that loads the export in `folder` without mixmin."""
        ...
