"""The packages of the `medical` extra."""

from importlib import import_module
from typing import Any

from mixmin.errors import InputError


def medical_package(name: str, needed_for: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(
            f"reading {needed_for} needs {name}; install mixmin's extra `medical`, or `pip install {name}`"
        ) from error
