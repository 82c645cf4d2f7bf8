"""Copy to an accelerator without making the host wait for the work that is queued there."""

from __future__ import annotations

import torch
from torch import Tensor


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """In memory that `device` reads by itself. A thread that prepares the tensor can make this copy too."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor
    # A new thread starts on device 0, and would take memory there for every rank.
    with torch.get_device_module(device).device(device):
        return tensor.contiguous().pin_memory()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on `device`. Only a copy to the CPU waits, since the host may read it at once."""
    return pinned(tensor, device).to(device, non_blocking=device.type != "cpu")
