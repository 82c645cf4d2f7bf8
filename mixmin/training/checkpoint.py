"""The state of unfinished training, so that a stage that dies loses little work and no budget."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from mixmin.errors import InputError
from mixmin.storage import digest, replacing

Tensors = dict[str, torch.Tensor]

SECONDS_BETWEEN_SAVES = 60.0
_FORMAT = "1"
_MOST_TIME_SAVING = 0.05


@dataclass
class Checkpoint:
    """One safetensors file. It holds no key and no raw gradient: only what follows from the steps taken."""

    path: Path
    writes: bool
    """Every rank reads the file, and one writes it."""
    _due: float = field(default_factory=lambda: time.monotonic() + SECONDS_BETWEEN_SAVES)

    @property
    def is_due(self) -> bool:
        return self.writes and time.monotonic() >= self._due

    def save(self, step: int, tensors: Tensors) -> None:
        started = time.monotonic()
        copies = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
        with replacing(self.path) as partial:
            save_file(
                copies, partial, {"format": _FORMAT, "step": str(step), "digest": _digest(step, copies)}
            )
        now = time.monotonic()
        self._due = now + max(SECONDS_BETWEEN_SAVES, (now - started) / _MOST_TIME_SAVING)

    def load(self) -> tuple[int, Tensors] | None:
        """The number of steps taken and the state after them, or None before the first save."""
        if not self.path.exists():
            return None
        try:
            with safe_open(self.path, "pt") as file:
                stated, names = file.metadata() or {}, file.keys()
                tensors = {name: file.get_tensor(name).clone() for name in names}
            if stated["format"] != _FORMAT:
                raise ValueError(f"it has format {stated['format']}")
            if stated["digest"] != _digest(int(stated["step"]), tensors):
                raise ValueError("its contents have changed")
        except (SafetensorError, OSError, KeyError, ValueError) as error:
            raise InputError(
                f"the checkpoint {self.path} is damaged ({error}). Restore it, or delete it to take the same "
                "steps again from the start, which costs no budget"
            ) from error
        return int(stated["step"]), tensors


def _digest(step: int, tensors: Tensors) -> str:
    contents = {
        name: digest(value.reshape(-1).view(torch.uint8).numpy().tobytes()) for name, value in tensors.items()
    }
    return digest(step, contents)
