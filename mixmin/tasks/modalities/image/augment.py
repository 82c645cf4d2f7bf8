"""Augmentation as a function of uniform numbers, so that private training can draw them from its key."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from mixmin.config.sections import Augmentation
from mixmin.privacy.clipping.transfer import send

NUM_DRAWS: dict[Augmentation, int] = {"none": 0, "jitter": 6, "jitter_flip": 7}

_ZOOM, _TURN, _SHIFT, _BRIGHTNESS = 0.1, 0.15, 0.1, 0.15


def augment(pixels: Tensor, draws: NDArray[np.float64], device: torch.device | None = None) -> Tensor:
    """Zoom, turn, shift and brighten each image or volume by its own row of draws. A seventh mirrors it.

    What is augmented is first sent to `device`, as bytes.
    """
    if not draws.shape[1]:
        return pixels
    signed = torch.from_numpy(2 * draws - 1).float()
    axes = pixels.ndim - 2
    angle = _TURN * signed[:, 0]
    linear = torch.eye(axes).repeat(len(pixels), 1, 1)
    linear[:, :2, :2] = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1).view(
        -1, 2, 2
    )
    linear *= 1 + _ZOOM * signed[:, 1, None, None]
    if draws.shape[1] == NUM_DRAWS["jitter_flip"]:
        linear[signed[:, 6] < 0, 0] *= -1
    pixels = send(pixels, device or pixels.device)
    transform = send(torch.cat([linear, _SHIFT * signed[:, 3 : 3 + axes, None]], dim=2), pixels.device)
    gain = send(1 + _BRIGHTNESS * signed[:, 2], pixels.device).view(-1, *[1] * (axes + 1))
    grid = _grid(transform, pixels.shape[2:])
    moved = functional.grid_sample(pixels.float(), grid, padding_mode="border", align_corners=False)
    return moved.mul_(gain).clamp_(0, 255)


def _grid(transform: Tensor, space: torch.Size) -> Tensor:
    """As `affine_grid`, without its matrix product, whose kernel and rounding follow the number of images."""
    *columns, grid = transform.view(*transform.shape, *[1] * len(space)).unbind(2)
    for axis, (column, size) in enumerate(zip(columns, reversed(space), strict=True)):
        centres = (2 * torch.arange(size, device=transform.device) + 1) / size - 1
        grid = grid + column * centres.view(-1, *[1] * axis)
    return grid.movedim(1, -1)
