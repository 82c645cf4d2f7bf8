"""Settings that the number of units rules out. Runs, estimators and loops all come here."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction

from mixmin.errors import InputError, PrivacyRefusal

_HANDFUL = 20
_FURTHEST_OFF = 3
_LARGEST_DENOMINATOR = 16


def require_sizes(delta: float, declared: int | None, *, num_units: int, num_records: int) -> None:
    """The messages give no count, since one that is copied into `num_units` would be published."""
    if delta * num_units >= 1:
        raise PrivacyRefusal(
            f"δ = {delta:g} is not below 1 / the number of units, so it would allow some to be published "
            f"whole. Set delta to 1e-{math.ceil(math.log10(num_units)) + 1} or less"
        )
    if declared is None and num_units < min(_HANDFUL, num_records):
        raise InputError(
            "the records belong to only a handful of units, whom the noise would drown. The unit is whoever "
            "is protected, such as a patient, and not a site or a class. If it is right, say so with a rough "
            "count in num_units"
        )
    if declared and not declared / _FURTHEST_OFF <= num_units <= declared * _FURTHEST_OFF:
        raise InputError(
            f"num_units = {declared:,} is over {_FURTHEST_OFF} times too "
            f"{'high' if declared > num_units else 'low'}, and every noisy mean would be off by as much. "
            "Give a rough, public count of the units, or leave it out and a noisy one is charged"
        )


def require_round(published: Mapping[str, float | None]) -> None:
    """A rate such as 256 / n, or a δ such as 1 / 10n, would publish n. Whether this refuses follows from the
    number alone."""
    for name, value in published.items():
        if value and not _is_round(value):
            raise PrivacyRefusal(
                f"{name} = {value!r} is published, and its digits may show the exact size of the data. Write "
                f"a round number, such as {value:.1e}, that does not follow from a count"
            )


def _is_round(value: float) -> bool:
    """With three digits, a power of 2, or a fraction that people would say."""
    fractions = (Fraction(value).limit_denominator(_LARGEST_DENOMINATOR), 1 / min(round(1 / value), 100))
    usual = (float(f"{value:.3g}"), 2.0 ** round(math.log2(value)), *fractions)
    return any(math.isclose(value, one) for one in usual)
