"""A model of any modality, behind one face: a batch of inputs in, [records, outputs] out."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from mixmin.errors import InputError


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
    def head(self) -> nn.Module:
        return self.get_submodule(self.head_name)

    @property
    def head_parameters(self) -> tuple[str, ...]:
        return tuple(f"{self.head_name}.{name}" for name, _ in self.head.named_parameters(recurse=False))

    def train_only_the_head(self) -> None:
        self.requires_grad_(False).head.requires_grad_(True)

    def features(self, inputs: Tensor) -> Tensor:
        """[records, features]: what the head is given."""
        seen: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            self(inputs)
        return seen[-1].flatten(1).float()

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
