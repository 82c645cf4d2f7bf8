"""Secret randomness. Every private draw is a function of a key, a purpose, a step and a unit."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from randomgen import ChaCha

Float = TypeVar("Float", np.float32, np.float64)
Label = str | int | bytes
UnitTags = NDArray[np.uint8]
"""[units, 16]: one AES block for each unit, so that a step draws for all units in one call."""

_KEY_BYTES = 32
_TAG_BYTES = 16


def unit_ids(units: Any) -> list[str]:
    """A caller's ids as text, so that 7 and "7" are one unit. Floats are refused, since they lose digits."""
    if isinstance(units, str | Mapping | Set) or not isinstance(units, Iterable):
        raise ValueError(f"units must be a list with one id a record, not {type(units).__name__}")
    ids = [_plain(one) for one in _plain(units)]
    for position, one in enumerate(ids):
        if not isinstance(one, str | int) or isinstance(one, bool) or not str(one).strip():
            kind = "blank" if isinstance(one, str) else f"a {type(one).__name__}"
            raise ValueError(f"units must be one integer or string a record, and units[{position}] is {kind}")
    return [str(one).strip() for one in ids]


def _plain(value: Any) -> Any:
    """Arrays and tensors as lists, and their elements as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def tag_units(ids: Iterable[str]) -> UnitTags:
    """Hash each id to a fixed width. A tag depends on its own id alone."""
    tags = b"".join(hashlib.blake2b(_encode(unit), digest_size=_TAG_BYTES).digest() for unit in ids)
    return np.frombuffer(tags, dtype=np.uint8).reshape(-1, _TAG_BYTES)


@dataclass(frozen=True)
class SecretKey:
    """256 secret bits. Draws under different labels are computationally independent."""

    material: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> SecretKey:
        """A new key from the operating system."""
        return cls(secrets.token_bytes(_KEY_BYTES))

    @classmethod
    def insecure(cls, seed: int) -> SecretKey:
        """A key that anyone who guesses `seed` can rebuild. It gives no privacy."""
        return cls(bytes(_KEY_BYTES)).derive("insecure", seed)

    def derive(self, *labels: Label) -> SecretKey:
        """A key for one purpose, from which neither this key nor its other purposes can be found."""
        message = b"".join(_encode(label) for label in labels)
        return SecretKey(hashlib.blake2b(message, key=self.material, digest_size=_KEY_BYTES).digest())

    def generator(self, *labels: Label) -> np.random.Generator:
        """A ChaCha20 stream. torch's generator keeps 32 bits of its seed, so it is never used for secrets."""
        key = int.from_bytes(self.derive("stream", *labels).material, "little")
        return np.random.Generator(ChaCha(key=key, rounds=20))

    def stream(self, *labels: Label) -> Callable[[int], bytes]:
        """Reads so many more bytes of an AES-256 stream, which is several times as fast as `generator`."""
        cipher = Cipher(
            algorithms.AES(self.derive("blocks", *labels).material), modes.CTR(bytes(16))
        ).encryptor()
        return lambda length: cipher.update(bytes(length))

    def blocks(self, places: NDArray[np.intp], *labels: Label) -> NDArray[np.uint8]:
        """[places, 16]: the bytes of the same stream from 16 times each place on."""
        counters = np.zeros((len(places), 2), ">u8")
        counters[:, 1] = places
        cipher = Cipher(algorithms.AES(self.derive("blocks", *labels).material), modes.ECB()).encryptor()
        return np.frombuffer(cipher.update(counters.tobytes()), np.uint8).reshape(-1, 16)

    def uniform_per_unit(self, units: UnitTags, *labels: Label) -> NDArray[np.float64]:
        """A number in [0, 1) for each unit, which no other unit's presence changes."""
        return np.asarray((self.word_per_unit(units, *labels) >> np.uint64(11)) * 2.0**-53, dtype=np.float64)

    def word_per_unit(self, units: UnitTags, *labels: Label) -> NDArray[np.uint64]:
        # ECB is AES as a pseudorandom function: each block is one tag, encrypted by itself.
        cipher = Cipher(algorithms.AES(self.derive("per unit", *labels).material), modes.ECB())
        return np.frombuffer(cipher.encryptor().update(units.tobytes()), dtype="<u8")[::2]


def _encode(label: Label) -> bytes:
    """Prefix the type and length, so that no two lists of labels give the same bytes."""
    if isinstance(label, bytes):
        kind, body = b"b", label
    elif isinstance(label, str):
        kind, body = b"s", label.encode("utf-8", "surrogatepass")
    else:
        kind, body = b"i", str(int(label)).encode()
    return kind + len(body).to_bytes(8, "little") + body
