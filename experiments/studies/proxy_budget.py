"""How long a trained proxy has to train: the AUROC for Atelectasis at ε = 1, and the weights' cosine."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from experiments.harness.bench import Bench, Figures, seeded, varied
from experiments.harness.datasets.xrays import FINDINGS, only, only_nih, xray_config, xray_parser
from experiments.harness.markdown import interval_unless, plain, table
from experiments.harness.mixtures.methods import Mixtures
from experiments.harness.paired import mean, summary
from experiments.harness.plots import OVER_UNIFORM, plot_differences
from experiments.harness.report import report
from experiments.harness.results import Results
from experiments.harness.thumbnail_proxy import BATCH_SIZE, thumbnail_proxies
from mixmin.config.schema import Config
from proxies.calibration import NUM_FOLDS

_SEEDS, _MOST_EPOCHS = 5, 6


def main(argv: list[str]) -> None:
    options = xray_parser("proxy_budget", __doc__).parse_args(argv)
    mixtures = Mixtures(bench := Bench(options.work))
    config = xray_config(options, bench)
    config = varied(config, only(FINDINGS[0]), only_nih(config))
    seeds = range(options.seeds or (1 if options.quick else _SEEDS))
    with bench.open(varied(config, seeded(0))) as run:
        # One fold is held out to calibrate the proxy.
        steps_per_epoch = math.ceil(run.task.sources.pool_sizes[0] * (1 - 1 / NUM_FOLDS) / BATCH_SIZE)

    configs = {
        str(epochs): varied(config, thumbnail_proxies(epochs * steps_per_epoch, quick=options.quick))
        for epochs in range(1, 2 if options.quick else _MOST_EPOCHS + 1)
    }
    longest = list(configs)[-1]
    configs["probe"] = config
    runs = {name: mixtures.runs(one, "learned", seeds) for name, one in configs.items()}
    exact = {name: [_exact(mixtures, varied(one, seeded(0)))] for name, one in configs.items()}
    runs["uniform"] = mixtures.runs(config, "uniform", seeds)
    exact["uniform"] = runs["uniform"][:1]
    scores = {name: [figures["score"] for figures in by_seed] for name, by_seed in runs.items()}
    rows = [
        {
            "proxy": name,
            "cosine": _cosine(runs[name], runs[longest]),
            "cosine_without_privacy": _cosine(exact[name], exact[longest]),
        }
        | summary(scores[name], uniform=scores["uniform"])
        for name in runs
    ]
    report("proxy_budget", options, {"epsilon": 1, "rows": rows}, tables, _plot)


def _exact(mixtures: Mixtures, config: Config) -> Figures:
    """Runs with one seed share their noise, which makes their weights alike. These weights have none."""
    return {"weights": mixtures.configured(config, "not_private").mixture.prior}


def _cosine(runs: list[Figures], others: list[Figures]) -> float | None:
    def direction(figures: Figures) -> Any:
        weights = np.array([list(row.values()) for row in figures["weights"].values()]).ravel()
        return weights / np.linalg.norm(weights)

    return mean([direction(ours) @ direction(theirs) for ours, theirs in zip(runs, others, strict=True)])


def tables(results: Results) -> dict[str, str]:
    return {"proxy_budget": _table(results)}


def _table(results: Results) -> str:
    names = {"probe": "linear probe", "uniform": "none: uniform weights", "1": "1 epoch"}
    return table(
        ["Proxy", "AUROC", "Less uniform", "Cosine", "Cosine without privacy"],
        (
            [
                names.get(row["proxy"], f"{row['proxy']} epochs"),
                plain(row["score"]),
                interval_unless(row["proxy"] == "uniform", row["over_uniform"]),
                *(plain(row[key], 2) for key in ("cosine", "cosine_without_privacy")),
            ]
            for row in results["rows"]
        ),
    )


def _plot(axes: Axes, results: Results) -> None:
    plot_differences(axes, [(row["proxy"], "", row["over_uniform"]) for row in results["rows"]], OVER_UNIFORM)
    axes.set_ylabel("proxy: epochs of training")
