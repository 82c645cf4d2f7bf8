"""Switch off each heuristic of finetuning and of the learner in turn, on rows of the league."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from experiments.harness.bench import add_bench_options
from experiments.harness.datasets.fashion import add_fashion_option
from experiments.harness.heuristics import HEURISTICS
from experiments.harness.markdown import table
from experiments.harness.results import Results, stored_results, study_parser, write_results
from experiments.league.command import all_rows
from experiments.league.row import Folders, Trial
from mixmin.learn_weights import learn_weights, planned_learner
from mixmin.mixture import descend
from mixmin.mixture.priors import starting_weights
from mixmin.pretrain import pretrain
from mixmin.privacy.budget import Budget
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.plan import FINETUNE, LEARN_WEIGHTS
from mixmin.progress import quietly
from mixmin.runs.run import Run
from mixmin.runs.training import finetune_model, pretrain_model
from mixmin.runs.weights import mixture_weights

ROWS = {
    "head": [
        *("xrays-known", "xrays-hidden", "fashion-rare", "fashion-500", "pacs-sketch", "pacs-photo", "sst2"),
        *("reviews-dvd", "stays-A", "stays-B", "hours-B", "heart-switzerland", "acs-ND", "adult"),
    ],
    "body": ["stays-A", "heart-cleveland", "heart-va"],
    "mixture": ["xrays-hidden", "fashion-rare", "pacs-sketch", "pacs-photo", "reviews-dvd"],
}
_CHANGES: dict[str, dict[str, Any]] = {"body": {"model.name": "mlp", "finetune.method": "full"}}
_FIRST_SEED, _SEEDS, _DRAWS = 100, 3, 3
_ALL = "all"

Scores = dict[str, list[tuple[float, float]]]


def main(argv: list[str]) -> None:
    parser = study_parser("ablation", __doc__)
    parser.add_argument("--data", type=Path, help="the folder of data sets; see experiments/README.md")
    parser.add_argument("--parts", nargs="*", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--rows", nargs="+", help="run only these, and keep the others' stored scores")
    add_fashion_option(parser)
    add_bench_options(parser)
    options = parser.parse_args(argv)
    folders, rows = Folders(options.data, options.fashion, options.work.absolute()), all_rows()
    seeds = range(_FIRST_SEED, _FIRST_SEED + (1 if options.quick else options.seeds or _SEEDS))
    parts = stored_results("ablation", options).get("parts", {})
    for part in options.parts:
        for name in (one for one in ROWS[part] if one in (options.rows or [one])):
            scores: Scores = {}
            for seed in seeds:
                trial = rows[name].trial
                assert trial is not None
                with quietly():
                    for heuristic, found in _play(trial(folders, seed), part, seed):
                        scores.setdefault(heuristic, []).append(np.round(found, 6).tolist())
            # What a row never comes to is left out.
            kept = {key: own for key, own in scores.items() if key == _ALL or own != scores[_ALL]}
            parts.setdefault(part, {})[name] = kept
            print(part, name, f"{np.mean(scores[_ALL], axis=0)[0]:.4f}", flush=True)
            write_results("ablation", options, {"parts": parts})
    print(tables({"parts": parts})["ablation"])


def _play(trial: Trial, part: str, seed: int) -> Iterator[tuple[str, tuple[float, float]]]:
    with trial.opened(_CHANGES.get(part, {})) as run:
        train = _all_stages(run) if part == "mixture" else _last_stage(run)
        switches = {_ALL: nullcontext} | {
            name: one.off for name, one in HEURISTICS.items() if one.part == part
        }
        for draw in range(_DRAWS):
            for name, off in switches.items():
                with off():
                    yield name, trial.judged(run, train(SecretKey.insecure(seed).derive(draw)))


def _last_stage(run: Run) -> Callable[[SecretKey], Any]:
    learn_weights(run.config)
    backbone, weights = run.task.load(pretrain(run.config)), mixture_weights(run)
    return lambda key: _finetuned(run, deepcopy(backbone), weights, key)


def _all_stages(run: Run) -> Callable[[SecretKey], Any]:
    records, task = run.read_by(LEARN_WEIGHTS, run.private_data.records), run.task
    values, (units, owners) = task.score(records), records.units()
    prior = starting_weights(run.config.mixture, task.sources)

    @cache
    def trained(written: bytes, key: SecretKey) -> Any:
        model, weights = task.initial_model(), np.frombuffer(written).reshape(prior.shape)
        pretrain_model(run, model, weights, run.config.pretrain)
        return _finetuned(run, model, weights, key)

    def train(key: SecretKey) -> Any:
        budget = Budget(run.plan.stages[LEARN_WEIGHTS], key, run.config.private.num_units)
        learner = planned_learner(run.config, task.likelihood, task.reference, prior, budget, len(units))
        return trained(descend(values, owners, key=budget.key(LEARN_WEIGHTS), **learner).tobytes(), key)

    return train


def _finetuned(run: Run, model: Any, weights: Any, key: SecretKey) -> Any:
    budget = Budget(run.plan.stages[FINETUNE], key, run.config.private.num_units)
    finetune_model(run, model, weights, run.read_by(FINETUNE, run.private_data.records), budget)
    return model


def tables(results: Results) -> dict[str, str]:
    lines = []
    for name, heuristic in HEURISTICS.items():
        rows = {row: own for row, own in results["parts"].get(heuristic.part, {}).items() if name in own}
        if not rows:
            continue
        pairs = {row: (np.array(own[_ALL]), np.array(own[name])) for row, own in rows.items()}
        gains = {row: 100 * (on - off)[:, 0] for row, (on, off) in pairs.items()}
        errors = [100 * (1 - on[:, 1] / off[:, 1]) for on, off in pairs.values()]
        best = max(gains, key=lambda row: gains[row].mean())
        lines.append(
            [name, str(len(rows)), _mean([*gains.values()]), _mean(errors), f"{best}: {_mean([gains[best]])}"]
        )
    return {
        "ablation": table(
            ["Heuristic", "Rows", "Score, in points", "Squared error, % less", "Most on"], lines
        )
    }


def _mean(rows: Sequence[np.ndarray]) -> str:
    """Over these rows, with a 95% interval for the seeds and the noise."""
    error = np.sqrt(sum(row.var(ddof=1) / len(row) for row in rows)) / len(rows)
    width = stats.t.ppf(0.975, sum(len(row) - 1 for row in rows)) * error
    return f"{np.mean([row.mean() for row in rows]):+.2f} ± {width:.2f}".replace("-", "−")
