"""The one place that sets autocast and TF32."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch


def autocast(device: torch.device, *, enabled: bool) -> AbstractContextManager[object]:
    """In bf16 or not at all, whatever the caller has set. Inside an autocast of the caller's, the cache would
    hold the first step's weights for good."""
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Without autocast, and without TF32 or bf16 inside single-precision products.

    The flags are the whole process's, so this belongs around all of a step. Inside itself it changes none,
    and a thread that reads ahead may enter it too.
    """
    flags: Any = torch.backends
    on_cuda = [flags.cuda.matmul, flags.cudnn.conv, flags.cudnn.rnn]
    backends = (
        on_cuda if device.type == "cuda" else [flags.mkldnn.matmul, flags.mkldnn.conv, flags.mkldnn.rnn]
    )
    reduced = [backend for backend in backends if backend.fp32_precision not in ("none", "ieee")]
    with ExitStack() as undo:
        undo.enter_context(autocast(device, enabled=False))
        for backend in reduced:
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        # `cudnn.flags` raises if this older flag disagrees with the newer ones, as reading it does.
        with suppress(RuntimeError):
            if flags.cudnn.conv in reduced and flags.cudnn.allow_tf32:
                undo.callback(setattr, flags.cudnn, "allow_tf32", True)
                flags.cudnn.allow_tf32 = False
        for backend in reduced:
            backend.fp32_precision = "ieee"
        yield
