"""Low-rank adapters (LoRA: Hu et al., ICLR 2022), which are merged into the weights afterwards.

An adapter is a parametrization of the weight, not a wrapper of the layer. Whoever reads `layer.weight`, be it
a subclass or an attention block that never calls the layer, gets the adapted weight, so what is merged is
what was trained. Where a layer's `forward` is known, a call skips forming that weight.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from mixmin.errors import InputError
from mixmin.privacy.clipping import Batch, Loss
from mixmin.progress import log
from mixmin.training.plain import seeded

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


class Adapter(nn.Module):
    """Adds `up @ down` to a weight of [outputs, inputs, *kernel], or of [inputs, outputs] if `transposed`."""

    def __init__(self, weight: Tensor, rank: int, *, transposed: bool) -> None:
        super().__init__()
        self.transposed, self.dtype = transposed, weight.dtype
        outputs, *inputs = weight.shape[::-1] if transposed else weight.shape
        dtype = torch.promote_types(weight.dtype, torch.float32)
        # Drawn on the CPU, so that a seed gives the same adapters on every device.
        down = nn.init.kaiming_uniform_(torch.empty(rank, *inputs, dtype=dtype), a=math.sqrt(5))
        self.down = nn.Parameter(down.to(weight.device))
        self.up = nn.Parameter(torch.zeros(outputs, rank, dtype=dtype, device=weight.device))

    def forward(self, weight: Tensor) -> Tensor:
        change = self.up @ self.down.flatten(1)
        return (weight + (change.T if self.transposed else change.view(weight.shape))).to(self.dtype)


@dataclass(frozen=True)
class _Target:
    """A weight that can take an adapter."""

    name: str
    layer: nn.Module
    attribute: str

    @property
    def weight(self) -> Tensor:
        return self.layer.get_parameter(self.attribute)


def add_adapters(
    model: nn.Module, loss: Loss, public: Batch, *, rank: int, head: nn.Module | None, seed: int
) -> Callable[[], None]:
    """Freeze `model` and adapt its matrices and ungrouped convolutions but `head`, in place.

    A weight on which the loss of the `public` records does not depend gets no adapter, since only noise would
    be merged into it. Returns the merge.
    """
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    targets = _used(model, loss, public, [target for target in _targets(model) if target.layer is not head])
    if tied := [target.name for target in targets if uses[id(target.weight)] > 1]:
        log.warning("lora leaves these weights as they are, since layers share them: %s", ", ".join(tied))
    targets = [target for target in targets if target.name not in tied]
    if not targets:
        raise InputError("finetune.method: the model has no layer to which lora can add an adapter")
    with seeded(seed):
        for target in targets:
            _adapt(target, rank)
    return partial(_merge, targets)


def keep_bf16(model: nn.Module) -> None:
    """Hold in bf16, until the merge, each adapted weight that loses nothing by it, as a bf16 checkpoint's."""
    for weights in model.modules():
        if isinstance(weights, parametrize.ParametrizationList) and isinstance(weights[-1], Adapter):
            weight = weights.get_parameter("original")
            if weight.dtype == torch.float32 and torch.equal(weight.bfloat16().float(), weight):
                weight.data = weight.data.bfloat16()


def _targets(model: nn.Module) -> Iterator[_Target]:
    for name, layer in model.named_modules():
        attributes: tuple[str, ...] = ()
        if isinstance(layer, nn.MultiheadAttention):
            attributes = _ATTENTION_WEIGHTS
        elif isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) or _is_transposed(layer):
            attributes = ("weight",) if getattr(layer, "groups", 1) == 1 else ()
        for attribute, _ in layer.named_parameters(recurse=False):
            if attribute in attributes:
                yield _Target(f"{name}.{attribute}".lstrip("."), layer, attribute)


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layer, which is known by name because transformers takes seconds to import."""
    return (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _used(model: nn.Module, loss: Loss, public: Batch, targets: list[_Target]) -> list[_Target]:
    """The targets whose weights are in the loss's graph. The model is left frozen, in eval() mode."""
    model.eval().requires_grad_(False)
    for target in targets:
        target.weight.requires_grad_(True)
    device = next(model.parameters()).device
    with torch.enable_grad():
        nodes = [loss(model, {name: value[:2].to(device) for name, value in public.items()}).grad_fn]
    model.requires_grad_(False)
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    leaves = {id(node.variable) for node in seen if hasattr(node, "variable")}
    return [target for target in targets if id(target.weight) in leaves]


def _adapt(target: _Target, rank: int) -> None:
    layer, weight = target.layer, target.weight
    adapter = Adapter(weight, rank, transposed=_is_transposed(layer))
    forward = vars(layer).get("forward", type(layer).forward)
    if forward is nn.Linear.forward or adapter.transposed:
        layer.forward = partial(_linear, cast("nn.Linear", layer), weight, adapter)
    elif any(forward is kind.forward for kind in _CONVOLUTIONS):
        layer.forward = partial(_convolution, cast("nn.Conv2d", layer), weight, adapter)
    parametrize.register_parametrization(layer, target.attribute, adapter, unsafe=True)


def _frozen(function: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In the weight's own type, since a wider copy of it would be kept for the backward pass."""
    if input.dtype == weight.dtype or torch.is_autocast_enabled(input.device.type):
        return function(input, weight, bias)
    return function(input.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype)).to(
        input.dtype
    )


def _linear(layer: nn.Linear, weight: Tensor, adapter: Adapter, input: Tensor) -> Tensor:
    output = _frozen(functional.linear, input, weight.T if adapter.transposed else weight, layer.bias)
    change = functional.linear(functional.linear(input.to(adapter.down.dtype), adapter.down), adapter.up)
    return output + change.to(output.dtype)


def _convolution(layer: nn.Conv2d, weight: Tensor, adapter: Adapter, input: Tensor) -> Tensor:
    output = _frozen(layer._conv_forward, input, weight, layer.bias)
    reduced = layer._conv_forward(input.to(adapter.down.dtype), adapter.down, None)
    channels = 1 - weight.ndim
    change = functional.linear(reduced.movedim(channels, -1), adapter.up).movedim(-1, channels)
    return output + change.to(output.dtype)


def _merge(targets: list[_Target]) -> None:
    for target in targets:
        weights: Any = target.layer.get_submodule(f"parametrizations.{target.attribute}")
        weights.original.data = weights.original.data.to(weights[-1].dtype)  # bf16 would lose the change.
        parametrize.remove_parametrizations(target.layer, target.attribute)
        if getattr(vars(target.layer).get("forward"), "func", None) in (_linear, _convolution):
            del target.layer.forward
