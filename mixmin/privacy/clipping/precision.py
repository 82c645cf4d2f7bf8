"""Keep torch's kernels at a precision whose results can be trusted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@contextmanager
def exact_products(device: torch.device) -> Iterator[None]:
    """Switch off TF32 and bf16 inside single-precision products, so that rounding is what IEEE says."""
    flags: Any = torch.backends
    on_cuda = device.type == "cuda"
    backends = [flags.cuda.matmul, flags.cudnn.conv] if on_cuda else [flags.mkldnn.matmul, flags.mkldnn.conv]
    reduced = [(b, b.fp32_precision) for b in backends if b.fp32_precision not in ("none", "ieee")]
    for backend, _ in reduced:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in reduced:
            backend.fp32_precision = precision


def sound_backward(device: torch.device, *, half_precision: bool) -> AbstractContextManager[object]:
    """Around a backward pass that gives weight gradients: on a CPU, differentiate convolutions in fp32.

    For some inputs that are shorter than the kernel, oneDNN's bf16 weight gradient holds memory that it never
    wrote (torch 2.14 with AVX-512). That may be NaN, or what was left of another unit's gradient.
    """
    if half_precision and device.type == "cpu":
        return _ConvolutionBackwardInFp32()  # type: ignore[no-untyped-call]
    return nullcontext()


class _ConvolutionBackwardInFp32(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        if func is not torch.ops.aten.convolution_backward.default or args[0].element_size() >= 4:
            return func(*args, **kwargs or {})
        gradients = func(*(tensor.float() for tensor in args[:3]), *args[3:])
        return tuple(None if part is None else part.to(args[0].dtype) for part in gradients)
