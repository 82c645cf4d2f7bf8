"""What proxies of text sources are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from proxies.base import Inputs, State

PAD = -1
Windows = NDArray[np.int64]
"""[windows, length] tokens, filled up at the end with `PAD`. A window's first token is context only."""


class TextProxies(Protocol):
    """A language model of each source. One object holds them all, so that they can share work."""

    def fit(self, sources: Sequence[Inputs]) -> None:
        """Each source gives `Windows`."""
        ...

    def log_likelihoods(self, windows: Windows) -> NDArray[np.float64]:
        """[windows, sources], summed over a window's tokens. A window's values must depend on it alone."""
        ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...
