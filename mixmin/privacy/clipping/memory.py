"""Keep page faults out of a step on the CPU, where they can cost more than the clipping itself."""

from __future__ import annotations

import ctypes
import math
import os
import platform
from functools import cache

import numpy as np
import torch
from torch import Tensor

# glibc maps anything larger afresh each time, whatever it is told.
_LARGEST_ON_HEAP = 2**25
_MAX_KEPT = 2**30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def keep_freed_memory() -> None:
    """Have glibc keep up to 1 GiB of freed memory for the next pass, as torch does on a GPU.

    It holds for the whole process, so it is left undone if the user has tuned the allocator.
    """
    tuned = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)
    if not tuned and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_HEAP):
            mallopt(_M_TRIM_THRESHOLD, _MAX_KEPT)


def empty(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """As `torch.empty`, but what is too large for the heap comes from numpy, which asks for huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _LARGEST_ON_HEAP:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)
