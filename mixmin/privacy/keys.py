"""Secret randomness. Every private draw is a function of a key, a purpose, a step and a unit."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from randomgen import ChaCha

Label = str | int | bytes
UnitTags = NDArray[np.uint8]
"""[units, 16]: one AES block for each unit, so that a step draws for all units in one call."""

_KEY_BYTES = 32
_TAG_BYTES = 16


def tag_units(unit_ids: Iterable[str]) -> UnitTags:
    """Hash each id to a fixed width. A tag depends on its own id alone."""
    tags = b"".join(hashlib.blake2b(_encode(unit), digest_size=_TAG_BYTES).digest() for unit in unit_ids)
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

    def uniform_per_unit(self, units: UnitTags, *labels: Label) -> NDArray[np.float64]:
        """A number in [0, 1) for each unit, which no other unit's presence changes."""
        # ECB is AES as a pseudorandom function: each block is one tag, encrypted by itself.
        cipher = Cipher(algorithms.AES(self.derive("per unit", *labels).material), modes.ECB())
        words = np.frombuffer(cipher.encryptor().update(units.tobytes()), dtype="<u8")[::2]
        return (words >> np.uint64(11)) * 2.0**-53


def _encode(label: Label) -> bytes:
    """Prefix the type and length, so that no two lists of labels give the same bytes."""
    if isinstance(label, bytes):
        kind, body = b"b", label
    elif isinstance(label, str):
        kind, body = b"s", label.encode("utf-8", "surrogatepass")
    else:
        kind, body = b"i", str(int(label)).encode()
    return kind + len(body).to_bytes(8, "little") + body
