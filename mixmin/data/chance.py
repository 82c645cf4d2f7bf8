"""Did two sets come by the same records by chance, or by copying?

Records are given as keys, which are equal where the records are. The repeats within each set show how
readily records of that kind agree.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.special import pdtrc

from mixmin.data.disk_array import Indices
from mixmin.data.records import Strings

COMMON, UNUSUAL, UNIQUE = range(3)
"""How much a record says: anyone may have it, two people seldom do, or no two people do."""

Rarity = Callable[[Indices], NDArray[np.integer]]
"""One of the three for each of some keys, or less than `COMMON` for what is commoner still."""

_FALSE_ALARM = 1e-5
# What this many units of one set hold is a form letter or a placeholder.
_BOILERPLATE = 3
_MOST_BOILERPLATE = 0.25
_FEWEST_KINDS = 10
# One unit's records are alike, so agreements come in bunches, and vary more than a Poisson count does.
_SLACK = 1.5


@dataclass(frozen=True)
class Keyed:
    """A set's records. Keys count from 0, over both sets."""

    keys: Indices
    ids: Strings | None

    @cached_property
    def held(self) -> set[tuple[object, int]]:
        """Each unit with each of its keys, once."""
        units = range(len(self.keys)) if self.ids is None else self.ids.tolist()
        return set(zip(units, self.keys.tolist(), strict=True))

    def holders(self, num_keys: int) -> Indices:
        keys = self.keys if self.ids is None else np.array([key for _, key in self.held], dtype=np.int64)
        return np.bincount(keys, minlength=num_keys)


def copied(private: Keyed, public: Keyed, rarity: Rarity) -> NDArray[np.bool_]:
    """Which private records chance does not explain in the public set."""
    num_keys = int(max(private.keys.max(initial=0), public.keys.max(initial=0))) + 1
    ours, theirs = private.holders(num_keys), public.holders(num_keys)
    shared = (ours > 0) & (theirs > 0)
    if not shared.any():
        return np.zeros(len(private.keys), dtype=np.bool_)
    rarities, repeated = np.full(num_keys, COMMON), np.flatnonzero(ours + theirs > 1)
    rarities[repeated] = rarity(repeated)

    telling = shared & (rarities > COMMON)
    is_same_set = shared.sum() >= _FEWEST_KINDS and np.array_equal(ours, theirs)
    if is_same_set or telling.sum() > max(_FEWEST_KINDS, _MOST_BOILERPLATE * np.count_nonzero(ours)):
        return np.asarray(shared[private.keys])
    seldom = telling & (np.maximum(ours, theirs) < _BOILERPLATE)
    repeats_within = ((rarities == UNUSUAL) & (np.maximum(ours, theirs) > 1)).any()
    found = seldom & (rarities == UNIQUE) if repeats_within else seldom
    # Chance favours common records, and copying does not, so it shows best among the rarer ones.
    for level in np.unique(rarities):
        found |= _too_many_pairs(ours * (rarities >= level), theirs * (rarities >= level))
    return np.asarray(found[private.keys] | _under_one_id(private, public, int(ours @ theirs)))


def _too_many_pairs(ours: Indices, theirs: Indices) -> NDArray[np.bool_]:
    """Of the keys that occur twice in all, those with one holder in each set, if there are too many.

    Whatever two distributions the sets were drawn from, the Cauchy-Schwarz inequality bounds their expected
    number by twice the geometric mean of the expected numbers that have both holders in one set.
    """
    twice = ours + theirs == 2
    within = [np.count_nonzero(twice & (side == 2)) for side in (ours, theirs)]
    expected = 2 * math.sqrt(math.prod(count + 3 * math.sqrt(count) + 3 for count in within))
    split = twice & (ours == 1)
    return np.asarray(split & _is_beyond(int(split.sum()), expected))


def _under_one_id(private: Keyed, public: Keyed, num_agreeing: int) -> NDArray[np.bool_]:
    """The records that both sets have under the same id, if there are too many. Two sites may both count
    their patients from 1, so it is held against how often the records of different ids agree."""
    if private.ids is None or public.ids is None or not (same := private.held & public.held):
        return np.zeros(len(private.keys), dtype=np.bool_)
    ours, theirs = (Counter(unit for unit, _ in side.held) for side in (private, public))
    pairs = sum(count * theirs[unit] for unit, count in ours.items())
    rate = (num_agreeing - len(same) + 1) / max(1, ours.total() * theirs.total() - pairs)
    # Where ids number the rows of sorted files, a record agrees with the next id's as well.
    order = list(dict.fromkeys(public.ids.tolist()))
    following: dict[object, object] = dict(pairwise(order))
    with_next = {unit for unit, key in private.held if (following.get(unit), key) in public.held}
    is_beyond = _is_beyond(len({unit for unit, _ in same}), max(pairs * rate, len(with_next)))
    return np.array([is_beyond and pair in same for pair in zip(private.ids, private.keys, strict=True)])


def _is_beyond(count: int, expected: float) -> bool:
    return bool(count and pdtrc(count - 1, _SLACK * expected) < _FALSE_ALARM)
