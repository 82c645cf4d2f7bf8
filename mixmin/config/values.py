"""Single values. YAML scalars reach the schema as text, so that `007`, `No` and `1e-5` keep their sense."""

import math
from collections import Counter
from typing import Any

_TRUTH = {"true": True, "false": False}


class Unquoted(str):
    """Text that was written without quotes, and so may stand for a number."""


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def require_distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    counts = Counter(name.casefold() for name in names)
    for name in names:
        if counts[name.casefold()] > 1:
            raise ValueError(f"{name!r} is listed twice")
    return names


def require_rising(ends: tuple[float, float]) -> tuple[float, float]:
    if not -1e30 <= ends[0] < ends[1] <= 1e30:
        raise ValueError(f"must be [lowest, highest], within ±1e30, not [{ends[0]:g}, {ends[1]:g}]")
    return ends


def fraction_or_auto(value: Any) -> float | str:
    if str(value).strip().casefold() == "auto":
        return "auto"
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < 1:
        raise ValueError(f"must be a number between 0 and 1, or auto, not {value!r:.80}")
    return number


def non_negative_or_infinite(value: Any) -> float:
    try:
        number = math.inf if str(value).casefold() == ".inf" else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not number >= 0:
        raise ValueError(f"must be 0, a number above that, or inf, not {value!r}")
    return number


def plain_values(value: Any) -> Any:
    """Give types to arguments that are passed on to other code, for which the schema has none."""
    if isinstance(value, dict):
        return {str(key): plain_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_values(item) for item in value]
    if isinstance(value, Unquoted):
        value = _typed(str(value))
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"must hold finite numbers, not {value}")
    return value


def _typed(text: str) -> bool | int | float | str:
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return _TRUTH.get(text.casefold(), text)
