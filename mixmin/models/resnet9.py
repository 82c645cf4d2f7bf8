"""ResNet9 with GroupNorm, for images and for volumes.

This file needs only torch, because it is shipped beside the weights of a released model.
"""

import math

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        branch: torch.Tensor = self.branch(features)
        return features + branch


class ResNet9(nn.Module):
    """Eight convolutions and a linear head. No layer keeps statistics, so it trains privately as it is."""

    def __init__(self, num_classes: int, in_chans: int, width: int, spatial_dims: int) -> None:
        super().__init__()
        convolution = {2: nn.Conv2d, 3: nn.Conv3d}[spatial_dims]
        pool = {2: nn.MaxPool2d, 3: nn.MaxPool3d}[spatial_dims]

        def block(inputs: int, outputs: int, *, downsample: bool = False) -> nn.Sequential:
            return nn.Sequential(
                convolution(inputs, outputs, kernel_size=3, padding=1, bias=False),
                nn.GroupNorm(math.gcd(32, max(1, outputs // 4), outputs), outputs),
                nn.ReLU(),
                *([pool(2, ceil_mode=True)] if downsample else []),
            )

        self.trunk = nn.Sequential(
            block(in_chans, width),
            block(width, 2 * width, downsample=True),
            Residual(block(2 * width, 2 * width), block(2 * width, 2 * width)),
            block(2 * width, 4 * width, downsample=True),
            block(4 * width, 4 * width, downsample=True),
            Residual(block(4 * width, 4 * width), block(4 * width, 4 * width)),
        )
        self.head = nn.Linear(4 * width, num_classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.trunk(images).flatten(2).mean(2))
        return logits


def resnet9(num_classes: int, in_chans: int = 3, width: int = 64) -> ResNet9:
    """For [records, channels, height, width]."""
    return ResNet9(num_classes, in_chans, width, spatial_dims=2)


def resnet9_3d(num_classes: int, in_chans: int = 1, width: int = 32) -> ResNet9:
    """For [records, channels, depth, height, width]."""
    return ResNet9(num_classes, in_chans, width, spatial_dims=3)
