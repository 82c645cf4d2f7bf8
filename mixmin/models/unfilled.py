"""Loaders draw at random whatever a checkpoint lacks, and say so only in a log."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from mixmin.errors import InputError


def refuse_unfilled(origin: object, missing: Iterable[str], unused: Collection[str]) -> None:
    """`missing` names the model's tensors that had to come from the checkpoint, `unused` those left in it."""
    # BatchNorm's counter has no bearing on its output, and older checkpoints lack it.
    if names := sorted(name for name in missing if not name.endswith("num_batches_tracked")):
        alike = [name for name in sorted(unused) if name.endswith(names[0])] or sorted(unused)
        hint = f"It has others that the model does not, such as {alike[0]}. " if alike else ""
        raise InputError(
            f"model.name: {origin} lacks {len(names)} of the model's tensors, such as {names[0]}, which "
            f"would stay random. {hint}Save the weights under the model's own names, or take out the "
            "model.args that add layers"
        )
