"""An image classifier of any family, behind one face: pixels in, logits out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from mixmin.errors import InputError
from mixmin.models.predictor import Predictor

DEFAULT_IMAGE_SIZE = 64


@dataclass(frozen=True)
class InputForm:
    """What the network takes. The mean and the deviation are the base model's, never the private data's."""

    shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(
        cls, shape: Sequence[int], mean: Sequence[float] = (0.5,), std: Sequence[float] = (0.5,)
    ) -> InputForm:
        def per_channel(values: Sequence[float]) -> tuple[float, ...]:
            return tuple(values) if len(values) == shape[0] else (sum(values) / len(values),) * shape[0]

        return cls(tuple(shape), per_channel(mean), per_channel(std))


class Classifier(Predictor):
    """Takes pixels from 0 to 255. `export` writes `network` in its family's own format."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        form: InputForm,
        export: Callable[[Classifier, tuple[str, ...], Path], dict[str, object]],
        *,
        channels_last: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.form, self.export, self.channels_last = network, form, export, channels_last
        for name, values in (("mean", form.mean), ("std", form.std)):
            scaled = 255 * torch.tensor(values).view(-1, *[1] * (len(form.shape) - 1))
            self.register_buffer(name, scaled, persistent=False)
        try:
            self.find_head()
        except InputError:
            raise
        except (RuntimeError, ValueError, AssertionError, AttributeError) as error:
            raise InputError(
                f"model: it cannot take images of shape {list(form.shape)} ({error}); see model.image_size"
            ) from error

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = (pixels - self.mean) / self.std
        if self.channels_last:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        outputs = self.network(inputs)
        logits: Tensor = getattr(outputs, "logits", outputs)
        return logits.float()

    def made_up_inputs(self, count: int) -> Tensor:
        return torch.randint(256, (count, *self.form.shape), generator=torch.Generator().manual_seed(0))

    def inputs_for(self, other: Classifier) -> Callable[[Tensor], Tensor]:
        channels, *size = other.form.shape
        if len(size) + 1 != len(self.form.shape):
            raise InputError("one of the two models reads volumes, and the other pictures")

        def resized(pixels: Tensor) -> Tensor:
            if pixels.shape[1] != channels:
                pixels = pixels.float().mean(dim=1, keepdim=True).expand(-1, channels, *pixels.shape[2:])
            if list(pixels.shape[2:]) == size:
                return pixels
            smooth = {"mode": "bicubic", "antialias": True} if len(size) == 2 else {"mode": "trilinear"}
            return nn.functional.interpolate(pixels.float(), size, **smooth).clamp(0, 255)

        return resized

    @property
    def preprocessing(self) -> object:
        return asdict(self.form)
