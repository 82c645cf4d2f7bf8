"""One parameter's gradient for each of several units, formed only where that is cheaper than not forming it.

A weight's gradient is a sum of outer products, one for each token or pixel. Its norm follows from two Gram
matrices, and the clipped sum from one product (book-keeping: Bu et al., ICML 2023).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mixmin.privacy.clipping.memory import empty
from mixmin.privacy.clipping.units import Block, Units

# Writing one number of a unit's gradient and reading it twice takes about as long as this many multiply-adds.
_COST_OF_FORMING = 40
# Above this many numbers a unit, they fit neither the cache nor the heap, and take three times as long.
_LARGE = 2**20
# Whatever time it would save, a gradient is not formed if it takes this many times the memory of its factors.
_MAX_MEMORY_FORMED = 2
# A longer sum of squares in single precision can drop its small terms.
_LONGEST_SUM = 4096
# Added to squared lengths, so that a huge factor times one whose square underflows is still seen.
_UNDERFLOW = 1e-30
# A squared norm from Gram matrices is off by about this many roundings of its uncancelled size.
_ROUNDINGS = 4
# With more terms, that would be too large a share of the norm even where they are merely orthogonal.
_MAX_FP32_TERMS = 256
# However exact the norm, terms that cancel leave their own rounding errors in the sum.
_MIN_ERROR = 2**-30


def channels_last(gradient: Tensor, *, leading: int = 0) -> Tensor:
    """The order in which gradients are held: for a convolution, that in which patches are fastest to copy."""
    return gradient.movedim(leading + 1, -1) if gradient.ndim - leading >= 4 else gradient


def squared_norms(rows: Tensor) -> Tensor:
    """[units, numbers] to [units], in double precision."""
    whole = rows.shape[1] // _LONGEST_SUM * _LONGEST_SUM
    squares: Tensor = torch.linalg.vector_norm(rows[:, whole:], dim=1).double().square()
    if whole:
        blocks = rows[:, :whole].unflatten(1, (-1, _LONGEST_SUM))
        squares += torch.linalg.vector_norm(blocks, dim=2).double().square().sum(1)
    return squares


def cheaper_to_form(terms: int, height: int, width: int) -> bool:
    """Whether a [height, width] sum of `terms` outer products is cheaper to form than to leave in factors."""
    factors, formed = terms * (height + width), height * width
    cost = _COST_OF_FORMING * formed * (3 if formed > _LARGE else 1)
    return terms * factors > cost and formed < _MAX_MEMORY_FORMED * factors


@dataclass
class Outer:
    """For each record, or in a `block` for each unit, the sum over terms of left ⊗ right."""

    left: Tensor
    """[records, terms, height]; or [records, terms] of row numbers, which stand for one-hot vectors."""
    right: Tensor
    """[records, terms, width]; or, until `ready`, any view of those numbers, such as overlapping patches."""
    height: int

    @property
    def is_lookup(self) -> bool:
        return self.left.ndim == 2

    @property
    def terms(self) -> int:
        return self.left.shape[1]

    @property
    def width(self) -> int:
        return math.prod(self.right.shape[1:]) // self.terms

    def ready(self, dtype: torch.dtype) -> Outer:
        """The factors as the methods below need them. Patches are copied here, so as not to be held."""
        right = self.right.reshape(len(self.right), self.terms, self.width).to(dtype)
        return Outer(self.left if self.is_lookup else self.left.to(dtype), right, self.height)

    def of(self, records: slice) -> Outer:
        return Outer(self.left[records], self.right[records], self.height)

    def block(self, block: Block, dtype: torch.dtype) -> Outer:
        """Ready, with the terms of each unit's records together."""
        own = self.of(block.records).ready(dtype)
        if block.size == 1:
            return own
        left, right = (
            factor.reshape(-1, block.size * self.terms, *factor.shape[2:]) for factor in (own.left, own.right)
        )
        return Outer(left, right, self.height)

    def form(self, onto: Tensor, *, is_new: bool) -> None:
        """Add to `onto`, of [units, height × width], or overwrite it if it is new."""
        num_units, _, width = self.right.shape
        if not self.is_lookup:
            onto.view(num_units, self.height, width).baddbmm_(self.left.mT, self.right, beta=int(not is_new))
            return
        rows = self.left + self.height * torch.arange(num_units, device=self.left.device)[:, None]
        matrix = (onto.zero_() if is_new else onto).view(-1, width)
        matrix.index_add_(0, rows.flatten(), self.right.flatten(0, 1))

    def left_gram(self, other: Outer) -> Tensor:
        """[units, terms, other's terms]: the inner products of the left factors."""
        if self.is_lookup and other.is_lookup:
            return self.left[:, :, None] == other.left[:, None, :]
        if self.is_lookup:
            return other.left_gram(self).mT
        if other.is_lookup:
            return self.left.gather(2, other.left[:, None, :].expand(-1, self.left.shape[1], -1))
        return _gram(self.left, other.left)

    def add_to(self, total: Tensor, weights: Tensor, dropped: Tensor | None) -> None:
        """Add the gradients of the records that are not `dropped`, each times its weight, to `total`."""
        own = self.ready(weights.dtype)
        left, right, matrix = own.left, own.right, total.view(self.height, -1)
        if dropped is not None:
            right = right.masked_fill(dropped[:, None, None], 0)
            left = left if self.is_lookup else left.masked_fill(dropped[:, None, None], 0)
        if self.is_lookup or right.shape[2] <= self.height:
            right = right * weights[:, None, None]
        else:
            left = left * weights[:, None, None]
        if self.is_lookup:
            matrix.index_add_(0, left.flatten(), right.flatten(0, 1).to(total.dtype))
        elif total.dtype == weights.dtype:
            matrix.addmm_(left.flatten(0, 1).T, right.flatten(0, 1))
        else:
            matrix += left.flatten(0, 1).T @ right.flatten(0, 1)


