"""Classifiers from timm. An export loads with `timm.create_model("local-dir:...", pretrained=True)`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from inspect import signature
from pathlib import Path
from typing import Any

import timm
from timm.models import build_model_with_cfg, save_for_hf
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from mixmin.config.sections import Model, Readout
from mixmin.errors import InputError, explained, suggest
from mixmin.models.classifier import Classifier, InputForm
from mixmin.models.stages import add_readout, export_readout, read_readout
from mixmin.models.stored import StoredModel
from mixmin.models.unfilled import refuse_unfilled

# Whatever these two functions do not take goes on to the architecture's constructor, which loads nothing.
_LOADER_ARGUMENTS = {*signature(timm.create_model).parameters, *signature(build_model_with_cfg).parameters}
_SWITCHES = {"scriptable", "exportable", "no_jit", "pretrained_strict"}
_WEIGHTS = ("model.safetensors", "*.safetensors", "pytorch_model.bin")
_POOLERS = ("fc_norm", "attn_pool")


def locate(spec: Model) -> StoredModel | None:
    """For a name in timm's registry. A few of its weights are at a fixed URL, and not on the Hub."""
    if not timm.is_model(spec.name):
        hint = suggest(spec.name, timm.list_models())
        raise InputError(f"model.name: there is no model {spec.name!r}; {hint}")
    with explained(f"model: cannot build {spec.name}"):
        published = timm.get_pretrained_cfg(spec.name) if spec.pretrained else None
    repository = published and published.hf_hub_id
    return StoredModel.on_hub(repository, spec.args.get("revision")) if repository else None


def build(spec: Model, stored: StoredModel | None, num_outputs: int) -> Classifier:
    args: dict[str, Any] = stored.settings(spec.args) if stored else dict(spec.args)
    if refused := sorted(args.keys() & (_LOADER_ARGUMENTS - _SWITCHES)):
        raise InputError(
            f"model.args.{refused[0]}: it is an argument of timm's loader, and not of the architecture; "
            "weights come only from model.name"
        )

    reads_stages = spec.readout == "stages"

    def create(pretrained: bool | None, args: dict[str, Any]) -> Any:
        options = {"pretrained": bool(pretrained), "num_classes": 0 if reads_stages else num_outputs, **args}
        if stored is None:
            return timm.create_model(spec.name, **options)
        with stored.reading(*_WEIGHTS if pretrained else ()) as folder:
            if "/" in spec.name:
                return timm.create_model(f"local-dir:{folder}", **options)
            source = {"source": "local-dir", "file": str(folder)}
            return timm.create_model(spec.name, pretrained_cfg_overlay=source, **options)

    published = create(False, args).pretrained_cfg
    channels = args.get("in_chans", published["input_size"][0])
    size = spec.image_size or args.get("img_size") or published["input_size"][-1]
    if published.get("fixed_input_size") and size != published["input_size"][-1]:
        args["img_size"] = size
    with _noting_loads() as loads:
        if spec.pretrained and "norm_layer" in args:
            # Another norm layer keeps the published scales and shifts, and has no use for the statistics.
            original = create(True, {key: value for key, value in args.items() if key != "norm_layer"})
            network = create(False, args)
            network.load_state_dict(original.state_dict(), strict=False)
        else:
            network = create(spec.pretrained, args)
    head = published.get("classifier") or ()
    new = tuple(f"{name}." for name in (*([head] if isinstance(head, str) else head), *_POOLERS))
    for missing, unused in loads:
        refuse_unfilled(spec.name, (name for name in missing if not name.startswith(new)), unused)
    form = InputForm.of((channels, size, size), published["mean"], published["std"])
    if reads_stages:
        network = add_readout(network, form, num_outputs, trained=bool(spec.pretrained))
    return Classifier(network, form, export, channels_last=True)


@contextmanager
def _noting_loads() -> Iterator[list[tuple[list[str], list[str]]]]:
    """The missing and the unused keys of what is loaded into the modules that are built meanwhile.

    With a new head timm loads whatever fits, and keeps to itself what did not.
    """
    loads: list[tuple[list[str], list[str]]] = []
    with ExitStack() as hooks:

        def watch(parent: nn.Module, _name: str, _child: nn.Module) -> None:
            hooks.enter_context(parent.register_load_state_dict_post_hook(lambda _, keys: loads.append(keys)))

        hooks.enter_context(register_module_module_registration_hook(watch))
        yield loads


def load(folder: Path, form: InputForm, readout: Readout) -> Classifier:
    network = timm.create_model(f"local-dir:{folder}", pretrained=True)
    return Classifier(read_readout(network, folder, readout), form, export, channels_last=True)


def export(model: Classifier, classes: tuple[str, ...], folder: Path) -> dict[str, Any]:
    form = asdict(model.form)
    resizing = {
        "input_size": form.pop("shape"),
        "crop_pct": 1.0,
        "crop_mode": "squash",
        "interpolation": "bicubic",
    }
    network, readout = export_readout(model.network, folder)
    save_for_hf(
        network,
        folder,
        model_config={} if readout else {"label_names": list(classes)},
        safe_serialization=True,
        data_config=resizing | form,
    )
    return {"family": "timm", **readout}
