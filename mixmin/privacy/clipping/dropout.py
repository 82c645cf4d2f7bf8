"""Switch off what is random in a pass, and leave the model's training mode as it is otherwise.

A draw goes by a record's place in the batch and by the draws before it, from a generator that is no secret,
so one unit would shift what the others get. Which layers are held follows from the model alone.
"""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from mixmin.privacy.errors import PrivacyRefusal

Result = TypeVar("Result")
Function = Callable[..., Any]

DRAW_IN_THE_DATASET = (
    "Draw them in the Dataset, where the global generators are seeded in secret for each unit, and hand them "
    "to the loss in the batch"
)

_REGULARISER = re.compile("Drop|Stochastic|RReLU")
# Of transformers' layers that skip blocks or jitter their input, and of spectral normalisation's power
# iteration.
_HELD_IF_THEY_HAVE = frozenset(["layerdrop", "jitter_noise", "input_jitter_noise", "n_power_iterations"])
_WITH_A_TRAINING_FLAG = frozenset(
    getattr(functional, name)
    for names in ("dropout dropout1d dropout2d dropout3d alpha_dropout", "feature_alpha_dropout rrelu")
    for name in [*names.split(), "multi_head_attention_forward"]
)


def hold_layers(model: nn.Module) -> None:
    """For a pass after which the attributes are put back. It sets the flags itself, since a model's own
    `eval` may do more, such as merging an adapter."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            # cuDNN has no backward pass for a recurrent layer in eval() mode.
            layer.training, layer.dropout = True, 0.0
        elif layer.training and _is_held(layer):
            layer.training = False


def _is_held(layer: nn.Module) -> bool:
    if isinstance(layer, _BatchNorm) or not _HELD_IF_THEY_HAVE.isdisjoint(vars(layer)):
        return True
    if layer._modules or layer._parameters:
        return "weight_u" in layer._buffers
    return bool(_REGULARISER.search(type(layer).__name__))


def generator_states(device: torch.device) -> tuple[Any, ...]:
    on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device  # noqa: NPY002


@contextmanager
def generators_restored(device: torch.device) -> Iterator[None]:
    """So that a pass which draws after all cannot change what the next one draws."""
    python, numpy, on_host, on_device = generator_states(device)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
        torch.set_rng_state(on_host)
        if on_device is not None:
            torch.get_device_module(device).set_rng_state(on_device, device)


class WithoutDropout(TorchFunctionMode):
    """One pass, in which torch's functions drop nothing, whoever calls them."""

    def __init__(self) -> None:
        super().__init__()
        self._is_checkpointed = False

    def forward(self, function: Callable[[dict[str, Tensor]], Tensor], batch: dict[str, Tensor]) -> Tensor:
        with self:
            return function(batch)

    def backward(self, differentiate: Callable[[], Result]) -> Result:
        """Checkpointing runs calls again, and they must be as they were."""
        return self._resumed(differentiate) if self._is_checkpointed else differentiate()

    def _resumed(self, work: Callable[[], Result]) -> Result:
        with self:
            return work()

    def __torch_function__(
        self, func: Function, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        self._is_checkpointed = self._is_checkpointed or is_checkpointed()
        if kwargs and kwargs.get("generator") is not None:
            raise PrivacyRefusal(
                "the model or the loss draws random numbers from a generator of its own, so one unit would "
                f"change what the others get. {DRAW_IN_THE_DATASET}"
            )
        if func in _WITH_A_TRAINING_FLAG:
            kwargs = (kwargs or {}) | {"training": False}
        elif func is functional.scaled_dot_product_attention:
            named = dict(
                zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)
            )
            args, kwargs = (), named | (kwargs or {}) | {"dropout_p": 0.0}
        return self._call(func, args, kwargs or {})

    def _call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        return func(*args, **kwargs)


def is_checkpointed() -> bool:
    """Whether saved tensors go through hooks, as under activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
