"""One model from several releases of one task, with no data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from mixmin.config.names import COLUMNS_BESIDE, DESCRIPTION
from mixmin.errors import InputError, explained, under
from mixmin.models.predictor import Part
from mixmin.models.stored import StoredModel
from mixmin.storage import write_json
from mixmin.tasks import modality_named, objective_named
from mixmin.tasks.supervised.source_models import load_release, matched, require_outputs


def merge_models(releases: Mapping[str, StoredModel], shares: Sequence[float], folder: Path) -> None:
    """Write the model whose outputs are the releases' mean, weighted by `shares`."""
    models, outputs = {}, {}
    for name, stored in releases.items():
        with under(name):
            outputs[name] = require_outputs(stored, None)
            if not (stored.folder / DESCRIPTION).exists():
                raise InputError("it is no release of mixmin's")
            if (stored.folder / COLUMNS_BESIDE).exists():
                raise InputError("it has columns beside its main input, and such models cannot be merged")
            models[name] = load_release(
                modality_named(outputs[name].description.get("modality", "image")), stored
            )
    first, ours = next(iter(outputs.items()))
    kinds = {name: (own.description["task"], type(models[name])) for name, own in outputs.items()}
    if other := next((name for name, kind in kinds.items() if kind != kinds[first]), None):
        raise InputError(f"{other}: it has another task or modality than {first}")
    modality = modality_named(ours.description.get("modality", "image"))
    objective, host, parts = (
        objective_named(ours.description["task"]),
        modality.host_of([*models.values()]),
        [],
    )
    for (name, model), share in zip(models.items(), shares, strict=True):
        with under(name), explained("its description is damaged"):
            labels = matched(outputs[name].labels, ours.labels, {})
            if set(labels) != set(ours.labels):
                raise InputError(f"its classes are not those of {first}")
            if (joinable := host.joinable(model)) is None:
                raise InputError(
                    f"it has another body than {first}, or is no additive model, so it cannot be merged "
                    "without data. Sites should agree on one frozen body; or name the releases as "
                    "public.NAME.model in a run that has a public set to distil them on"
                )
            matrix, shift = objective.rescaling(outputs[name].description, ours.description, len(labels))
        order = share * np.eye(len(labels))[[labels.index(label) for label in ours.labels]]
        parts.append(Part(joinable, *(torch.from_numpy(order @ one).float() for one in (matrix, shift))))
    host.join(torch.zeros(len(ours.labels)), parts)
    described = {key: ours.description[key] for key in objective.DESCRIBED} | {"classes": ours.labels}
    folder.mkdir(parents=True)
    write_json(folder / DESCRIPTION, {"format": 1, **described, **modality.export(host, described, folder)})
