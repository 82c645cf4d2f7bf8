"""What all sections of the config share: strictness, and the types of their values."""

from collections.abc import Mapping
from copy import copy
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr

from mixmin.config.values import (
    as_list,
    fraction_or_auto,
    non_negative_or_infinite,
    plain_values,
    require_distinct,
    require_rising,
)

Text = Annotated[str, Field(min_length=1)]
Names = Annotated[tuple[Text, ...], BeforeValidator(as_list), AfterValidator(require_distinct)]
Filter = dict[Text, Annotated[tuple[str, ...], BeforeValidator(as_list)]]
Arguments = Annotated[dict[str, Any], BeforeValidator(plain_values)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
FractionOrAuto = Annotated[float | Literal["auto"], BeforeValidator(fraction_or_auto)]
Share = Annotated[float, Field(ge=0, lt=1)]
Range = Annotated[tuple[float, float], AfterValidator(require_rising)]
Epsilon = Annotated[float, Field(allow_inf_nan=True), BeforeValidator(non_negative_or_infinite)]


def _several(edges: Any) -> Any:
    return (
        edges.split(",") if isinstance(edges, str) else [edges] if isinstance(edges, int | float) else edges
    )


def _rising(edges: tuple[float, ...]) -> tuple[float, ...]:
    if not edges or any(low >= high for low, high in pairwise(edges)):
        raise ValueError("give them in rising order, such as [40, 70]")
    return edges


Edges = Annotated[tuple[float, ...], BeforeValidator(_several), AfterValidator(_rising)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
    )

    _declared: Any = PrivateAttr(default=None)

    @property
    def declared(self) -> Self:
        """As it was written, where its stage is idle."""
        found: Self = self._declared or self
        return found

    def in_place_of(self, declared: Self) -> Self:
        idle = copy(self)
        idle._declared = declared.declared
        return idle

    def filled(self, values: Mapping[str, Any]) -> Self:
        """A copy with these values for keys that were left out, which they still count as."""
        filled = copy(self)
        filled.__dict__.update(values)
        return filled
