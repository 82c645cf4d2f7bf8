"""An audit from start to end: its data, its line in the ledger, its game and its files."""

from __future__ import annotations

import json
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from audit.options import Options
from audit.plot import draw_roc
from audit.setting import Setting
from audit.verdict import judge
from mixmin.config import Config
from mixmin.config.data import Data, Private
from mixmin.data.apart import file_in_common, require_public_apart
from mixmin.errors import InputError
from mixmin.privacy.ledger import Request
from mixmin.privacy.plan import FINETUNE, LEARN_WEIGHTS
from mixmin.runs.run import open_run
from mixmin.storage import digest, read_json, replacing, write_json

_STAGES = {"weights": [LEARN_WEIGHTS], "finetune": [FINETUNE], "pipeline": [LEARN_WEIGHTS, FINETUNE]}


def run_audit(game: str, config: Config, options: Options) -> tuple[dict[str, Any], Path]:
    """Play a game, and return its results and the file that holds them. The plot lies beside it."""
    require_public_apart(config)
    data = "made up" if game == "pipeline" else "private" if options.stand_in is None else "stand-in"
    with open_run(config) as run:
        _require_auditable(game, run.config)
        if options.stand_in is not None:
            _ = run.automatic_share  # The plan is the real run's.
            run.config = _with_stand_in(run.config, options.stand_in)
            run.task = run.new_task(run.folder.private / "cache")
        setting = Setting.of(run)
        stages = [stage for stage in _STAGES[game] if stage in setting.run.plan.stages]
        with _listed(setting, game, stages if data == "private" else [], options):
            findings = import_module(f"audit.{game}").play(setting, options)
        results = {"format": 1, "game": game, "data": data}
        results |= judge(findings, setting.claim(stages), options.confidence)
        path = run.folder.private / "audits" / f"{game}{'-stand-in' * (data == 'stand-in')}.json"
        _keep_violation(path)
        write_json(path, results)
        with replacing(path.with_suffix(".png")) as partial:
            draw_roc(results, partial)
    return results, path


def _keep_violation(path: Path) -> None:
    """A later audit that is weaker, or has other settings, must not erase it from the report."""
    if path.exists() and (earlier := read_json(path))["verdict"] == "violation":
        kept = path.with_stem(f"{path.stem}-earlier-violation-{digest(earlier)[:6]}")
        path.rename(kept)
        if path.with_suffix(".png").exists():
            path.with_suffix(".png").rename(kept.with_suffix(".png"))


@contextmanager
def _listed(setting: Setting, game: str, stages: list[str], options: Options) -> Iterator[None]:
    """Note in the ledger, before it happens, that these stages' mechanisms are run on private data."""
    if not stages:
        yield
        return
    run = setting.run
    _ = setting.run.private_data  # Data that cannot be read leaves no entry.
    # The audit's split is its own, so any unit may be read.
    queries = tuple(
        replace(query, partition="all", interval=run.plan.split["all"])
        for stage in stages
        for query in run.plan.stages[stage]
    )
    inputs = {name: json.dumps(value) for name, value in asdict(options).items()}
    request = Request(f"{secrets.token_hex(8)}/audit", f"audit_{game}", run.plan_name, False, inputs, queries)
    charge = run.account.ledger.charge(run.account.data_set, replace(request, folder=str(run.folder.root)))
    yield
    run.account.ledger.finish(charge, digest(inputs))


def _require_auditable(game: str, config: Config) -> None:
    if config.privacy.epsilon == math.inf:
        raise InputError("privacy.epsilon is inf, so there is no claim to audit")
    if game == "weights" and config.mixture.method != "learned":
        raise InputError(
            f"mixture.method is {config.mixture.method}, so no weights are learned from private data"
        )
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("an audit runs in one process; start it without torchrun")


def _with_stand_in(config: Config, name: str) -> Config:
    """The same plan on other data: one of the config's public sets, or a file laid out as the private one."""
    private = config.private
    if name in config.public:
        layout = config.public[name].model_dump(include=set(Data.model_fields))
        # The unit decides what a canary is, so a set that has none must not change the claim unnoticed.
        if private.unit and not layout["unit"]:
            raise InputError(
                f"--stand-in: the claim is for each {private.unit!r}, and public.{name} has no unit"
            )
        declared = private.model_dump(include={"name", "columns", "classes", "label_range", "num_units"})
        stand_in = Private(**layout, **declared)
        stand_in = stand_in.model_copy(update={"unit": private.unit and stand_in.unit})
    else:
        path = Path(name).expanduser().absolute()
        if not path.exists():
            raise InputError(
                f"--stand-in: {name!r} is no file, and none of the public sets {list(config.public)}"
            )
        stand_in = private.model_copy(update={"path": str(path), "image_root": None, "test": None})
    if file_in_common(private, stand_in):
        raise InputError(
            "--stand-in names the private data; leave it out, and the ledger will list the audit"
        )
    split = config.split.model_copy(update={"test": config.test_share})
    return config.model_copy(update={"private": stand_in, "split": split})
