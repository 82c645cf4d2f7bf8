"""Data or a model in memory, where a config would otherwise name a file."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Annotated, Any

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from mixmin.config.section import Text
from mixmin.storage import digest

_SETTINGS = (bool, int, float, str, type(None))


class InMemory(str):
    """A name that carries its object, so that only the code which opens it must tell it from a path."""

    value: Any

    @classmethod
    def of(cls, value: object, name: str) -> InMemory:
        named = cls(name)
        named.value = value
        return named


def is_instance(value: object, module: str, name: str) -> bool:
    """Without importing `module`, which is slow. Whoever has such a value has imported it."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_table(value: object) -> bool:
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "datasets", "Dataset")


def _path_or_table(value: Any, as_text: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(value, Mapping) and value and all(hasattr(one, "shape") for one in value.values()):
        import numpy as np
        import pandas as pd

        arrays = {name: np.asarray(one) for name, one in value.items()}
        value = pd.DataFrame({name: list(one) if one.ndim > 1 else one for name, one in arrays.items()})
    if is_table(value):
        # Equal names mean the same data, as equal paths do.
        return InMemory.of(value, f"<{type(value).__name__} of {len(value)} rows at {id(value):#x}>")
    if isinstance(value, InMemory):
        return value
    if isinstance(value, str | int | float):
        return as_text(value)
    raise ValueError(
        "must be a path, a pandas DataFrame, a datasets.Dataset or a dict of arrays, not a "
        f"{type(value).__name__}"
    )


def module_in(value: Any) -> Any:
    """The module, of a module or of a language model with its tokenizer. Of anything else, None."""
    module = value[0] if isinstance(value, tuple) and len(value) == 2 else value
    return module if is_instance(module, "torch.nn", "Module") else None


def _name_or_module(value: Any, as_text: ValidatorFunctionWrapHandler) -> Any:
    if (module := module_in(value)) is not None:
        # In the form `module:factory`, since it is treated as a factory that gives copies of it.
        return InMemory.of(value, f"in memory:{type(module).__name__}")
    if isinstance(value, InMemory):
        return value
    if isinstance(value, str | int | float):
        return as_text(value)
    found = f"the class {value.__name__} itself" if isinstance(value, type) else f"a {type(value).__name__}"
    raise ValueError(f"must be a name or an instance of torch.nn.Module, not {found}")


PathOrTable = Annotated[Text, WrapValidator(_path_or_table)]
NameOrModule = Annotated[Text, WrapValidator(_name_or_module)]


def model_identity(name: InMemory) -> str:
    """Changes with the weights, the layers' settings, the tokenizer and the code of the user's classes."""
    import torch

    module = module_in(name.value)
    tensors = {
        key: digest(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        for key, tensor in (*module.named_parameters(), *module.named_buffers())
        if not torch.nn.parameter.is_lazy(tensor)
    }
    layers = {key: [type(layer).__name__, *_settings(layer)] for key, layer in module.named_modules()}
    classes = dict.fromkeys(kind for layer in module.modules() for kind in type(layer).__mro__)
    code = [
        list(_instructions(member.__code__))
        for kind in classes
        if kind.__module__.partition(".")[0] not in ("torch", "timm", "transformers")
        for member in vars(kind).values()
        if isinstance(member, FunctionType)
    ]
    frozen = [key for key, parameter in module.named_parameters() if not parameter.requires_grad]
    words = sorted(name.value[1].get_vocab().items()) if isinstance(name.value, tuple) else None
    return digest(tensors, layers, code, frozen, words)


def _settings(layer: object) -> Iterator[str]:
    for key, value in vars(layer).items():
        parts = value if isinstance(value, tuple | list) else [value]
        if key != "training" and not key.startswith("_") and all(isinstance(one, _SETTINGS) for one in parts):
            yield f"{key}={value!r}"


def _instructions(code: CodeType) -> Iterator[str]:
    """A class from a notebook has no source file, and its cell's number and lines must not count."""
    yield from (code.co_code.hex(), *code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
        else:
            yield repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)
