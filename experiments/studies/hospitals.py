"""One hospital left out: a private head for pneumonia, trained at NIH or at Kermany's, and tested at both.

Nothing is pretrained, so no label from the other hospital is seen.
"""

from __future__ import annotations

import itertools
import math

from matplotlib.axes import Axes

from experiments.harness.bench import Bench, Figures, judge, model_of, seeded, varied
from experiments.harness.datasets.xrays import only, only_nih, xray_config, xray_parser
from experiments.harness.markdown import budget, interval, plain, table
from experiments.harness.paired import mean, summary
from experiments.harness.plots import plot_against_epsilon
from experiments.harness.report import report
from experiments.harness.results import Results
from mixmin.evaluation import macro_auroc
from mixmin.runs.run import Run

_EPSILONS = (1.0, 3.0, 9.0, math.inf)
_SEEDS = 5
_HOSPITALS = {"nih": "NIH", "kermany": "Kermany"}
_KERMANY_PATIENTS = 3100


def main(argv: list[str]) -> None:
    options = xray_parser("hospitals", __doc__).parse_args(argv)
    bench = Bench(options.work)
    config = xray_config(options, bench)
    nih = varied(
        config, only("Pneumonia"), only_nih(config), {"mixture.method": "uniform", "pretrain.steps": 0}
    )
    children = {
        "private.name": "kermany",
        "private.path": config.public["kermany"].path,
        "private.num_units": _KERMANY_PATIENTS,
    }
    hospitals = {"nih": nih, "kermany": varied(nih, children)}

    def at_both_hospitals(run: Run) -> Figures:
        other = next(one.private for one in hospitals.values() if one.private.name != run.config.private.name)
        records = run.task.read(other)
        return judge(run) | {"left_out": macro_auroc(records.labels, run.task.apply(model_of(run), records))}

    seeds = range(options.seeds or (1 if options.quick else _SEEDS))
    rows = []
    for name, epsilon in itertools.product(hospitals, _EPSILONS[:1] if options.quick else _EPSILONS):
        at_budget = varied(hospitals[name], {"privacy.epsilon": epsilon})
        runs = [bench.run(varied(at_budget, seeded(seed)), at_both_hospitals) for seed in seeds]
        at_home, left_out = ([figures[key] for figures in runs] for key in ("score", "left_out"))
        setting = {"trained_at": name, "epsilon": epsilon if epsilon < math.inf else None}
        rows.append(setting | {"own_hospital": mean(at_home)} | summary(left_out, own_hospital=at_home))
    report("hospitals", options, {"rows": rows}, tables, _plot)


def tables(results: Results) -> dict[str, str]:
    return {"hospitals": _table(results)}


def _table(results: Results) -> str:
    return table(
        ["Trained at", "Budget", "Own hospital", "The other", "Difference"],
        (
            [
                _HOSPITALS[row["trained_at"]],
                budget(row["epsilon"]),
                plain(row["own_hospital"]),
                plain(row["score"]),
                interval(row["over_own_hospital"]),
            ]
            for row in results["rows"]
        ),
    )


def _plot(axes: Axes, results: Results) -> None:
    points = [
        (f"{row['trained_at']}, {place}", row["epsilon"], row[key])
        for row in results["rows"]
        for place, key in (("at home", "own_hospital"), ("away", "score"))
    ]
    plot_against_epsilon(axes, points)
