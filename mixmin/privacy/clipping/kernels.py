"""Keep to those of torch's kernels whose results can be trusted."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

CHANNEL_BLOCK = 16
"""A CPU's convolution kernels take up to this many channels at a time."""


def convolution_backward(
    outputs: Tensor, inputs: Tensor, weight: Tensor, bias_shape: object, stride: Sequence[int], *rest: object
) -> tuple[Tensor | None, ...]:
    """`aten.convolution_backward`, without two faults of oneDNN's weight gradient (as of torch 2.14).

    In bf16 it returns memory that it never wrote, for some inputs that are shorter than the kernel. With
    channels last, its strided 1 × 1 kernel overruns a buffer if a block of channels is not full. Either can
    put what was left of one unit into another's gradient.
    """
    tensors = [outputs, inputs, weight]
    if inputs.is_cpu and inputs.element_size() < 4:
        tensors = [tensor.float() for tensor in tensors]
    if inputs.is_cpu and max(weight.shape[2:]) == 1 < max(stride) and weight.shape[1] % CHANNEL_BLOCK:
        # `contiguous` would leave a 1 × 1 weight as it is, and its strides choose the kernel too.
        tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    gradients = torch.ops.aten.convolution_backward(*tensors, bias_shape, stride, *rest)
    return tuple(None if part is None else part.to(inputs.dtype) for part in gradients)


def sound_backward(loss: Tensor) -> AbstractContextManager[object]:
    """Around the backward pass from `loss`, so that autograd too calls `convolution_backward`."""
    # A dispatch mode slows every operation, so it is kept to the passes that need it.
    if loss.is_cpu and _reaches_a_convolution_weight(loss):
        return _SoundConvolutions()  # type: ignore[no-untyped-call]
    return nullcontext()


def _reaches_a_convolution_weight(loss: Tensor) -> bool:
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            operands = [operand for operand, _ in node.next_functions]
            # Without a weight's gradient, torch still takes that kernel for a bias's.
            if node.name() == "ConvolutionBackward0" and any(operands[1:]):
                return True
            pending += operands
    return False


class _SoundConvolutions(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        is_convolution = func is torch.ops.aten.convolution_backward.default
        return (convolution_backward if is_convolution else func)(*args, **kwargs or {})
