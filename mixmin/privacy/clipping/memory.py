"""Keep page faults out of a step on the CPU, where they can cost more than the clipping itself."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

# glibc maps anything larger afresh each time, whatever it is told.
_LARGEST_ON_HEAP = 2**25


def empty(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """As `torch.empty`, but what is too large for the heap comes from numpy, which asks for huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _LARGEST_ON_HEAP:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)
