"""A second device, played on the CPU, so that the code for accelerators runs where there is none.

Like CUDA, it refuses `.numpy()` and tensors of two devices in one call. It notes each call that would make
the host wait for CUDA's queue. It has no kernels of its own, no autocast and no limit on memory.
`install` cannot be undone, so it needs a process of its own.
"""

import inspect
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "played"
waits = []
"""Where the host would have waited, in order."""

aten = torch.ops.aten
# The host needs their result, or the size of it.
_READS = {
    aten._local_scalar_dense,
    aten.equal,
    aten.nonzero,
    aten.masked_select,
    aten._unique2,
    aten.bincount,
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_PASS_CALLS_ON = (
    "torch.",
    "warnings",
    __name__,
    "tests.device.accelerator",
    *(f"mixmin.privacy.clipping.{name}" for name in ("apart", "coupling", "dropout", "tracer")),
)
_libraries = []


class Played(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, **layout, dtype=values.dtype, device=f"{NAME}:0"
        )
        tensor.on_host = values
        return tensor

    def __repr__(self):
        return f"Played({self.on_host})"

    def untyped_storage(self):
        """Libraries that save weights tell tied ones by this."""
        return self.on_host.untyped_storage()

    def data_ptr(self):
        return self.on_host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _compute(operator, *args, **kwargs or {})


def caller():
    """The line that made the call at hand, seen through whatever only passes calls on."""
    frame = inspect.currentframe()
    while frame.f_globals["__name__"].startswith(_PASS_CALLS_ON):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _wait(operator):
    waits.append(f"{operator} at {caller()}")


def _to_host(value):
    if isinstance(value, Played):
        return value.on_host
    if isinstance(value, list | tuple):
        return [_to_host(part) for part in value]
    # CUDA takes a tensor without dimensions from the host as a number.
    if isinstance(value, torch.Generator) or (isinstance(value, torch.Tensor) and value.ndim):
        raise RuntimeError("Expected all tensors and generators to be on the same device")
    return value


def _to_device(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_to_device, value))
    return Played(value) if isinstance(value, torch.Tensor) else value


def _copy(target, source, non_blocking=False):
    arrives, leaves = not isinstance(source, Played), not isinstance(target, Played)
    if leaves or (arrives and not (non_blocking and getattr(source, "is_played_pinned", False))):
        _wait(aten.copy_)
    getattr(target, "on_host", target).copy_(getattr(source, "on_host", source))
    return target


def _compute(operator, *args, **kwargs):
    family = operator.overloadpacket
    if family is aten.copy_:
        return _copy(*args, **kwargs)
    if family is aten._copy_from:
        return _copy(args[1], args[0], *args[2:])
    leaves = "device" in kwargs and torch.device(kwargs["device"]).type == "cpu"
    if family in _READS or (leaves and family is aten._to_copy):
        _wait(operator)
    if family in _INDEXING:  # CUDA copies an index from the host, and counts the entries of a mask.
        if any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1]):
            _wait(operator)
        args = (
            args[0],
            [index if index is None or not index.is_cpu else Played(index) for index in args[1]],
            *args[2:],
        )

    host_kwargs = {name: "cpu" if name == "device" else _to_host(value) for name, value in kwargs.items()}
    result = operator(*_to_host(args), **host_kwargs)
    if leaves or result is None:
        return result
    if torch.Tag.inplace_view in operator.tags or "out" in kwargs:  # These may change a tensor's shape.
        return return_and_correct_aliasing(operator, args, kwargs, _to_device(result))
    return args[0] if family.__name__.endswith("_") else _to_device(result)


def _pin(tensor):
    copy = tensor.clone()
    copy.is_played_pinned = True
    return copy


def install():
    module = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=nullcontext,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: None,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    )
    _setup_privateuseone_for_python_backend(NAME, module)
    # A call that makes a tensor has no argument through which to reach `Played`.
    library = torch.library.Library("aten", "IMPL")
    makers = [aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default]
    makers += [aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.default, aten.eye.m]
    for operator in [*makers, aten.linspace.default]:
        library.impl(operator, partial(_compute, operator), "PrivateUse1")
    _libraries.append(library)
    torch.Tensor.pin_memory = _pin
    torch.autograd.set_multithreading_enabled(False)
    # `Module.to` would otherwise make new parameters, and untie those that layers share.
    torch.__future__.set_swap_module_params_on_conversion(True)
    return torch.device(NAME, 0)
