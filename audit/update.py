"""Canaries who come back every month, through the ledger and the stages of real updates, on a made-up
table."""

from __future__ import annotations

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from audit.claim import Claim
from audit.evidence import Finding, OneRun
from audit.gradient_canaries import GradientCanaries
from audit.options import Options
from audit.setting import Setting
from audit.verdict import judge
from mixmin.config import Config, load_config
from mixmin.errors import InputError
from mixmin.learn_weights import learn_weights
from mixmin.pretrain import pretrain
from mixmin.privacy.accounting import full_batch
from mixmin.privacy.keys import SecretKey
from mixmin.progress import quietly, track
from mixmin.runs import stages
from mixmin.runs.results import write_model
from mixmin.runs.run import open_run
from mixmin.runs.stage import open_stage
from mixmin.runs.training import finetune_model
from mixmin.runs.weights import mixture_weights
from mixmin.storage import read_json
from mixmin.updating import begin_update

MONTHS = 8
_NEW_EACH_MONTH, _FEWEST = 100, 100


def play(budget: dict[str, Any], options: Options, seed: int | None = None) -> dict[str, Any]:
    """`budget` is as for an own loop. The claim is the total that the last release states."""
    count, generator = options.gradient_canaries, np.random.default_rng(seed)
    if budget["epsilon"] == math.inf or count < _FEWEST:
        raise InputError(f"an audit needs a finite --epsilon, and at least {_FEWEST} --gradient-canaries")
    ids, included = np.array([f"canary {slot}" for slot in range(count)]), generator.random(count) < 0.5

    def months(epsilon: float, number: int) -> tuple[OneRun, dict[str, Any]]:
        scores, people = np.zeros(count), ids[included].tolist()
        with TemporaryDirectory() as scratch:
            for month in track(range(number), "Updating"):
                people += [f"patient {month} {one}" for one in range(_NEW_EACH_MONTH)]
                rows = pd.DataFrame(
                    {
                        "id": people,
                        "x": generator.random(len(people)),
                        "y": generator.integers(2, size=len(people)),
                    }
                )
                config = _config(budget | {"epsilon": epsilon}, rows, Path(scratch), month)
                with quietly():
                    if month:
                        begin_update(config, Path(scratch, str(month - 1)))
                    found, release = _one_month(config, ids.tolist())
                scores += found
            return OneRun(scores, included), read_json(release / "privacy.json")

    (evidence, stated), (control, _) = months(budget["epsilon"], MONTHS), months(math.inf, 1)
    total = stated["all_runs"]
    claim = Claim(total["epsilon"], total["delta"], [[full_batch(total["mu"], 1)]])
    findings = [Finding("returning", "each step", evidence, control)]
    return {"format": 1, "game": "update", "data": "made up"} | judge(findings, claim, options.confidence)


def _one_month(config: Config, ids: list[str]) -> tuple[np.ndarray, Path]:
    with open_run(config) as run:
        learn_weights(config)
        pretrain(config)
        with open_stage(run, stages.MODEL) as stage:
            canaries = GradientCanaries(Setting(run, SecretKey.generate()), ids, num_records=1)
            canaries.start(np.isin(ids, stage.records.split_ids.tolist()))
            background = stage.records.select(~np.isin(stage.records.split_ids.tolist(), ids))
            model = run.task.load(run.backbone)
            with stage.charge() as budget:
                finetune_model(run, model, mixture_weights(run), background, budget, audit=canaries.audit)
                stage.save(model, write_model)
        return canaries.scores, run.folder.release


def _config(budget: dict[str, Any], rows: pd.DataFrame, folder: Path, month: int) -> Config:
    private = {"name": "audit", "path": rows, "unit": "id", "labels": "y", "classes": ["y"]}
    return load_config(
        {
            "task": "binary",
            "modality": "table",
            "output": folder / str(month),
            "private": private | {"columns": {"x": {"range": [0, 1]}}},
            "privacy": {
                "epsilon": budget["epsilon"],
                "delta": budget["delta"],
                "ledger": folder / "ledger.sqlite",
            },
            "split": {"test": 0},
            "finetune": {"steps": budget["steps"]},
        }
    )
