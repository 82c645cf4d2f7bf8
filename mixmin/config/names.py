"""What `model.name` and `proxies.kind` refer to. Nothing here imports torch."""

from __future__ import annotations

import copy
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mixmin.config.in_memory import InMemory, model_identity
from mixmin.errors import InputError, suggest
from mixmin.storage import digest, digest_files

COLUMNS_BESIDE = "columns"
"""The folder, in a model's, of the part that reads the columns beside an image or a text."""
DESCRIPTION = "mixmin.json"
"""In a model's folder: its task, and what `predict` needs beside the weights."""

ONNX_INPUT, ONNX_OUTPUT = "pixel_values", "predictions"

_HUB_PREFIXES = ("hf-hub:", "hf_hub:")


def names_code(name: str) -> bool:
    """Whether `name` is `module:factory`."""
    return ":" in name and not name.startswith(_HUB_PREFIXES) and not Path(name).is_dir()


def local_folder(name: str) -> Path | None:
    """The config has made a folder's path absolute, but transformers also looks in the working directory."""
    folder = Path(name)
    is_here = (folder / DESCRIPTION).is_file() or ("/" in name and (folder / "config.json").is_file())
    return folder.absolute() if (folder.is_absolute() or is_here) and not names_code(name) else None


def public_name(name: str) -> str:
    """`name` without the user's own paths, for the release."""
    if names_code(name):
        return name.rpartition(":")[2]
    return "a model from a local folder" if local_folder(name) else name


def identity(name: str) -> str:
    """Changes when a named file or folder changes, and not when it moves."""
    if isinstance(name, InMemory):
        return model_identity(name)
    module, _, factory = name.rpartition(":")
    if names_code(name) and (file := _source_file(module)):
        return f"{factory} {digest_files(file)}"
    folder = local_folder(name)
    return digest_files(folder) if folder and folder.exists() else name


def import_factory(name: str, key: str) -> Callable[..., Any]:
    """Run the user's own module, which the config names under `key`."""
    if isinstance(name, InMemory):
        return lambda **_: copy.deepcopy(name.value)
    module_name, _, attribute = name.rpartition(":")
    try:
        module = (
            _import_file(Path(module_name))
            if module_name.endswith(".py")
            else importlib.import_module(module_name)
        )
    except Exception as error:
        raise InputError(f"{key}: cannot import {module_name} ({type(error).__name__}: {error})") from error
    factory = getattr(module, attribute, None)
    if not callable(factory):
        known = [name for name, value in vars(module).items() if callable(value)]
        raise InputError(f"{key}: {module_name} has no function {attribute!r}; {suggest(attribute, known)}")
    return factory  # type: ignore[no-any-return]


def _source_file(module: str) -> Path | None:
    try:
        found = None if module.endswith(".py") else importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    file = Path(found.origin if found and found.origin else module)
    return file if file.is_file() else None


def _import_file(file: Path) -> Any:
    name = f"mixmin_user_{digest(str(file), digest_files(file))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        if spec is None or spec.loader is None:
            raise ImportError("it is not a Python file")
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            # Not `exec_module`, which would leave bytecode in a release that the file is part of.
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
