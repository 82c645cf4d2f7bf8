"""From epochs and a batch size to a rate and steps, which are published, without counting the data."""

from __future__ import annotations

import math
from numbers import Real

from mixmin.errors import InputError


def rate_of(sample_rate: float | None, batch_size: int | None, num_units: int | None) -> float:
    """Two digits, so that the rate does not show `num_units` either."""
    _require_one_of(sample_rate=sample_rate, batch_size=batch_size)
    if sample_rate is not None:
        if sample_rate > 1:
            raise InputError(f"sample_rate must be above 0 and at most 1, not {sample_rate}")
        return sample_rate
    if not isinstance(num_units, Real) or not num_units > 0:
        raise InputError(
            "batch_size needs num_units, a rough count that is public, since a rate that followed from the "
            "exact count would publish it"
        )
    assert batch_size is not None
    return min(float(f"{batch_size / num_units:.2g}"), 1.0)


def steps_of(steps: int | None, epochs: float | None, sample_rate: float) -> int:
    """An epoch is as many steps as take each unit once on average."""
    _require_one_of(steps=steps, epochs=epochs)
    if steps is not None:
        return steps
    assert epochs is not None
    return math.ceil(round(epochs / sample_rate, 6))  # Rounded, since 3 / 0.1 is a little over 30.


def _require_one_of(**arguments: float | None) -> None:
    given = {name: value for name, value in arguments.items() if value is not None}
    if len(given) != 1:
        raise InputError(f"give {' or '.join(arguments)}" + ", not both" * bool(given))
    ((name, value),) = given.items()
    if not isinstance(value, Real) or not 0 < value < math.inf:
        raise InputError(f"{name} must be a number above 0, not {value!r}")
