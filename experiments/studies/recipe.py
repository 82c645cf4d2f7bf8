"""From the published recipe to our defaults on five X-ray findings. A row keeps the departures above it."""

from __future__ import annotations

import math
from collections.abc import Iterator

from matplotlib.axes import Axes

from experiments.harness.bench import Bench, Changes, seeded, varied
from experiments.harness.datasets.xrays import FINDINGS, only, xray_config, xray_parser
from experiments.harness.markdown import interval_unless, plain, table
from experiments.harness.paired import mean_by_seed, summary
from experiments.harness.plots import plot_differences
from experiments.harness.report import report
from experiments.harness.results import Results
from experiments.harness.thumbnail_proxy import thumbnail_proxies
from mixmin.config.schema import Config
from mixmin.privacy.accounting import budget_mu, gaussian_epsilon

_SEEDS = 5


def main(argv: list[str]) -> None:
    options = xray_parser("recipe", __doc__).parse_args(argv)
    bench = Bench(options.work)
    findings = FINDINGS[:2] if options.quick else FINDINGS
    base = varied(xray_config(options, bench), {"private.classes": findings})
    scores: dict[str, list[float | None]] = {}
    for seed in range(options.seeds or (1 if options.quick else _SEEDS)):
        for step, config, apart in _steps(bench, varied(base, seeded(seed)), quick=options.quick):
            runs = [varied(config, only(finding)) for finding in findings] if apart else [config]
            scores.setdefault(step, []).extend(mean_by_seed([bench.run(run)["score"]] for run in runs))
    steps = list(scores)
    rows = [
        {"step": step} | summary(scores[step], previous=scores[previous])
        for previous, step in zip([steps[0], *steps], steps, strict=False)
    ]
    mu = budget_mu(base.privacy.epsilon, base.privacy.delta)
    figures = {
        "epsilon": base.privacy.epsilon,
        "epsilon_of_all_runs": round(gaussian_epsilon(mu * math.sqrt(len(findings)), base.privacy.delta), 2),
        "rows": rows,
    }
    report("recipe", options, figures, tables, _plot)


def _steps(bench: Bench, config: Config, *, quick: bool) -> Iterator[tuple[str, Config, bool]]:
    """Each step's name, its config, and whether every finding gets a run of its own."""
    with bench.open(config) as run:
        everyone, test = run.private_data.records, run.test_records()
    # Even with privacy per image, no patient of the test set is trained on.
    held_out = {"private.test": {"where": {config.private.unit: sorted(set(test.split_ids))}}}
    training = 1 - config.split.test
    per_patient = {
        "private.unit": config.private.unit,
        "private.num_units": round(training * len(everyone.units()[0])),
    }
    published = {
        "private.unit": None,
        "private.num_units": round(training * len(everyone)),
        "split.weights": config.split.weights / training,
        "privacy.composition": "parallel",
        "mixture.rule": "published",
        "mixture.prior": "uniform",
    }
    epsilon, delta = config.privacy.epsilon, config.privacy.delta
    share = gaussian_epsilon(budget_mu(epsilon, delta) / math.sqrt(len(config.private.classes)), delta)
    departures: list[tuple[str, Changes, bool]] = [
        ("published", {**held_out, **published, **thumbnail_proxies(quick=quick)}, True),
        ("probes", {"proxies": {"kind": "probe"}}, True),
        ("adaptive_rule", {"mixture.rule": "adaptive"}, True),
        ("per_patient", per_patient, True),
        ("one_budget", {"privacy.epsilon": share}, True),
        ("one_backbone", {"privacy.epsilon": epsilon}, False),
        ("prior", {"mixture.prior": "by_name"}, False),
    ]
    for step, changes, apart in departures:
        config = varied(config, changes)
        yield step, config, apart


def tables(results: Results) -> dict[str, str]:
    return {"recipe": _table(results)}


def _table(results: Results) -> str:
    apart, together = (f"{results[key]:g}" for key in ("epsilon_of_all_runs", "epsilon"))
    steps = {
        "published": ("the published recipe", "image", apart),
        "probes": ("linear probes for trained proxies", "image", apart),
        "adaptive_rule": ("our step rule for plain clipped DP-SGD", "image", apart),
        "per_patient": ("a guarantee for each patient", "patient", apart),
        "one_budget": ("the findings' runs share one budget", "patient", together),
        "one_backbone": ("one run and one backbone for all findings", "patient", together),
        "prior": ("a start from the label of the same name", "patient", together),
    }
    return table(
        ["Step", "Unit", "ε of all findings", "AUROC", "Change"],
        (
            [*steps[row["step"]], plain(row["score"]), interval_unless(not index, row["over_previous"])]
            for index, row in enumerate(results["rows"])
        ),
    )


def _plot(axes: Axes, results: Results) -> None:
    points = [(row["step"].replace("_", " "), "", row["over_previous"]) for row in results["rows"][1:]]
    plot_differences(axes, points, "change in AUROC from the step before")
