"""Fitting private training into a device's memory, and saying so before the charge if it does not fit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mixmin.errors import InputError
from mixmin.privacy.clipping import Batch, Clipper
from mixmin.privacy.clipping.fallback import is_out_of_memory

_LARGE, _MARGIN = 10**7, 2
# Adam's two moments, the weights at the start and their average, and the noise.
_COPIES_BESIDE_THE_SUM = 5


@contextmanager
def naming(key: str, size: int) -> Iterator[None]:
    """Turn running out of memory into an error that names the setting `key`, which is now `size`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"{key}: the device ran out of memory with {size} records at once. Lower it and run again; it "
            "does not change the result, and what was charged goes on at no further cost"
        ) from error


def dry_run(module: nn.Module, clipper: Clipper, records: Batch, num_records: float) -> None:
    """Clip the worst physical batches of `num_records` records, beside all else that training holds.

    For a large model on a CPU that takes as long as a step, so it is left out where there is ample room.
    """
    if (
        clipper.device.type == "cpu"
        and sum(one.numel() for one in module.parameters()) > _LARGE
        and _MARGIN * clipper.estimated_bytes(records, num_records) < _free_bytes()
    ):
        return
    held = torch.empty(_COPIES_BESIDE_THE_SUM, clipper.size, dtype=clipper.dtype, device=clipper.device)
    clipper.dry_run(records, num_records)
    del held


def _free_bytes() -> float:
    """None is counted on where the process has a limit of its own."""
    import psutil

    own = psutil.Process()
    is_limited = hasattr(own, "rlimit") and any(
        own.rlimit(kind)[0] > 0 for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)
    )
    return 0 if is_limited else float(psutil.virtual_memory().available)


@contextmanager
def activation_checkpointing(model: nn.Module) -> Iterator[None]:
    """Have each block keep only its input, and run again in the backward pass.

    The libraries' own switches differ, and that of transformers does nothing in eval() mode.
    """
    with ExitStack() as undo:
        for block in _blocks(model):
            if "forward" in vars(block):
                undo.callback(setattr, block, "forward", block.forward)
            else:
                undo.callback(delattr, block, "forward")
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        yield


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists of modules that are themselves made of layers with parameters."""
    for child in module.children():
        is_listed = isinstance(module, nn.ModuleList | nn.Sequential)
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        num_layers = sum(1 for layer in child.children() if list(layer.parameters()))
        if is_listed and not is_list and num_layers > 1:
            yield child
        else:
            yield from _blocks(child)
