"""Why units were clipped one at a time. That is exact too, but far slower, so it is never silent."""

from __future__ import annotations

import logging
import weakref

import torch
from torch import nn

_log = logging.getLogger("mixmin")
_LOGGED: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
# The CPU's allocator, cuBLAS and cuDNN raise a plain RuntimeError.
_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "out of memory", "_ALLOC_FAILED")


class NoOnePass(Exception):
    """Why a physical batch cannot be clipped in one pass. Nothing of it has been added."""


class NotApart(NoOnePass):
    """The same where the cause lies in the model's code, so that no unit's records can go side by side."""


class BadValue(NoOnePass):
    """The same where a record's values raised an error, so that the other units could have gone on."""


def is_out_of_memory(error: BaseException) -> bool:
    """Smaller passes would hide this error, and make every later step slow."""
    is_named = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    return is_named or isinstance(error, torch.OutOfMemoryError | MemoryError)


def log_once(model: nn.Module, cause: str) -> None:
    """Details in brackets may differ from batch to batch, and do not make a new cause."""
    logged, kind = _LOGGED.setdefault(model, set()), cause.partition(" (")[0]
    if kind not in logged:
        logged.add(kind)
        _log.warning("Some units take a pass of their own, which is slower, because %s.", cause)
