"""How each record's gradient follows from a function's input and the gradient of its output.

Rules belong to torch's functions, not to modules. What `F.linear` computes is known whoever calls it, so a
subclass with its own `forward`, or a weight used outside its module, cannot make a rule wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mixmin.privacy.clipping.convolution import Convolution
from mixmin.privacy.clipping.dropout import Function
from mixmin.privacy.clipping.gradients import Outer

GradSampler = Callable[[Tensor, Tensor, int], Tensor | Outer]
"""From the input, the output's gradient and the number of records, which share their rows equally.

A tensor that it returns is [records, *the operand's shape], in memory of its own.
"""


@dataclass(frozen=True)
class Site:
    """A call in which every row of the output is made from the same row of the input, and from operands."""

    input: Tensor
    operands: Sequence[tuple[Tensor | None, GradSampler]]


def find_site(function: Function, args: Sequence[object], kwargs: dict[str, object]) -> Site | None:
    """Describe a call, if there is a rule for this function with these arguments."""
    if (describe := _SITES.get(function)) is None:
        return None
    try:
        return describe(*args, **kwargs)
    except TypeError:  # An argument that the rule does not know, such as `alpha` or `out`.
        return None


def _sum_to(shape: Sequence[int], rows: Tensor, num_records: int) -> Tensor:
    """Undo, for each record, the broadcasting of `shape` to that of `rows`."""
    padded = (1,) * (rows.ndim - len(shape)) + tuple(shape)
    axes = [axis + 1 for axis, size in enumerate(padded) if size == 1]
    return torch.unflatten(rows, 0, (num_records, -1)).sum(axes).reshape(num_records, *shape)


def _shift(shape: Sequence[int]) -> GradSampler:
    return lambda _, outputs, num_records: _sum_to(shape, outputs, num_records)


def _channel_sums(rows: Tensor, num_records: int) -> Tensor:
    per_row = rows.sum(list(range(2, rows.ndim))) if rows.ndim > 2 else rows
    return torch.unflatten(per_row, 0, (num_records, -1)).sum(1)


def _channel_shift(_: Tensor, outputs: Tensor, num_records: int) -> Tensor:
    return _channel_sums(outputs, num_records)


def _outer(left: Tensor, right: Tensor, num_records: int) -> Outer:
    height, width = left.shape[-1], right.shape[-1]
    return Outer(left.reshape(num_records, -1, height), right.reshape(num_records, -1, width), height)


def _product(input: Tensor, weight: Tensor, bias: Tensor | None, rule: GradSampler) -> Site | None:
    if input.ndim < 2 or weight.ndim != 2 or (bias is not None and bias.ndim != 1):
        return None
    return Site(input, [(weight, rule), (bias, _shift(() if bias is None else bias.shape))])


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Site | None:
    return _product(input, weight, bias, lambda inputs, outputs, count: _outer(outputs, inputs, count))


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor) -> Site | None:
    return _product(mat1, mat2, input, _outer)


def _matmul(input: Tensor, other: Tensor) -> Site | None:
    return _product(input, other, None, _outer)


def _per_axis(weight: Tensor, value: int | Sequence[int]) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * (weight.ndim - 2) if len(values) == 1 else values


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Site | None:
    if input.ndim != weight.ndim:
        return None
    per_axis = partial(_per_axis, weight)
    if padding == "same":
        spans = [step * (size - 1) for step, size in zip(per_axis(dilation), weight.shape[2:], strict=True)]
        sides = [(span // 2, span - span // 2) for span in spans]
    else:
        sides = [(side, side) for side in per_axis(0 if isinstance(padding, str) else padding)]
    geometry = Convolution(weight.shape, per_axis(stride), sides, per_axis(dilation), groups)
    return Site(input, [(weight, geometry.gradients), (bias, _channel_shift)])


def _transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> Site | None:
    """The adjoint of a convolution has its weight gradient, with input and output gradient swapped."""
    if input.ndim != weight.ndim:
        return None
    per_axis = partial(_per_axis, weight)
    sides = [(side, side) for side in per_axis(padding)]
    geometry = Convolution(weight.shape, per_axis(stride), sides, per_axis(dilation), groups)
    # The convolution would find further positions in an output padding of a whole stride or more.
    surplus = [extra // step for extra, step in zip(per_axis(output_padding), geometry.stride, strict=True)]

    def rule(inputs: Tensor, outputs: Tensor, num_records: int) -> Tensor | Outer:
        if any(surplus):
            inputs = functional.pad(inputs, [width for extra in reversed(surplus) for width in (0, extra)])
        return geometry.gradients(outputs, inputs, num_records)

    return Site(input, [(weight, rule), (bias, _channel_shift)])


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Site | None:
    if input.ndim == 0 or max_norm is not None:
        return None

    def rule(ids: Tensor, outputs: Tensor, num_records: int) -> Outer:
        if padding_idx is not None:
            outputs = outputs.masked_fill((ids == padding_idx % len(weight))[..., None], 0)
        rows = ids.reshape(num_records, -1).long()
        return Outer(rows, outputs.reshape(*rows.shape, -1), len(weight))

    return Site(input, [(weight, rule)])


def _trailing_norm(
    normalize: Callable[[Tensor], Tensor],
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
) -> Site | None:
    if input.ndim <= len(shape):
        return None

    def scale(inputs: Tensor, outputs: Tensor, num_records: int) -> Tensor:
        return _sum_to(shape, normalize(inputs).mul_(outputs), num_records)

    return Site(input, [(weight, scale), (bias, _shift(shape))])


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Site | None:
    def normalize(inputs: Tensor) -> Tensor:
        # Without a weight, torch takes a slower kernel.
        return functional.layer_norm(inputs, normalized_shape, inputs.new_ones(normalized_shape), eps=eps)

    return _trailing_norm(normalize, input, normalized_shape, weight, bias)


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Site | None:
    normalize = partial(functional.rms_norm, normalized_shape=list(normalized_shape), eps=eps)
    return _trailing_norm(normalize, input, normalized_shape, weight, None)


def _channel_norm(
    normalize: Callable[[Tensor], Tensor], input: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Site:
    def scale(inputs: Tensor, outputs: Tensor, num_records: int) -> Tensor:
        return _channel_sums(normalize(inputs).mul_(outputs), num_records)

    return Site(input, [(weight, scale), (bias, _channel_shift)])


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Site:
    return _channel_norm(partial(torch.group_norm, num_groups=num_groups, eps=eps), input, weight, bias)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Site | None:
    if training or running_mean is None or running_var is None:
        return None

    def normalize(inputs: Tensor) -> Tensor:
        return functional.batch_norm(inputs, running_mean.to(inputs), running_var.to(inputs), eps=eps)

    return _channel_norm(normalize, input, weight, bias)


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Site | None:
    if use_input_stats:  # It then writes the mean of all rows into any running statistics.
        is_tracked = running_mean is not None or running_var is not None
        return None if is_tracked else _group_norm(input, input.shape[1], weight, bias, eps)
    return _batch_norm(input, running_mean, running_var, weight, bias, eps=eps)


def _with_layout(input: Tensor, *, memory_format: torch.memory_format) -> Site | None:
    """vmap has no rule for channels last."""
    return Site(input, []) if input.ndim > 1 else None


def _pooling(input: Tensor, output_size: object) -> Site | None:
    """With channels last, vmap would loop over the records."""
    return Site(input, [])


_SITES: dict[Function, Callable[..., Site | None]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    **dict.fromkeys([torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__], _matmul),
    **dict.fromkeys([functional.conv1d, functional.conv2d, functional.conv3d], _convolution),
    **dict.fromkeys(
        [functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d],
        _transposed_convolution,
    ),
    functional.embedding: _embedding,
    functional.layer_norm: _layer_norm,
    **dict.fromkeys([functional.rms_norm, torch.rms_norm], _rms_norm),
    functional.group_norm: _group_norm,
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
    Tensor.contiguous: _with_layout,
    **dict.fromkeys([functional.adaptive_avg_pool2d, functional.adaptive_avg_pool3d], _pooling),
}
