"""A classifier's probabilities, for records that have been read and for new files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mixmin.config.data import Data
from mixmin.config.schema import Compute, Config
from mixmin.data.images.records import Images, read_images
from mixmin.data.images.rows import IMAGE_FORMATS
from mixmin.data.tables.readers import read_rows
from mixmin.models.classifier import Classifier
from mixmin.models.families import load_classifier
from mixmin.models.names import DESCRIPTION
from mixmin.storage import read_json
from mixmin.training.ranks import Ranks


def as_probabilities(logits: torch.Tensor, *, exclusive: bool) -> NDArray[np.float64]:
    logits = logits.cpu().double()
    return np.asarray(logits.softmax(dim=1) if exclusive else logits.sigmoid())


def probabilities(
    model: Classifier, records: Images, *, exclusive: bool, ranks: Ranks, batch_size: int
) -> NDArray[np.float64]:
    """[records, classes]."""

    @torch.no_grad()
    def apply(part: slice) -> NDArray[np.float64]:
        pixels = torch.from_numpy(records.store[records.rows[part]]).to(ranks.device)
        return as_probabilities(model(pixels), exclusive=exclusive)

    return np.concatenate(
        [np.empty((0, model.num_outputs)), *ranks.map(apply, len(records), batch_size, "Predicting")]
    )


def predict_files(
    folder: Path, inputs: Sequence[str], config: Config | None, ranks: Ranks
) -> Iterator[dict[str, Any]]:
    description = read_json(folder / DESCRIPTION)
    model = load_classifier(folder, config.model.name if config else None).to(ranks.device)
    batch_size = (config.compute if config else Compute()).physical_batch_size
    for path in inputs:
        # New files may be private too, so nothing of them is kept.
        with TemporaryDirectory() as scratch:
            spec = _reading(Path(path).absolute(), config, Path(scratch))
            records = read_images(spec, model.form.shape, Path(scratch), labels=None, keep=["file"])
            chances = probabilities(
                model,
                records,
                exclusive=description["task"] == "multiclass",
                ranks=ranks,
                batch_size=batch_size,
            )
            for file, values in zip(records.attributes["file"], chances, strict=True):
                yield {"input": file, **dict(zip(description["classes"], values.tolist(), strict=True))}


def _reading(path: Path, config: Config | None, cache: Path) -> Data:
    """A table is read like the private one where it has that one's image column."""
    plain = Data(path=str(path), skip_unreadable=bool(config and config.private.skip_unreadable))
    if config is None or config.private.input is None:
        return plain
    first = islice(read_rows(plain, [], cache, IMAGE_FORMATS), 1)
    columns = {name.strip().casefold() for row in first for name in row.cells}
    return (
        plain.model_copy(update={"input": config.private.input})
        if config.private.input.casefold() in columns
        else plain
    )
