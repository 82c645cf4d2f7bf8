"""Audit both weight learners on real data, and plant bugs for the audits to catch on the demo's digits."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from audit.options import Options
from audit.session import run_audit
from audit.setting import Setting
from audit.verdict import judge
from audit.weights import Scored, attack_learner, choose_canaries
from experiments.harness.datasets.fashion import DEBIAN_FOLDER
from experiments.harness.markdown import table
from experiments.harness.planted_bugs import planted
from experiments.harness.results import CONFIGS, Results, machine, stored_results, study_parser, write_results
from experiments.league import images
from experiments.league.row import Folders
from mixmin.commands.terminal import print_table
from mixmin.config import Config, load_config
from mixmin.demo.digits import write_digits
from mixmin.privacy.plan import LEARN_WEIGHTS
from mixmin.runs.run import Run, open_run

PARTS = ("xrays", "mail", "bugs")

_FINDING = "Cardiomegaly"
_SEEN = {"weights alone": "the result", "each step": "the noisy sum"}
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
    "the same noise in every step": {"finetune": _FINETUNE},
    "a unit in both partitions": {"pipeline": _PIPELINE},
}
_QUICK = {"proxies.steps": 5, "finetune.steps": 2, "finetune.sample_rate": 1, "privacy.epsilon": 4}

Row = dict[str, Any]


def main(argv: Sequence[str]) -> None:
    parser = study_parser("audits", __doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part, and keep the others' stored figures")
    parser.add_argument("--work", type=Path, help="keep the run folders here, for their caches")
    parser.add_argument("--data", type=Path, help="the folder of data sets; see experiments/README.md")
    options = parser.parse_args(argv)
    with TemporaryDirectory() as scratch:
        work = (options.work or Path(scratch)).absolute()
        for part, study in zip(PARTS, (xrays, mail, bugs), strict=True):
            if options.only in (None, part):
                started = time.process_time()
                rows = []
                for row in study(options, work):
                    rows.append(row)
                    print(*row.values(), sep=", ", file=sys.stderr)
                seconds = round(time.process_time() - started)
                _show(part, rows)
                figures = _stored(options) | {
                    part: {"cpu": machine()["cpu"], "cpu_seconds": seconds, "rows": rows}
                }
                print(f"Wrote {write_results('audits', options, figures)}")


def _stored(options: argparse.Namespace) -> dict[str, Any]:
    """The parts that have been run at this size."""
    return {part: rows for part, rows in stored_results("audits", options).items() if part in PARTS}


def xrays(options: argparse.Namespace, work: Path) -> Iterator[Row]:
    """The sum over the positives. As in the published audit, the learner has one finding and all of ε."""
    problem = images.xrays(Folders(options.data, DEBIAN_FOLDER, work), 0, names_known=False)
    finding = problem.train.label_names.index(_FINDING)
    train, test = (
        replace(records, labels=records.labels[:, [finding]], label_names=(_FINDING,))
        for records in (problem.train, problem.test)
    )
    problem = replace(problem, task="binary", train=train, test=test)
    with problem.opened({"privacy.composition": "parallel", "split.weights": 0.3}) as run:
        yield from _attack(run, options.quick, each_step=True)


def mail(options: argparse.Namespace, work: Path) -> Iterator[Row]:
    """The descent on likelihoods."""
    changes = {"privacy.composition": "parallel", "split.weights": 0.2, "mixture.clusters": 256}
    with open_run(load_config(CONFIGS / "enron.yaml", _apart(work, "enron") | changes)) as run:
        yield from _attack(run, options.quick, each_step=False)


def bugs(given: argparse.Namespace, work: Path) -> Iterator[Row]:
    quick = given.quick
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


def tables(results: Results) -> dict[str, str]:
    def line(title: str, rows: list[Row]) -> list[str]:
        bound, control = (max(row[key] for row in rows) for key in ("bound", "without_noise"))
        verdicts = " and ".join(sorted({row["verdict"] for row in rows}))
        return [title, f"{bound:.2f}", f"{control:.2f}", verdicts]

    audited = [
        line(f"{title}, seeing {_SEEN[view]}", rows)
        for part, title in (("xrays", "The weights on X-rays"), ("mail", "The weights on Enron"))
        for view in _SEEN
        if (rows := [row for row in results.get(part, {"rows": []})["rows"] if row["view"] == view])
    ]
    planted_rows = results.get("bugs", {"rows": []})["rows"]
    audited += [line(f"`{row['game']}` on digits", [row]) for row in planted_rows if row["bug"] == "none"]
    return {"audits": table(["Audit", "Lower bound on ε", "Without noise", "Verdict"], audited)}


def _attack(run: Run, quick: bool, *, each_step: bool) -> list[Row]:
    setting = Setting.of(run)
    scored = Scored.of(setting, Options.background)
    canaries = choose_canaries(setting, scored)
    findings = attack_learner(setting, scored, canaries, 10 if quick else 1000, each_step)
    return _rows(judge(findings, setting.claim([LEARN_WEIGHTS]), Options.confidence))


def _rows(results: dict[str, Any]) -> list[Row]:
    return [
        {key: round(row[key], 3) if isinstance(row[key], float) else row[key] for key in _FIGURES}
        for row in results["rows"]
    ]


def _shrunk(options: Options) -> Options:
    return replace(options, runs=5, gradient_canaries=200, input_canaries=min(options.input_canaries, 20))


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
        "privacy.composition": "parallel",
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