def _gram(first: Tensor, second: Tensor) -> Tensor:
    if first is second and first.shape[1] == 1:
        return torch.linalg.vector_norm(first, dim=2, keepdim=True).square_()  # type: ignore[no-any-return]
    return torch.bmm(first, second.mT)


def form(outer: Outer, blocks: Sequence[Block], dtype: torch.dtype, onto: Tensor | None = None) -> Tensor:
    """[the blocks' units, height × width], added in place to `onto` if that is given."""
    first, is_new = blocks[0].units.start, onto is None
    if onto is None:
        shape = blocks[-1].units.stop - first, outer.height * outer.width
        onto = empty(*shape, dtype=dtype, device=outer.right.device)
    for block in blocks:
        own = onto[block.units.start - first : block.units.stop - first]
        outer.block(block, dtype).form(own, is_new=is_new)
    return onto


def _by_grams(factored: list[Outer]) -> tuple[Tensor, Tensor]:
    """The squared norm of each unit's sum of `factored`, and the rounding error that it may hold.

    That error is in proportion to what the squared norm would be if no term cancelled another.
    """
    squares, lengths = [], []
    for index, outer in enumerate(factored):
        for other in factored[index:]:
            left, right = outer.left_gram(other), _gram(outer.right, other.right)
            if other is outer:
                diagonals = [gram.diagonal(dim1=1, dim2=2).double() + _UNDERFLOW for gram in (left, right)]
                lengths.append((diagonals[0] * diagonals[1]).sqrt().sum(1))
            square = right.mul_(left).sum(2).sum(1, dtype=torch.float64)
            squares.append(square if other is outer else 2 * square)
    error = max(_ROUNDINGS * torch.finfo(factored[0].right.dtype).eps, _MIN_ERROR)
    return sum(squares[1:], squares[0]), error * sum(lengths[1:], lengths[0]).square()


class UnitGradients:
    """All uses of one parameter in a physical batch.

    The smaller units stay in factors and the larger are formed. Which, follows from a unit's own size.
    """

    def __init__(self, units: Units, dtype: torch.dtype) -> None:
        self._units, self._dtype = units, dtype
        self._factored: list[Outer] = []
        self._in_factors = units.blocks
        self._formed: Tensor | None = None
        """[the units of the other blocks, numbers]."""

    def add(self, part: Tensor | Outer) -> None:
        """Take in one use: factors, or a tensor of [units, *the parameter's shape] that may be written to."""
        if isinstance(part, Tensor):
            rows = channels_last(part, leading=1).reshape(len(part), -1).to(self._dtype).contiguous()
            self._formed = rows if self._formed is None else self._formed.add_(rows)
        else:
            self._factored.append(part)
        if self._formed is not None or self._cheaper_to_form(self._units.blocks[0]):
            self._form_from(0)

    def _cheaper_to_form(self, block: Block) -> bool:
        height, width = self._factored[0].height, self._factored[0].width
        lookups = block.size * sum(outer.terms for outer in self._factored if outer.is_lookup)
        others = block.size * self._terms - lookups
        return lookups**2 > _COST_OF_FORMING * height or cheaper_to_form(others, height, width)

    @property
    def _terms(self) -> int:
        return sum(outer.terms for outer in self._factored)

    def _form_from(self, first: int) -> None:
        self._in_factors, blocks = self._units.blocks[:first], self._units.blocks[first:]
        for outer in self._factored:
            self._formed = form(outer, blocks, self._dtype, self._formed)
        self._factored = [outer.of(slice(blocks[0].records.start)) for outer in self._factored if first]

    def measure(self, squares: Tensor, errors: Tensor) -> None:
        """After the last use, add to each unit's squared norm and to the rounding error that it may hold."""
        for index, block in enumerate(self._in_factors if self._factored else ()):
            if self._cheaper_to_form(block):
                self._form_from(index)
                break
            dtype = self._dtype if block.size * self._terms <= _MAX_FP32_TERMS else torch.float64
            square, error = _by_grams([outer.block(block, dtype) for outer in self._factored])
            squares[block.units].add_(square)
            errors[block.units].add_(error)
        if self._formed is not None:
            squares[-len(self._formed) :].add_(squared_norms(self._formed))

    def add_to(self, total: Tensor, weights: Tensor, dropped: Tensor | None) -> None:
        """Add the units' gradients, each times its weight, to the flat `total`.

        Units that are `dropped` are set to zero. A weight of zero would not do: 0 × NaN is NaN.
        """
        if self._formed is not None:
            first = -len(self._formed)
            if dropped is not None:
                self._formed.masked_fill_(dropped[first:, None], 0)
            if total.dtype == weights.dtype:
                total.addmv_(self._formed.to(total.dtype).T, weights[first:])
            else:
                total += weights[first:] @ self._formed
        if self._factored and self._units.count < self._units.num_records:
            owners = self._units.of_record[: len(self._factored[0].left)]
            weights, dropped = weights[owners], None if dropped is None else dropped[owners]
        for outer in self._factored:
            outer.add_to(total, weights, dropped)
