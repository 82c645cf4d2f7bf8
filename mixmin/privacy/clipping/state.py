"""Keep a forward pass from leaving records in the model, for the next pass or a release to read.

Buffers and attributes are put back after each pass. A copy of the parameters might not fit in memory, so a
model that writes to one is refused.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping, MutableSequence
from contextlib import ExitStack, contextmanager
from types import ModuleType, NoneType
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mixmin.privacy.errors import PrivacyRefusal

Value = TypeVar("Value")

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_IMMUTABLE = (int, float, str, NoneType)
_NO_HELPERS = (nn.Module, type, ModuleType)
_LARGEST_OF_A_HELPER = 4096
"""Larger parts of a helper are taken to be fixed, as a vocabulary is: a copy would take longer than the
pass."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@contextmanager
def state_restored(model: nn.Module) -> Iterator[None]:
    """Put back each layer's buffers and attributes, with what its containers and helper objects hold."""
    with ExitStack() as undo:
        seen = {id(parameter) for parameter in model.parameters()}

        def save(values: Iterable[object], *, of_a_layer: bool) -> None:
            for value in values:
                if isinstance(value, _IMMUTABLE) or id(value) in seen:
                    continue
                seen.add(id(value))
                if not of_a_layer and _size(value) > _LARGEST_OF_A_HELPER:
                    continue
                if isinstance(value, Tensor):
                    if not value.is_inference():  # Those cannot be written to.
                        undo.callback(_restore_tensor, value, value.detach().clone())
                elif isinstance(value, np.ndarray):
                    if value.flags.writeable:
                        undo.callback(np.copyto, value, value.copy())
                elif isinstance(value, dict):
                    undo.callback(_restore_mapping, value, dict(value))
                    save(value.values(), of_a_layer=of_a_layer)
                elif isinstance(value, np.random.Generator):
                    undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
                elif isinstance(value, set):
                    undo.callback(_restore_set, value, set(value))
                elif isinstance(value, list | deque | tuple):
                    if not isinstance(value, tuple):
                        undo.callback(_restore_sequence, value, list(value))
                    save(value, of_a_layer=of_a_layer)
                # A helper's own helpers may be the whole program, as those of a model's trainer are.
                elif of_a_layer and not isinstance(value, _NO_HELPERS) and hasattr(value, "__dict__"):
                    save([vars(value)], of_a_layer=False)

        for layer in model.modules():
            attributes, buffers = vars(layer), dict(layer._buffers.items())
            undo.callback(_restore_mapping, attributes, dict(attributes))
            undo.callback(_restore_mapping, layer._buffers, buffers)
            own = [attributes[name] for name in attributes.keys() - _MODULE_ATTRIBUTES]
            save([*buffers.values(), *own], of_a_layer=True)
        yield


def _size(value: object) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return math.prod(value.shape)
    return len(value) if isinstance(value, dict | set | list | deque | tuple) else 0


def _restore_set(members: set[Value], saved: set[Value]) -> None:
    members &= saved
    members |= saved


def _restore_mapping(mapping: MutableMapping[str, Value], saved: dict[str, Value]) -> None:
    for name in {*mapping.keys()} - saved.keys():
        del mapping[name]
    for name, value in saved.items():
        if name not in mapping or mapping[name] is not value:
            mapping[name] = value


def _restore_sequence(sequence: MutableSequence[Value], saved: list[Value]) -> None:
    if list(map(id, sequence)) != list(map(id, saved)):
        sequence.clear()
        sequence.extend(saved)


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    # Version counters cannot tell whether it has changed: batch_norm updates its statistics without them.
    if tensor.layout == torch.strided and tensor.is_contiguous() and tensor.shape == saved.shape:
        tensor.data.copy_(saved)
    else:
        tensor.data = saved


def refuse_batch_statistics(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            raise PrivacyRefusal(
                f"{name or 'a layer'} ({type(layer).__name__}) normalises each record by the others in its "
                "batch, as BatchNorm does in training mode. With pretrained statistics, call model.eval() to "
                "keep them fixed; its scale and shift still train. Otherwise use GroupNorm or LayerNorm."
            ) from None


@contextmanager
def parameters_unchanged(model: nn.Module) -> Iterator[None]:
    """Raise PrivacyRefusal if a parameter is written to; beforehand, where a layer's settings tell."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise PrivacyRefusal(
                f"max_norm rewrites the rows of the parameter {f'{name}.weight'.lstrip('.')} that the "
                "records use, which would show them without noise. Build the embedding without it."
            )
    before = _fingerprints(model)
    yield
    after = _fingerprints(model)
    # All in one read, since each makes the host wait for an accelerator.
    sums = [bits for _, bits in (*before.values(), *after.values())]
    read = iter(torch.stack([bits.to(sums[0].device) for bits in sums]).tolist())
    earlier = {name: (version, next(read)) for name, (version, _) in before.items()}
    for name, (version, _) in after.items():
        if (version, next(read)) != earlier.get(name):
            raise PrivacyRefusal(
                f"the forward pass wrote to the parameter {name}, which may now show the records without "
                "noise. Discard these weights, and leave all changes to the optimizer."
            )


def _fingerprints(model: nn.Module) -> dict[str, tuple[int, Tensor]]:
    """The version counter misses a write through `.data`. A sum of the bits, as integers, does not."""
    fingerprints = {}
    for name, parameter in model.named_parameters():
        bits = parameter.detach().to_dense().view(_INTEGERS.get(parameter.itemsize, torch.int64))
        version = 0 if parameter.is_inference() else parameter._version
        fingerprints[name] = version, bits.sum(dtype=bits.dtype)
    return fingerprints
