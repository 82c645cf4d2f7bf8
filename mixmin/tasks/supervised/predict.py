"""A model's predictions, for records that have been read and for new files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from mixmin.config.data import Data
from mixmin.config.names import DESCRIPTION
from mixmin.config.schema import Config
from mixmin.config.sections import Compute
from mixmin.models.predictor import Predictor
from mixmin.privacy.clipping import each_record
from mixmin.privacy.clipping.batches import padded
from mixmin.storage import free_name, read_json
from mixmin.tasks.base import Prediction
from mixmin.tasks.supervised.interfaces import Modality, Objective, P
from mixmin.tasks.supervised.sources import Labelled
from mixmin.training.ranks import Ranks


def model_outputs(
    model: Predictor,
    records: Labelled,
    ranks: Ranks,
    batch_size: int,
    convert: Callable[[torch.Tensor], torch.Tensor] = lambda inputs: inputs,
) -> torch.Tensor:
    """[records, outputs], on the CPU."""
    device = next(model.parameters()).device

    def apply(part: slice) -> torch.Tensor:
        inputs = convert(torch.from_numpy(records.store[records.rows[part]]))
        count, batch = len(inputs), padded({"inputs": inputs.to(device)}, ranks.padding(batch_size))
        return each_record(model, lambda one: model(one["inputs"]), batch)[:count].cpu()

    blocks = ranks.map(apply, len(records), batch_size, "Predicting")
    return torch.cat([torch.empty((0, model.num_outputs)), *blocks])


def predict_files(
    modality: type[Modality[P]],
    objective: type[Objective],
    folder: Path,
    paths: Sequence[str],
    config: Config | None,
    ranks: Ranks,
) -> Iterator[Prediction]:
    description = read_json(folder / DESCRIPTION)
    model = modality.load(folder, config).to(ranks.device)
    batch_size = (config.compute if config else Compute()).physical_batch_size
    skip = bool(config and config.private.skip_unreadable)
    for path in paths:
        # New files may be private too, so nothing of them is kept.
        with TemporaryDirectory() as scratch:
            spec = Data(path=str(Path(path).absolute()), skip_unreadable=skip)
            records, names = modality.read_new(spec, model, Path(scratch), config)
            predictions = objective.activate(model_outputs(model, records, ranks, batch_size), description)
        for name, values in zip(names, predictions.tolist(), strict=True):
            outputs = dict(zip(description["classes"], values, strict=True))
            yield {free_name("input", outputs): name, **outputs}
