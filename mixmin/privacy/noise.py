"""Gaussian noise whose result lies on a public grid, so that its low bits tell nothing.

Noise that is scaled and added in floating point misses some numbers, and which ones depends on the sum
(Mironov, CCS 2012). Here the result is the grid point nearest to sum + noise as real numbers, which is a
function of the ideal mechanism's output. Each pair of normals is the Box-Muller transform of two uniform
numbers with endless digits, of which as many are read as it takes to tell that point: single precision tells
999 in 1,000, double precision nearly all of the rest, and interval arithmetic the last.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import count
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mixmin.privacy.keys import Float, SecretKey

Numbers = TypeVar("Numbers", bound=Any)
"""An array of numpy's, or a tensor on any device."""

# Small enough to stay in the cache. It is part of the draw: another size gives other numbers.
_AT_ONCE = 2**16
# Within these radii, the error of each precision is at most half of its margin, in steps of the grid.
_SINGLE_RADII, _SINGLE_MARGIN = (2**-6, 4.5), 2**-11
_DOUBLE_RADII, _DOUBLE_MARGIN = (2**-12, 7.0), 2**-32


class Noise:
    """For `size` numbers.

    Guarantee: given uniform bits from `key`, each result is distributed exactly as sum + N(0, deviation²),
    rounded to a multiple of `grid` and then to the sum's type. This rests on numpy's log, cos and sin being
    within 4 units in the last place.
    """

    def __init__(self, deviation: float, size: int, key: SecretKey) -> None:
        self.grid = math.ldexp(1, math.frexp(deviation)[1] - 5)
        """A power of 2 from a 32nd to a 16th of the deviation. Rounding to it adds under 0.02% to the
        noise."""
        self._scale, self._size, self._key = deviation / self.grid, size, key

    def added_to(self, total: NDArray[Float]) -> NDArray[Float]:
        flat, noisy = total.reshape(-1), np.empty(self._size, total.dtype)
        places: list[NDArray[np.intp]] = [np.empty(0, np.intp)]
        for start, normals in self._blocks():
            own = slice(start, start + len(normals))
            noisy[own], is_open = self.nearest(flat[own], normals)  # type: ignore[call-overload]
            places.append(start + np.flatnonzero(is_open))
        if len(left := np.concatenate(places)):
            noisy[left] = self.settled(left, flat[left])
        return noisy.reshape(total.shape)

    def normals(self) -> NDArray[np.float32]:
        """For `nearest`, where the host draws them while an accelerator computes the sum."""
        return np.concatenate([normals for _, normals in self._blocks()])

    def nearest(
        self, total: Numbers, normals: Numbers, margin: float = _SINGLE_MARGIN
    ) -> tuple[Numbers, Any]:
        """The noisy sum, and where it is too near a tie to tell. Those numbers must come from `settled`."""
        rest = total * (1 / self.grid)
        whole = rest.round()
        rest -= whole  # So far all is exact, however large the sum.
        rest += normals
        steps = rest.round()
        rest -= steps
        whole += steps
        whole *= self.grid
        whole += 0.0  # The sign of a zero would be that of the sum.
        return whole, ~(abs(rest) < 0.5 - margin)

    def settled(self, places: NDArray[np.intp], total: NDArray[Float]) -> NDArray[Float]:
        """The noisy sum at these places, where `total` holds the sum."""
        if not np.isfinite(total).all():
            raise ValueError("a sum that is not finite cannot be given noise")
        starts = places - places % _AT_ONCE
        halves = np.minimum(_AT_ONCE, self._size + 1 - starts) // 2
        is_sine = places - starts >= halves
        pairs = places - is_sine * halves
        first, second = self._words(np.concatenate([pairs, pairs + halves])).reshape(2, -1)
        second = second.view("<i4")
        more = self._key.blocks(pairs, "more digits").view("<u8")
        radius = self._radius((first + more[:, 0] * 2.0**-64) * 2.0**-32, _DOUBLE_RADII)
        angle = (second + more[:, 1] * 2.0**-64) * (math.tau * 2.0**-32)
        normals = radius * np.where(is_sine, np.sin(angle), np.cos(angle))
        noisy, is_open = self.nearest(total.astype(np.float64), normals, _DOUBLE_MARGIN)
        for at in np.flatnonzero(is_open):
            digits = [
                (int(word[at]) << 64) + int(low) for word, low in zip((first, second), more[at], strict=True)
            ]
            noisy[at] = self._exact(float(total[at]), int(pairs[at]), digits, is_sine=bool(is_sine[at]))
        return noisy.astype(total.dtype)

    def _blocks(self) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """In steps of the grid. A block's words are its radii and then its angles, and it has their cosines
        and then their sines."""
        read = self._key.stream("digits")
        for start in range(0, self._size, _AT_ONCE):
            length = min(_AT_ONCE, self._size - start)
            first, second = np.frombuffer(read(8 * ((length + 1) // 2)), "<u4").reshape(2, -1)
            chance, angle = first.astype(np.float32), second.view("<i4").astype(np.float32)
            chance *= 2.0**-32
            angle *= math.tau * 2.0**-32
            normals = np.empty((2, len(angle)), np.float32)
            np.cos(angle, out=normals[0])
            np.sin(angle, out=normals[1])
            normals *= self._radius(chance, _SINGLE_RADII)
            yield start, normals.reshape(-1)[:length]

    def _radius(self, chance: NDArray[Float], trusted: tuple[float, float]) -> NDArray[Float]:
        """In place, and NaN where the digits at hand are too few."""
        low, high = (math.exp(-(radius**2) / 2) for radius in reversed(trusted))
        chance[(chance < low) | (chance > high)] = np.nan
        np.log(chance, out=chance)
        chance *= -2 * self._scale**2
        return np.sqrt(chance, out=chance)

    def _words(self, places: NDArray[np.intp]) -> NDArray[np.uint32]:
        return self._key.blocks(places // 4, "digits").view("<u4")[np.arange(len(places)), places % 4]

    def _exact(self, total: float, pair: int, digits: list[int], *, is_sine: bool) -> float:
        """`digits` are the first 96 bits of the pair's two uniform numbers."""
        from mpmath.ctx_iv import MPIntervalContext

        intervals, further = MPIntervalContext(), self._key.stream("last digits", pair)
        whole = round(total / self.grid)
        for bits in count(96 + 64, 64):
            digits = [(known << 64) + int.from_bytes(further(8)) for known in digits]
            intervals.prec = 2 * bits
            chance, turn = (intervals.mpf([known, known + 1]) / 2**bits for known in digits)
            wave = (intervals.sin if is_sine else intervals.cos)(2 * intervals.pi * turn)
            normal = intervals.sqrt(abs(2 * intervals.log(chance))) * wave
            rest = intervals.mpf(total) / self.grid - whole + self._scale * normal
            if digits[0] and (steps := round(float(rest.a))) - 0.5 < rest.a and rest.b < steps + 0.5:
                break
        return (whole + steps) * self.grid
