"""`model.readout: stages`: which stages of a body the head reads, and how each is scaled."""

from __future__ import annotations

import inspect
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from mixmin.config.sections import Readout
from mixmin.errors import UnsuitedReadout, explained
from mixmin.models import readout
from mixmin.models.classifier import InputForm
from mixmin.models.readout import StagesReadout, pooled_outputs

SOURCE = "readout.py"

_MADE_UP_IMAGES = 16
_MAX_GRAIN = 64


@torch.no_grad()
def add_readout(body: nn.Module, form: InputForm, num_outputs: int, *, trained: bool) -> StagesReadout:
    """A new head for `body`, which has no classes.

    A trained body's stages are scaled to the spread of its own output, on made-up images, so that clipping
    and noise treat them alike and no data decides the model.
    """
    images = _made_up_images(form, _MADE_UP_IMAGES if trained else 2)
    with explained(f"model: it cannot take images of shape {list(form.shape)}; see model.image_size"):
        shapes = _stage_shapes(body.eval(), images[:2])
    # A network of a few stages gives the two before its last, and one of many blocks those at 1/2 and 3/4.
    stride = max(1, len(shapes) // 4)
    chosen = list(shapes)[::-stride][1:3][::-1]
    if not chosen:
        raise UnsuitedReadout(
            f"model.readout: {type(body).__name__} does not run two or more stages or blocks, one after "
            "another; leave it out"
        )
    stages = {name: _channel_axis(body, shapes[name]) for name in chosen}
    pooled = pooled_outputs(body, stages, images)
    widths = torch.tensor([part.shape[1] for part in pooled])
    model = StagesReadout(body, stages, int(widths.sum()), num_outputs)
    spreads = torch.stack([part.var(dim=0).sum().sqrt() for part in pooled])
    if trained and spreads.all():
        model.scale.copy_((spreads[-1] / spreads).repeat_interleave(widths))
    return model


def export_readout(network: nn.Module, folder: Path) -> tuple[nn.Module, dict[str, Readout]]:
    """Write the head and its code, if `network` reads stages.

    Returns what is left for its library to save, and what to add to the model's description.
    """
    if not isinstance(network, StagesReadout):
        return network, {}
    network.save(folder)
    (folder / SOURCE).write_text(inspect.getsource(readout), encoding="utf-8")
    return network.body, {"readout": "stages"}


def read_readout(network: nn.Module, folder: Path, kind: Readout) -> nn.Module:
    """The exported model, from the part of it that its library has read."""
    return readout.load_readout(network, folder) if kind == "stages" else network


def _stage_shapes(body: nn.Module, images: Tensor) -> dict[str, torch.Size]:
    """The stages that run once and give a map or a sequence for each record, in the order that they run."""
    calls: defaultdict[str, list[object]] = defaultdict(list)

    def note(name: str, _stage: nn.Module, _inputs: object, output: object) -> None:
        calls[name].append(output[0] if isinstance(output, tuple | list) else output)

    with ExitStack() as hooks:
        for name in _stage_names(body):
            hooks.enter_context(body.get_submodule(name).register_forward_hook(partial(note, name)))
        body(images)
    return {
        name: output.shape
        for name, (output, *again) in calls.items()
        if not again and isinstance(output, Tensor) and output.ndim in (3, 4) and len(output) == len(images)
    }


def _stage_names(body: nn.Module) -> list[str]:
    """timm lists a model's stages. Elsewhere they are the list of modules that has the most parameters."""
    modules = dict(body.named_modules())
    listed = [stage["module"] for stage in getattr(body, "feature_info", ())]
    if len(listed) > 1 and all(name and name in modules for name in listed):
        return list(dict.fromkeys(listed))
    sizes = {
        name: sum(parameter.numel() for parameter in module.parameters())
        for name, module in modules.items()
        if name and isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1
    }
    if not sizes:
        return []
    largest = max(sizes, key=sizes.__getitem__)
    return [f"{largest}.{name}" for name, _ in modules[largest].named_children()]


def _channel_axis(body: nn.Module, shape: torch.Size) -> int:
    """Images are square, so the channels of a map are its odd size out."""
    if len(shape) == 3:
        return 2
    if len(set(shape[1:])) == 1:
        return 3 if getattr(body, "output_fmt", None) == "NHWC" else 1
    return 1 if shape[2] == shape[3] else 3


def _made_up_images(form: InputForm, count: int) -> Tensor:
    """Grey clouds with as much contrast at each scale, like photographs, in the form that the body takes."""
    generator, size = torch.Generator().manual_seed(0), form.shape[1:]
    grains = [2**power for power in range(1, _MAX_GRAIN.bit_length())]
    layers = [
        functional.interpolate(torch.randn(count, 1, grain, grain, generator=generator), size, mode="bicubic")
        for grain in grains
    ]
    pixels = (0.5 + 0.1 * torch.stack(layers).sum(0)).clamp(0, 1)
    return (pixels - torch.tensor(form.mean).view(-1, 1, 1)) / torch.tensor(form.std).view(-1, 1, 1)
