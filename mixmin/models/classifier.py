"""An image classifier of any family, behind one face: pixels in, logits out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mixmin.errors import InputError

DEFAULT_IMAGE_SIZE = 64


@dataclass(frozen=True)
class InputForm:
    """What the network takes. The mean and the deviation are the base model's, never the private data's."""

    shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, shape: Any, mean: Any = (0.5,), std: Any = (0.5,)) -> InputForm:
        def per_channel(values: Any) -> tuple[float, ...]:
            return tuple(values) if len(values) == shape[0] else (sum(values) / len(values),) * shape[0]

        return cls(tuple(shape), per_channel(mean), per_channel(std))


class Classifier(nn.Module):
    """Takes pixels from 0 to 255. `export` writes `network` in its family's own format."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        form: InputForm,
        export: Callable[[Classifier, tuple[str, ...], Path], dict[str, Any]],
        *,
        channels_last: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.form, self.export, self.channels_last = network, form, export, channels_last
        for name, values in (("mean", form.mean), ("std", form.std)):
            scaled = 255 * torch.tensor(values).view(-1, *[1] * (len(form.shape) - 1))
            self.register_buffer(name, scaled, persistent=False)
        self.origin = ""
        """What defines the network, where that is code which may change."""
        self.code: Callable[[], str] = lambda: ""
        """What an export ships of that code. It raises if the code must not be published."""
        self.eval()
        self.head_name, self.has_linear_head, self.num_outputs = self._find_head()

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = (pixels - self.mean) / self.std
        if self.channels_last:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        outputs = self.network(inputs)
        logits: Tensor = getattr(outputs, "logits", outputs)
        return logits.float()

    @property
    def head(self) -> nn.Module:
        return self.get_submodule(self.head_name)

    @property
    def head_parameters(self) -> tuple[str, ...]:
        return tuple(f"{self.head_name}.{name}" for name, _ in self.head.named_parameters(recurse=False))

    def features(self, pixels: Tensor) -> Tensor:
        """[records, features]: what the head is given."""
        seen: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self(pixels)
        return seen[-1].flatten(1).float()

    @torch.no_grad()
    def _find_head(self) -> tuple[str, bool, int]:
        """The head is the last layer with parameters to be called."""
        pixels = torch.randint(256, (2, *self.form.shape), generator=torch.Generator().manual_seed(0))
        try:
            with self._watching() as calls:
                logits = self(pixels)
        except (RuntimeError, ValueError, AssertionError, AttributeError) as error:
            raise InputError(
                f"model: it cannot take images of shape {list(self.form.shape)} ({error}); see "
                "model.image_size"
            ) from error
        if not calls or logits.ndim != 2:
            raise InputError("model: it must have parameters, and give [records, classes] logits")
        name, output = calls[-1]
        layer = self.get_submodule(name)
        called_once = [called for called, _ in calls].count(name) == 1
        linear = type(layer).forward is nn.Linear.forward and called_once and torch.equal(output, logits)
        return name, linear, logits.shape[1]

    @contextmanager
    def _watching(self) -> Iterator[list[tuple[str, Any]]]:
        calls: list[tuple[str, Any]] = []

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
