"""Proxies are fitted once, kept in the public cache, and checked before they see a private record."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np
from safetensors.numpy import load_file, save_file

from mixmin.config.names import identity, names_code
from mixmin.errors import InputError, PrivacyRefusal, explained
from mixmin.storage import cached, digest
from mixmin.tasks.base import Array, Context
from mixmin.training.plain import seeded
from proxies.base import Block, State

_CACHE_FORMAT = 4
_FILE = "proxy.safetensors"


class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


def proxy_kind(context: Context, kinds: tuple[str, ...], default: str) -> str:
    config = context.config
    kind = config.proxies.kind or default
    if kind not in kinds and not names_code(kind):
        raise InputError(
            f"proxies.kind: for this task it is {', '.join(kinds)} or module:factory, not {kind!r}"
        )
    return kind


def fit_or_load(
    context: Context, proxy: Stateful, fit: Callable[[], None], kind: str, *inputs: object
) -> None:
    """`inputs` are all that the fit depends on, beside `kind` and `proxies.args`."""
    config, ranks = context.config, context.ranks
    name = digest(_CACHE_FORMAT, identity(kind), config.proxies.args, *inputs)
    folder = context.public_cache / "proxies" / name
    if not all(ranks.gather(folder.exists())):
        with seeded(config.seed):
            fit()
        # Ranks may differ in their BatchNorm statistics, and all must score with one proxy.
        state = {
            key: np.array(value, order="C") for key, value in ranks.from_leader(proxy.state_dict).items()
        }
        cached(folder, lambda new: save_file(state, new / _FILE))
    with (
        seeded(config.seed),
        explained(f"the cache {folder} is damaged; delete it, and it will be made again"),
    ):
        proxy.load_state_dict(load_file(folder / _FILE))


def scores_apart(scores: Callable[[Block], Array], records: Block, kind: str) -> Array:
    """A user's proxy is any code on arrays, which cannot be followed, so it is shown one record at a time."""
    return _one_by_one(scores, records) if names_code(kind) else scores(records)


def require_independence(
    scores: Callable[[Block], Array], public: Block, kind: str, *, rtol: float, atol: float
) -> None:
    """A proxy that adapts to its batch would be another on one record alone."""
    if not np.allclose(scores(public), _one_by_one(scores, public), rtol=rtol, atol=atol):
        raise PrivacyRefusal(
            f"proxies.kind: {kind} gives a record other scores in a batch than alone, so clipping cannot "
            "bound what a unit contributes; score each record by itself"
        )


def _one_by_one(scores: Callable[[Block], Array], records: Block) -> Array:
    return np.concatenate([scores(records[row : row + 1]) for row in range(len(records))])
