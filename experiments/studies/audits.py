"""Repeat the published audit, measure how sharp ours is, and plant bugs for it to catch.

The published audit needs the X-rays and the mail of experiments/configs. The rest runs on the demo's digits.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from audit.bounds import Array
from audit.options import Options
from audit.session import run_audit
from audit.setting import Setting
from audit.verdict import judge
from audit.weights import LARGEST, NATURAL, Scored, attack_learner, choose_canaries
from experiments.harness.planted_bugs import planted
from experiments.harness.results import CONFIGS, results_path, study_parser, write_results
from mixmin.commands.terminal import print_table
from mixmin.config import Config, load_config
from mixmin.demo.digits import write_digits
from mixmin.privacy.plan import LEARN_WEIGHTS
from mixmin.runs.run import open_run

PARTS = ("published", "sharpness", "bugs")

_SMALL_BACKGROUND = 16
_FIGURES = ("canary", "view", "trials", "bound", "gaussian_dp", "without_noise", "ceiling", "verdict")
_WEIGHTS = Options(runs=500, each_step=True, background=_SMALL_BACKGROUND)
_FINETUNE, _PIPELINE = Options(input_canaries=0), Options(runs=300)
# Each bug meets the games that it reaches. The faint ones get more runs.
_TRIALS = {
    "none": {"weights": replace(_WEIGHTS, runs=2000), "finetune": _FINETUNE, "pipeline": _PIPELINE},
    "half the noise": {"weights": replace(_WEIGHTS, runs=2000), "finetune": _FINETUNE},
    "no clipping": {"weights": _WEIGHTS, "finetune": _FINETUNE},
    "clipping per record": {"weights": replace(_WEIGHTS, runs=2000), "finetune": _FINETUNE},
    "the same noise in every step": {"weights": _WEIGHTS, "finetune": _FINETUNE},
    "a unit in both partitions": {"pipeline": _PIPELINE},
}
_QUICK = {"proxies.steps": 5, "finetune.steps": 2, "finetune.sample_rate": 1, "privacy.epsilon": 4}

Row = dict[str, Any]


def main(argv: Sequence[str]) -> None:
    parser = study_parser("audits", __doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part, and keep the others' stored figures")
    parser.add_argument("--work", type=Path, help="keep the run folders here, for their caches")
    options = parser.parse_args(argv)
    with TemporaryDirectory() as scratch:
        work = (options.work or Path(scratch)).absolute()
        for part, study in zip(PARTS, (published, sharpness, bugs), strict=True):
            if options.only in (None, part):
                started = time.process_time()
                rows = []
                for row in study(work, options.quick):
                    rows.append(row)
                    print(*row.values(), sep=", ", file=sys.stderr)
                seconds = round(time.process_time() - started)
                _show(part, rows)
                figures = _stored(options) | {part: {"cpu_seconds": seconds, "rows": rows}}
                print(f"Wrote {write_results('audits', options, figures)}")


def _stored(options: argparse.Namespace) -> dict[str, Any]:
    """The parts that have been run at this size."""
    path = results_path("audits", options)
    figures = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    return {part: figures[part] for part in PARTS if part in figures and figures["quick"] == options.quick}


def published(work: Path, quick: bool) -> Iterator[Row]:
    """From the weights alone. Beside the usual canaries, each finding has two that hold no other label."""
    configs = [_digits(work, quick)] if quick else [_real(work, name) for name in ("nih", "enron")]
    for config in configs:
        with open_run(config) as run:
            setting, outputs = Setting.of(run), run.task.sources.outputs
            scored = Scored.of(setting, Options.background)
            canaries = choose_canaries(setting, scored)
            for index, output in enumerate(outputs if len(outputs) > 1 else ()):
                known = (np.arange(len(outputs)) == index)[:, None]
                held_out = [np.where(known, unit, 0.0) for unit in scored.held_out]
                chosen = choose_canaries(setting, replace(scored, held_out=held_out))
                canaries |= {f"{name} ({output})": chosen[name] for name in (NATURAL, LARGEST)}
            for row in _attack(setting, scored, canaries, 10 if quick else 1000, each_step=False):
                yield {"data": config.private.name} | row


def sharpness(work: Path, quick: bool) -> Iterator[Row]:
    with open_run(_digits(work, quick)) as run:
        setting = Setting.of(run)
        scored = Scored.of(setting, _SMALL_BACKGROUND)
        canaries = choose_canaries(setting, scored)
        for row in _attack(setting, scored, canaries, 10 if quick else 15_000, each_step=True):
            yield {"game": "weights", "epsilon": run.config.privacy.epsilon} | row
    options = _shrunk(Options()) if quick else Options()
    results, _ = run_audit("finetune", _digits(work, quick, {"privacy.epsilon": 4}), options)
    for row in _rows(results):
        yield {"game": "finetune", "epsilon": results["claimed_epsilon"]} | row


def bugs(work: Path, quick: bool) -> Iterator[Row]:
    # The pipeline game costs by the step, and ten show a fault of the split as well as fifty.
    config, shorter = _digits(work, quick), _digits(work, quick, {"finetune.steps": 2 if quick else 10})
    for bug, games in _TRIALS.items():
        for game, options in games.items():
            with planted(bug):
                audited = shorter if game == "pipeline" else config
                results, _ = run_audit(game, audited, _shrunk(options) if quick else options)
            # Of the rows that decide the verdict, the one that found most.
            best = max(_rows(results), key=lambda row: (row["verdict"] == results["verdict"], row["bound"]))
            yield {"bug": bug, "game": game, "epsilon": results["claimed_epsilon"]} | best


def _attack(
    setting: Setting, scored: Scored, canaries: dict[str, Array], runs: int, *, each_step: bool
) -> list[Row]:
    findings = attack_learner(setting, scored, canaries, runs, each_step)
    return _rows(judge(findings, setting.claim([LEARN_WEIGHTS]), Options.confidence))


def _rows(results: dict[str, Any]) -> list[Row]:
    return [
        {key: round(row[key], 3) if isinstance(row[key], float) else row[key] for key in _FIGURES}
        for row in results["rows"]
    ]


def _shrunk(options: Options) -> Options:
    return replace(options, runs=5, gradient_canaries=200, input_canaries=min(options.input_canaries, 20))


def _real(work: Path, name: str) -> Config:
    """Under parallel composition the learner has all of ε, as in the published audit."""
    privacy = {"privacy.epsilon": 1, "privacy.composition": "parallel"}
    return load_config(CONFIGS / f"{name}.yaml", _apart(work, name) | privacy)


def _digits(work: Path, quick: bool, overrides: dict[str, Any] | None = None) -> Config:
    """The demo's task, with two images to a unit, so that the claim is for more than a record."""
    path = write_digits(work / "digits")
    table = pq.read_table(path.with_name("private.parquet"))
    writers = pa.array([f"writer-{row // 2}" for row in range(len(table))])
    pq.write_table(table.append_column("writer", writers), path.with_name("private.parquet"))
    by_writer = {
        "private.unit": "writer",
        "private.num_units": 600,
        "private.blank": "negative",
        "split.weights": 0.1,
    }
    return load_config(
        path, _apart(work, "digits") | by_writer | (_QUICK if quick else {}) | (overrides or {})
    )


def _apart(work: Path, name: str) -> dict[str, Any]:
    return {
        "output": work / name / "run",
        "privacy.ledger": work / "ledger.sqlite",
        "privacy.insecure_seed": 0,
    }


def _show(part: str, rows: list[Row]) -> None:
    print(f"\n{part}")
    print_table(list(rows[0]), (["" if cell is None else cell for cell in row.values()] for row in rows))
