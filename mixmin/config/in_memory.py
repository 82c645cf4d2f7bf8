"""Data in memory, where a config would otherwise name a file."""

from __future__ import annotations

import sys
from typing import Annotated, Any

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from mixmin.config.section import Text


class InMemory(str):
    """A name that carries its object, so that only the code which opens it must tell it from a path."""

    value: Any

    @classmethod
    def of(cls, value: object, name: str) -> InMemory:
        named = cls(name)
        named.value = value
        return named


def is_instance(value: object, module: str, name: str) -> bool:
    """Without importing `module`, which is slow. Whoever has such a value has imported it."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_table(value: object) -> bool:
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "datasets", "Dataset")


def _path_or_table(value: Any, as_text: ValidatorFunctionWrapHandler) -> Any:
    if is_table(value):
        # Equal names mean the same data, as equal paths do.
        return InMemory.of(value, f"<{type(value).__name__} of {len(value)} rows at {id(value):#x}>")
    if isinstance(value, InMemory):
        return value
    if isinstance(value, str | int | float):
        return as_text(value)
    raise ValueError(
        f"must be a path, a pandas DataFrame or a datasets.Dataset, not a {type(value).__name__}"
    )


PathOrTable = Annotated[Text, WrapValidator(_path_or_table)]
