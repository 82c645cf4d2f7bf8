"""`--config FILE`, and the dotted overrides that follow it."""

from __future__ import annotations

import argparse
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mixmin.config import Config, load_config
from mixmin.config.data import Data
from mixmin.config.document import parse_yaml
from mixmin.config.names import DESCRIPTION
from mixmin.config.reference import keys
from mixmin.data.files import files_at
from mixmin.errors import InputError
from mixmin.progress import log
from mixmin.storage import read_json


def parse_with_config(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[Config, argparse.Namespace]:
    options, overrides = parse_with_overrides(parser, argv, required=True)
    return load_config(options.config, overrides), options


def parse_with_optional_config(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[Config | None, argparse.Namespace]:
    options, overrides = parse_with_overrides(parser, argv, required=False)
    if options.config is None and overrides:
        raise InputError(f"--{next(iter(overrides))} overrides a config's key, and needs --config")
    return options.config and load_config(options.config, overrides), options


def parse_with_overrides(
    parser: argparse.ArgumentParser, argv: Sequence[str], *, required: bool
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Add `--config` to the parser's own options. Any other `--key value` overrides that key of the file."""
    parser.add_argument("--config", type=Path, required=required, metavar="FILE", help="the run's YAML file")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = _help_on_keys()
    own, overrides, remaining = [], {}, iter(argv)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        key = flag.removeprefix("--")
        is_key = key != flag and ("." in key or key in Config.model_fields)
        if not is_key or flag in parser._option_string_actions:
            own.append(argument)
            continue
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise InputError(f"{flag} needs a value")
        overrides[key] = parse_yaml(value, flag)
    return parser.parse_args(own), overrides


def require_data(config: Config, *, private: bool = True) -> None:
    """Refuse a wrong path before the slow imports."""
    sets: dict[str, Data] = {"private": config.private} if private and config.privacy.epsilon else {}
    for key, spec in (sets | {f"public.{name}": own for name, own in config.public.items()}).items():
        path = Path(spec.path)
        if path.is_absolute() and not os.path.lexists(path) and next(files_at(path), None) is None:
            raise InputError(f"{key}.path: {path} does not exist")


def add_rerun(
    parser: argparse.ArgumentParser, meaning: str = "run again, with new noise and a new charge"
) -> None:
    parser.add_argument("--rerun", action="store_true", help=meaning)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", type=Path, metavar="FOLDER", help="a released model, in place of the config's"
    )


def model_folder(named: Path | None, config: Config | None) -> Path:
    """`named` may be the model's folder, a release or a run's folder."""
    from mixmin.runs.folder import MODEL, STATEMENT, RunFolder

    named = named or (RunFolder.of(config).release / MODEL if config else None)
    if named is None:
        raise InputError("name the model, with --config FILE or --model FOLDER")
    for folder in (named, named / MODEL, named / "release" / MODEL):
        if (folder / DESCRIPTION).exists():
            if (folder / STATEMENT).exists() and not read_json(folder / STATEMENT)["private"]:
                log.warning("this model is NOT PRIVATE")
            return folder.absolute()
    raise InputError(f"there is no model of mixmin's at {named}; `mixmin run` makes one")


def _help_on_keys() -> str:
    lines = ["config keys; `--privacy.epsilon 2` beats the file:"]
    for key in keys():
        if not key.is_section:
            text = key.description + (f" [{key.default}]" if key.default else "")
            lines += [f"  --{key.name}", textwrap.indent(textwrap.fill(text, 100), " " * 6)]
    return "\n".join(lines).replace("%(", "%%(")
