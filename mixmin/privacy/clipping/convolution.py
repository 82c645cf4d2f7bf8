"""Each record's gradient of a convolution's weight, in one, two or three dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from mixmin.privacy.clipping.gradients import Outer, channels_last, cheaper_to_form
from mixmin.privacy.clipping.kernels import CHANNEL_BLOCK, convolution_backward

# Patches repeat each input once for every cell of the kernel, so only this many numbers are copied at a time.
_PATCH_NUMBERS_ON_CPU = 2**19
_PATCH_NUMBERS_ON_ACCELERATOR = 2**26
# Up to this size of output, torch's forward kernel gives a depthwise gradient faster than its backward one.
_MAX_PIXELS_AS_KERNEL = 256
# A CPU's convolution kernels can be twice as fast as its matrix products, given this many pixels a record
# and channels in whole blocks.
_MIN_PIXELS_FOR_KERNEL = 16


@dataclass(frozen=True)
class Convolution:
    """The geometry of one call."""

    weight_shape: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[tuple[int, int]]
    """Before and after, for each spatial dimension."""
    dilation: Sequence[int]
    groups: int

    def gradients(self, inputs: Tensor, outputs: Tensor, num_records: int) -> Tensor | Outer:
        """From the inputs and the outputs' gradient, both [rows, channels, *space]."""
        if self.groups > 1:
            return self._grouped(inputs, outputs, num_records)
        height, width = self.weight_shape[0], math.prod(self.weight_shape[1:])
        terms = outputs.numel() // (num_records * height)
        if not cheaper_to_form(terms, height, width):
            return self._in_factors(inputs, outputs, num_records)
        if inputs.is_cpu and self._suits_cpu_kernels:
            return self._as_groups(inputs, outputs, num_records)

        limit = _PATCH_NUMBERS_ON_CPU if inputs.is_cpu else _PATCH_NUMBERS_ON_ACCELERATOR
        if terms * width > 4 * limit:
            return self._record_by_record(inputs, outputs, num_records)
        left = outputs.movedim(1, -1).reshape(num_records, -1, height)
        patches = self._patches(self._padded(inputs)).unflatten(0, (num_records, -1))
        formed = left.new_empty(num_records, height, width)
        step = max(1, limit // (terms * width))
        for start in range(0, num_records, step):
            some = slice(start, start + step)
            torch.bmm(left[some].mT, patches[some].reshape(-1, terms, width), out=formed[some])
        if len(self.stride) == 1:
            return formed.view(num_records, *self.weight_shape)
        return formed.view(num_records, height, *self.weight_shape[2:], -1).movedim(-1, 2)

    @property
    def _suits_cpu_kernels(self) -> bool:
        outputs, inputs, *kernel = self.weight_shape
        return math.prod(kernel) > 1 and math.gcd(outputs, inputs) % CHANNEL_BLOCK == 0

    def _in_factors(self, inputs: Tensor, outputs: Tensor, num_records: int) -> Outer:
        padded, height = self._padded(inputs), self.weight_shape[0]
        left = outputs.movedim(1, -1).reshape(num_records, -1, height)
        patches = self._patches(padded).unflatten(0, (num_records, -1))
        if inputs.is_cpu and self._suits_cpu_kernels and left.shape[1] >= _MIN_PIXELS_FOR_KERNEL:
            unpadded = replace(self, padding=[(0, 0)] * len(self.padding))
            by_record = padded.unflatten(0, (num_records, -1))
            return _SummedByKernel(left, patches, height, by_record, outputs.shape[2:], unpadded)
        return Outer(left, patches, height)

    def _padded(self, inputs: Tensor) -> Tensor:
        """[rows, *space, channels]."""
        padded = inputs.movedim(1, -1)
        if any(before or after for before, after in self.padding):
            padded = functional.pad(padded, [0, 0, *self._pad_widths()])
        return padded.contiguous()

    def _patches(self, padded: Tensor) -> Tensor:
        """A view of [rows, *output space, *patch], a patch being ordered as `channels_last` orders it."""
        patches = padded
        geometry = zip(self.weight_shape[2:], self.stride, self.dilation, strict=True)
        for axis, (size, stride, dilation) in enumerate(geometry, start=1):
            patches = patches.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
        return patches if len(self.stride) == 1 else patches.movedim(len(self.stride) + 1, -1)

    def _grouped(self, inputs: Tensor, outputs: Tensor, num_records: int) -> Tensor:
        is_depthwise = inputs.ndim == 4 and self.groups == inputs.shape[1]
        if inputs.is_cpu and is_depthwise and math.prod(outputs.shape[2:]) <= _MAX_PIXELS_AS_KERNEL:
            return self._by_convolving(inputs, outputs, num_records)
        if inputs.is_cpu and not inputs.is_contiguous():
            return self._record_by_record(inputs, outputs, num_records)
        return self._as_groups(inputs, outputs, num_records)

    def _record_by_record(self, inputs: Tensor, outputs: Tensor, num_records: int) -> Tensor:
        pairs = zip(inputs.chunk(num_records), outputs.chunk(num_records), strict=True)
        return torch.stack([self._weight_gradient(*pair, copies=1) for pair in pairs])

    def _by_convolving(self, inputs: Tensor, outputs: Tensor, num_records: int) -> Tensor:
        """Depthwise: the input convolved with the output's gradient, with stride and dilation swapped."""
        inputs, padding = self._evenly_padded(inputs)
        image = inputs.permute(2, 3, 0, 1).contiguous().flatten(2)[None].movedim(-1, 1)
        kernels = outputs.reshape(-1, 1, *outputs.shape[2:])
        found = functional.conv2d(image, kernels, None, self.dilation, padding, self.stride, image.shape[1])
        found = found[0, :, : self.weight_shape[2], : self.weight_shape[3]]
        by_row = found.view(-1, *self.weight_shape).contiguous()
        if len(inputs) == num_records:
            return by_row
        return by_row.view(num_records, -1, *self.weight_shape).sum(1)

    def _as_groups(self, inputs: Tensor, outputs: Tensor, num_records: int) -> Tensor:
        """Lay the records side by side as further groups of channels, and ask for one weight gradient."""
        inputs, outputs = (
            tensor.unflatten(0, (num_records, -1)).transpose(0, 1).flatten(1, 2).contiguous()
            for tensor in (inputs, outputs)
        )
        return self._weight_gradient(inputs, outputs, copies=num_records).reshape(
            num_records, *self.weight_shape
        )

    def _weight_gradient(self, inputs: Tensor, outputs: Tensor, *, copies: int) -> Tensor:
        inputs, padding = self._evenly_padded(inputs)
        weight = inputs.new_empty(copies * self.weight_shape[0], *self.weight_shape[1:])
        geometry = (self.stride, padding, self.dilation, False, [0] * len(padding), copies * self.groups)
        only_weight = (False, True, False)
        _, found, _ = convolution_backward(outputs, inputs, weight, None, *geometry, only_weight)
        return cast(Tensor, found)

    def _evenly_padded(self, inputs: Tensor) -> tuple[Tensor, list[int]]:
        """The inputs, and the padding that is left for torch's kernels, which pad both sides alike."""
        if all(before == after for before, after in self.padding):
            return inputs, [before for before, _ in self.padding]
        return functional.pad(inputs, self._pad_widths()), [0] * len(self.padding)

    def _pad_widths(self) -> list[int]:
        return [width for pair in reversed(self.padding) for width in pair]


@dataclass
class _SummedByKernel(Outer):
    """Factors whose weighted sum is one weight gradient, which is faster than copying the patches."""

    inputs: Tensor
    """[records, rows, *space, channels], with the padding that `convolution` leaves out."""
    output_space: Sequence[int]
    convolution: Convolution

    def of(self, records: slice) -> Outer:
        return replace(self, left=self.left[records], right=self.right[records], inputs=self.inputs[records])

    def add_to(self, total: Tensor, weights: Tensor, dropped: Tensor | None) -> None:
        inputs, outputs = self.inputs.flatten(1), (self.left * weights[:, None, None]).flatten(1)
        if dropped is not None:
            inputs, outputs = (part.masked_fill(dropped[:, None], 0) for part in (inputs, outputs))
        inputs = inputs.view(-1, *self.inputs.shape[2:]).movedim(-1, 1)
        outputs = outputs.view(-1, *self.output_space, self.height).movedim(-1, 1)
        total.add_(channels_last(self.convolution._weight_gradient(inputs, outputs, copies=1)).reshape(-1))
