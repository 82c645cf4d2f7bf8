"""Models as sources: loading them, and matching their outputs with ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mixmin.config.names import COLUMNS_BESIDE, DESCRIPTION
from mixmin.data.cells import folded
from mixmin.errors import InputError, explained
from mixmin.mixture.evidence import UNSTATED, Evidence, read_evidence
from mixmin.models.predictor import Predictor
from mixmin.models.published import Outputs, outputs_of
from mixmin.models.stored import StoredModel
from mixmin.progress import log
from mixmin.storage import digest
from mixmin.tasks.base import Array
from mixmin.tasks.supervised.interfaces import Description, Modality, Objective, P

NO_KNOWLEDGE, NAMES, OWN_HEAD = "no knowledge", "class names", "own head"


@dataclass(frozen=True)
class SourceModel:
    """All of it is public."""

    name: str
    labels: tuple[str, ...]
    """Spelt as our outputs, where they are those."""
    description: Description
    digest: str
    matrix: Array
    shift: Array
    """These two are `Objective.rescaling`."""
    joinable: nn.Module | None
    """What the initial model's `join` takes. A linear layer reads that model's features."""
    network: Predictor | None = None
    inputs: Callable[[Tensor], Tensor] = lambda inputs: inputs
    """From the initial model's inputs to those of `network`."""
    evidence: Evidence = field(default_factory=dict)
    """Of a release."""


def own_source(name: str, head: nn.Linear | None, objective: Objective) -> SourceModel:
    """A head for our very outputs, which follows from the config. Without one, they are all 0."""
    size, made_of = len(objective.outputs), name
    return SourceModel(
        name, objective.outputs, objective.description, made_of, np.eye(size), np.zeros(size), head
    )


def load_source(
    name: str,
    named: str,
    stored: StoredModel,
    aliases: Mapping[str, str],
    modality: Modality[P],
    objective: Objective,
    model: P,
) -> SourceModel:
    """`named` is what the config calls its files, and `model` is the initial one."""
    outputs = require_outputs(stored, modality.config.input_kind)
    is_release = (stored.folder / DESCRIPTION).exists()
    if (stored.folder / COLUMNS_BESIDE).exists():
        log.warning("%s is a source for its main input alone, and not for the columns beside that", name)
    if is_release:
        # Only the config's own model may be made by the config's code.
        config = modality.config if modality.stored and modality.stored.version == stored.version else None
        network = load_release(type(modality), stored, config)
    else:
        network = require_sound(modality.published(named, stored, len(outputs.labels), model), outputs)
    with explained("its description is damaged"):
        matrix, shift = objective.rescaling(outputs.description, objective.description, len(outputs.labels))
    stated = read_evidence(stored.folder)
    evidence = {stored.version: UNSTATED} if is_release and stated is None else stated or {}
    labels, joinable = matched(outputs.labels, objective.outputs, aliases), model.joinable(network)
    network.to(modality.context.ranks.device if joinable is None else "cpu")
    made_of, inputs = digest(stored.version, labels), model.inputs_for(network)
    return SourceModel(
        name, labels, outputs.description, made_of, matrix, shift, joinable, network, inputs, evidence
    )


def require_outputs(stored: StoredModel, modality: str | None) -> Outputs:
    if (outputs := outputs_of(stored)) is None:
        raise InputError("it is no classifier, so it has no outputs to offer")
    if (
        modality
        and (own := outputs.description.get("modality", "image")) != modality
        and "format" in outputs.description
    ):
        raise InputError(f"it reads {own} data, and this run {modality} data")
    return outputs


def load_release(modality: type[Modality[P]], stored: StoredModel, config: Any = None) -> P:
    with stored.reading("*.safetensors") as folder, explained(f"cannot load the model in {folder}"):
        return require_sound(modality.load(folder, config), require_outputs(stored, None))


@torch.no_grad()
def require_sound(network: P, outputs: Outputs) -> P:
    tensors = (one for one in network.state_dict().values() if one.is_floating_point())
    if any(one.isnan().any() for one in tensors) or not network(network.made_up_inputs(4)).isfinite().all():
        raise InputError("its weights or its outputs are not all finite")
    if network.num_outputs != len(outputs.labels):
        raise InputError(f"it gives {network.num_outputs} outputs, and names {len(outputs.labels)}")
    return network.requires_grad_(False)


def matched(labels: tuple[str, ...], outputs: tuple[str, ...], aliases: Mapping[str, str]) -> tuple[str, ...]:
    """A lone output is taken for ours, whatever it is called."""
    meant, ours = (
        {folded(theirs): name for theirs, name in aliases.items()},
        {folded(name): name for name in outputs},
    )
    renamed = (meant.get(folded(label), label) for label in labels)
    found = (
        outputs
        if len(labels) == len(outputs) == 1
        else tuple(ours.get(folded(label), label) for label in renamed)
    )
    if len(set(found)) < len(found):
        raise InputError("two of its outputs have the same name, after `aliases`")
    return found
