"""mixmin's own stages on the features of a frozen body, which are computed once for all runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from experiments.harness.bench import varied
from mixmin.config.data import Data, Private, Public
from mixmin.config.schema import Config
from mixmin.data.disk_array import DiskArray
from mixmin.data.labels import LabelReader
from mixmin.models.predictor import Predictor, linear
from mixmin.runs.folder import public_cache
from mixmin.runs.run import Run, open_run
from mixmin.storage import cached, digest
from mixmin.tasks import Context, Task
from mixmin.tasks.base import ModelCard
from mixmin.tasks.objectives.classes import Classes
from mixmin.tasks.supervised.interfaces import Description, Modality
from mixmin.tasks.supervised.sources import Labelled
from mixmin.tasks.supervised.task import SupervisedTask

_HEAD_FILE = "head.safetensors"

State = Mapping[str, Tensor]
Sets = Mapping[str, Labelled]
"""Records whose inputs are features, by the name of the file that a config gives for them."""


class Head(Predictor):
    """It starts at zero, as a new head on a pretrained body does."""

    def __init__(self, num_features: int, num_outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(num_features, num_outputs)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        self.find_head()

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.linear(features)
        return logits

    def made_up_inputs(self, count: int) -> Tensor:
        return torch.rand(count, self.linear.in_features, generator=torch.Generator().manual_seed(0))


class FrozenModality(Modality[Head]):
    def __init__(self, context: Context, sets: Sets, start: State | None, names: Tensor | None) -> None:
        super().__init__(context)
        self._sets, self._start, self._names = sets, start, names

    @property
    def knows_words(self) -> bool:
        return self._names is not None

    def head_from_names(self, model: Head, classes: tuple[str, ...], *, exclusive: bool) -> nn.Linear:
        assert self._names is not None
        return linear(self._names)

    def initial_model(self, outputs: tuple[str, ...]) -> Head:
        model = Head(next(iter(self._sets.values())).store.shape[1], len(outputs))
        if self._start:
            model.linear.load_state_dict(self._start)
        return model

    def read(
        self, spec: Private | Public, model: Head, cache: Path, labels: LabelReader, keep: Sequence[str]
    ) -> Labelled:
        return self._sets[Path(spec.path).name]

    @classmethod
    def read_new(cls, spec: Data, model: Head, cache: Path, config: Config | None) -> Any:
        raise NotImplementedError("a head without its body cannot read files")

    @classmethod
    def export(cls, model: Head, described: Description, folder: Path) -> Description:
        save_file(model.state_dict(), folder / _HEAD_FILE)
        return {}

    @classmethod
    def load(cls, folder: Path, config: Config | None) -> Head:
        state = load_file(folder / _HEAD_FILE)
        model = Head(*reversed(state["linear.weight"].shape))
        model.load_state_dict(state)
        return model

    def model_card(self, folder: Path) -> ModelCard:
        return {}, f"# {_HEAD_FILE} is a head for the frozen body"


@contextmanager
def frozen_run(
    config: Config, sets: Sets, work: Path, start: State | None = None, names: Tensor | None = None
) -> Iterator[Run]:
    """A run in a folder of its own, with its own ledger. The config's paths are the names in `sets`."""

    class FrozenRun(Run):
        def new_task(self, private_cache: Path) -> Task:
            context = Context(self.config, self.ranks, public_cache(self.config), private_cache)
            return SupervisedTask(context, FrozenModality(context, sets, start, names), Classes)

    work.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=work) as name:
        folder = Path(name)
        for file in sets:
            (folder / file).touch()
        paths = {"private.path": config.private.path}
        paths |= {f"public.{key}.path": spec.path for key, spec in config.public.items()}
        paths |= {"private.test.path": config.private.test.path or ""} if config.private.test else {}
        places = {"output": "run", "privacy.ledger": "ledger.sqlite", **paths}
        changes = {key: str(folder / place) for key, place in places.items()}
        with open_run(varied(config, changes, {"compute.cache": work / "cache"}), FrozenRun) as run:
            yield run


def stored_array(work: Path, features: NDArray[np.float32]) -> DiskArray:
    folder = work / "features" / digest(features.shape, features.tobytes())
    return DiskArray(cached(folder, lambda partial: DiskArray.write(partial, [features])))
