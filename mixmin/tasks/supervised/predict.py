"""A model's predictions, for records that have been read and for new files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from mixmin.config.data import Data
from mixmin.config.schema import Config
from mixmin.config.sections import Compute
from mixmin.models.predictor import Predictor
from mixmin.models.table_predict import Applied
from mixmin.privacy.clipping import each_record
from mixmin.privacy.clipping.batches import padded
from mixmin.tasks.supervised.interfaces import Modality, P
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


def apply_to_files(
    modality: type[Modality[P]],
    folder: Path,
    paths: Sequence[str],
    config: Config | None,
    ranks: Ranks,
    keep: Sequence[str],
) -> Iterator[Applied]:
    model = modality.load(folder, config).to(ranks.device)
    batch_size = (config.compute if config else Compute()).physical_batch_size
    skip = bool(config and config.private.skip_unreadable)
    for path in paths:
        # New files may be private too, so nothing of them is kept.
        with TemporaryDirectory() as scratch:
            spec = Data(path=str(Path(path).absolute()), skip_unreadable=skip)
            records, names = modality.read_new(spec, model, Path(scratch), config, keep)
            outputs = model_outputs(model, records, ranks, batch_size).numpy()
        yield Applied(outputs, names, {name: records.attributes[name].tolist() for name in keep})
