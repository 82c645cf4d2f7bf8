"""A model of any modality, behind one face: a batch of inputs in, [records, outputs] out."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from mixmin.errors import InputError

_COMPARED, _SAME = 4, 1e-4


class Part(NamedTuple):
    """Stands for `matrix` times the outputs of `module`, plus `shift`."""

    module: nn.Module
    matrix: Tensor
    shift: Tensor


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight = nn.Parameter(weight.float(), requires_grad=False)
    layer.bias = nn.Parameter(torch.zeros(len(weight)) if bias is None else bias.float(), requires_grad=False)
    return layer


class Predictor(nn.Module):
    """A subclass defines `forward` and `made_up_inputs`, and calls `find_head` once it has its layers."""

    head_name: str
    has_linear_head: bool
    num_outputs: int
    has_cheap_body = False
    """Whether the features of all public records cost next to nothing."""
    sites_differ = False
    """Whether private features may vary where public ones never do, and call for quite another head."""
    lengths: Callable[[Tensor], Tensor] | None = None
    """Of each input without the padding at its end, if the model gives the same outputs without that."""

    def __init__(self) -> None:
        super().__init__()
        self.origin = ""
        """What defines the network, where that is code which may change."""
        self.learned: dict[str, Any] = {}
        """Entries of its description that finetuning has changed."""
        self.code: Callable[[], str] = lambda: ""
        """What an export ships of that code. It raises if the code must not be published."""

    @abstractmethod
    def made_up_inputs(self, count: int) -> Tensor:
        """Varied inputs that come from no data, and are the same at every call."""

    @property
    def preprocessing(self) -> object:
        """As JSON, whatever shapes the features beside the layers, their state and `origin`."""
        return None

    @property
    def feature_groups(self) -> Tensor | None:
        """Where many features may carry nothing: the group with which each stands or falls, or -1."""
        return None

    @property
    def head(self) -> nn.Module:
        return self.get_submodule(self.head_name)

    @property
    def head_parameters(self) -> tuple[str, ...]:
        return tuple(f"{self.head_name}.{name}" for name, _ in self.head.named_parameters(recurse=False))

    @property
    def has_learned(self) -> bool:
        """Whether its linear head is other than zero."""
        return bool(self.head.get_parameter("weight").any())

    def train_only_the_head(self) -> None:
        self.requires_grad_(False).head.requires_grad_(True)

    def features(self, inputs: Tensor) -> Tensor:
        """[records, features]: what the head is given."""
        seen: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            self(inputs)
        return seen[-1].flatten(1).float()

    def inputs_for(self, other: Self) -> Callable[[Tensor], Tensor]:
        """From this model's inputs to the other's, each record by itself."""
        return lambda inputs: inputs

    @torch.no_grad()
    def joinable(self, other: Self) -> nn.Module | None:
        """What `join` takes of the other model: its head, on this one's features, if their body is the
        same."""
        if not (self.has_linear_head and other.has_linear_head):
            return None
        inputs = self.made_up_inputs(_COMPARED)
        ours = self.features(inputs.to(self.head.weight.device)).cpu()  # type: ignore[arg-type]
        theirs = other.features(self.inputs_for(other)(inputs))
        # A readout of several stages ends in the body's own output, times a constant.
        last = ours[:, -theirs.shape[1] :]
        scale = theirs.norm() / last.norm()
        if last.shape != theirs.shape or not (scale * last - theirs).norm() <= _SAME * theirs.norm():
            return None
        state = other.head.state_dict()
        weight = nn.functional.pad(scale * state["weight"], (ours.shape[1] - theirs.shape[1], 0))
        return linear(weight, state.get("bias"))

    @torch.no_grad()
    def join(self, own: Tensor, parts: Sequence[Part]) -> None:
        """Give as outputs `own` times the present ones, plus those of the parts."""
        state = self.head.state_dict()
        weight, bias = own[:, None] * state["weight"].cpu(), own * state.get("bias", 0 * own).cpu()
        for head, matrix, shift in parts:
            weight += matrix @ head.get_parameter("weight")
            bias += matrix @ head.get_parameter("bias") + shift
        self.head.load_state_dict({"weight": weight} | ({"bias": bias} if "bias" in state else {}))

    @torch.no_grad()
    def find_head(self) -> None:
        """Put the model in eval mode. Its head is the last layer with parameters to be called."""
        with self.eval()._watching() as calls:
            outputs = self(self.made_up_inputs(2))
        if not calls or outputs.ndim != 2:
            raise InputError("model: it must have parameters, and give [records, classes] logits")
        self.head_name, last = calls[-1]
        called_once = [called for called, _ in calls].count(self.head_name) == 1
        is_last = isinstance(last, Tensor) and torch.equal(last, outputs)
        self.has_linear_head = type(self.head).forward is nn.Linear.forward and called_once and is_last
        self.num_outputs = outputs.shape[1]

    @contextmanager
    def _watching(self) -> Iterator[list[tuple[str, object]]]:
        calls: list[tuple[str, object]] = []

        def note(name: str) -> Callable[..., None]:
            return lambda _, __, output: calls.append(
                (name, output.clone() if isinstance(output, Tensor) else output)
            )

        handles = [
            layer.register_forward_hook(note(name))
            for name, layer in self.named_modules()
            if list(layer.parameters(recurse=False)) and not list(layer.children())
        ]
        try:
            yield calls
        finally:
            for handle in handles:
                handle.remove()
