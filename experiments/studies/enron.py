"""Which mixture gives the lowest perplexity on Enron's mail, after finetuning with ε = 1 for each sender.

Senders are placed by a public hash, so that the same ones are held out for every seed: a tenth to report on,
and others on which all settings were chosen. Each finished run is kept, so the study resumes.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from experiments.harness import markdown
from experiments.harness.bench import (
    Bench,
    Changes,
    Figures,
    add_bench_options,
    model_of,
    seeded,
    varied,
)
from experiments.harness.datasets.enron import add_text_option, enron_configs
from experiments.harness.mixtures.methods import Mixtures
from experiments.harness.paired import rounded
from experiments.harness.results import Results, Row, stored_results, study_parser, write_results
from mixmin.evaluation.bootstrap import bootstrap
from mixmin.runs.run import Run

_NUM_CANDIDATES = 4
_WHOLE_SETS: Changes = {"mixture.rule": "adaptive"}
_CLUSTERS: Changes = {"mixture.clusters": 256}


@dataclass(frozen=True)
class Arm:
    method: str
    """One of `Mixtures`'."""
    changes: Changes = field(default_factory=dict)
    setting: str = "all"
    """One of `enron_configs`."""
    seeds: int = 3


# The first arm of each setting is its baseline.
ARMS = {
    "uniform over the ten sets": Arm("uniform"),
    "learned over tokens": Arm("learned"),
    "learned over tokens, parallel": Arm("learned", {"privacy.composition": "parallel"}, seeds=1),
    "learned over clusters": Arm("learned", _CLUSTERS),
    "clusters learned without privacy": Arm("not_private", _CLUSTERS, seeds=1),
    "learned over the ten sets": Arm("learned", _WHOLE_SETS, seeds=1),
    "random search over the ten sets": Arm("search", {**_WHOLE_SETS, "split.weights": 0.04}, seeds=1),
    "in proportion to size": Arm("natural", seeds=1),
    "no pretraining": Arm("none", seeds=1),
    "two-layer GPT-2: uniform over the ten sets": Arm("uniform", {}, "larger", seeds=1),
    "two-layer GPT-2: learned over tokens": Arm("learned", {}, "larger", seeds=1),
    "150 busiest: uniform over the ten sets": Arm("uniform", {}, "busiest"),
    "150 busiest: learned over tokens": Arm("learned", {}, "busiest"),
    "150 busiest: learned over clusters": Arm("learned", {"mixture.clusters": 48}, "busiest"),
    "distilgpt2: uniform over the ten sets": Arm("uniform", {}, "distilgpt2", seeds=1),
    "distilgpt2: learned over tokens": Arm("learned", {"split.weights": 0.2}, "distilgpt2", seeds=1),
    "distilgpt2: as it comes": Arm("none", {}, "distilgpt2", seeds=1),
}


def main(argv: list[str]) -> None:
    options = _parser().parse_args(argv)
    bench = Bench(options.work)
    configs = enron_configs(options, bench)
    mixtures = Mixtures(bench, num_candidates=2 if options.quick else _NUM_CANDIDATES)

    def runs_of(arm: Arm) -> Iterator[Figures]:
        for seed in range(options.seeds or (1 if options.quick else arm.seeds)):
            config = varied(configs[arm.setting], arm.changes, seeded(seed))
            if options.quick and config.mixture.clusters:
                config = varied(config, {"mixture.clusters": 4})
            yield bench.run(mixtures.configured(config, arm.method), by_user)

    found = {row["arm"]: row for row in stored_results("enron", options).get("rows", [])}
    baselines: dict[str, list[Figures]] = {}
    for name, arm in ARMS.items():
        if arm.setting not in options.settings:
            continue
        runs = list(runs_of(arm))
        found[name] = {"arm": name} | _summary(runs, baselines.setdefault(arm.setting, runs)[: len(runs)])
        rows = [found[one] for one in ARMS if one in found]
        path = write_results("enron", options, {"rows": rows})
        print(name, found[name]["by_seed"], flush=True)
    print(_table(rows), path, sep="\n\n")


def by_user(run: Run) -> Figures:
    """Each held-out user's summed loss and tokens. They stay in the work folder."""
    records = run.test_records()
    outputs, unit_indices = run.task.apply(model_of(run), records), records.units()[1]
    nats, tokens = (np.bincount(unit_indices, column) for column in outputs.T)
    return {"perplexity": float(np.exp(nats.sum() / tokens.sum())), "users": [nats.tolist(), tokens.tolist()]}


def tables(results: Results) -> dict[str, str]:
    return {"enron": _table(results["rows"])}


def _table(rows: list[Row]) -> str:
    def line(row: dict[str, Any]) -> list[str]:
        change = {part: 100 * value for part, value in row["change"].items()}
        by_seed = ", ".join(markdown.plain(value, 1) for value in row["by_seed"])
        against = markdown.interval(change, 1) if change["value"] else markdown.MISSING
        return [row["arm"], markdown.plain(row["perplexity"], 1), by_seed, against]

    return markdown.table(["Mixture", "Perplexity", "By seed", "Against uniform, %"], map(line, rows))


def _summary(runs: list[Figures], baseline: list[Figures]) -> Figures:
    """Geometric means over the seeds. The interval resamples users, the same ones on both sides."""
    (nats, tokens), (baseline_nats, _) = (
        np.mean([run["users"] for run in side], axis=0) for side in (runs, baseline)
    )

    def statistic(counts: Any) -> dict[str, Any]:
        return {"change": np.expm1((nats - baseline_nats) @ counts / (tokens @ counts))}

    change = bootstrap(statistic, len(tokens), 2000)["change"].as_json()
    return {
        "perplexity": round(float(np.exp(nats.sum() / tokens.sum())), 2),
        "by_seed": [round(run["perplexity"], 2) for run in runs],
        "change": {part: rounded(change[part]) for part in ("value", "low", "high")},
        "mechanisms": runs[0]["mechanisms"],
    }


def _parser() -> argparse.ArgumentParser:
    parser = study_parser("enron", __doc__)
    add_bench_options(parser)
    add_text_option(parser)
    parser.add_argument(
        "--settings",
        nargs="+",
        choices=dict.fromkeys(arm.setting for arm in ARMS.values()),
        default=["all"],
        help="all senders is the default; their rows replace the stored ones",
    )
    return parser
