"""Parallel against sequential composition at a total ε of 1, by the number of units and the weights' share.

`units` counts the training units. `share` is the weights' share of them (parallel) or of μ² (sequential).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes

from experiments.harness.bench import Bench, varied
from experiments.harness.datasets.fashion import add_fashion_option
from experiments.harness.datasets.rare_targets import TARGETS, rare_config
from experiments.harness.datasets.xrays import xray_config, xray_parser
from experiments.harness.markdown import interval, plain, table
from experiments.harness.mixtures.methods import Mixtures
from experiments.harness.paired import summary
from experiments.harness.plots import OVER_UNIFORM, plot_differences
from experiments.harness.report import report
from experiments.harness.results import Results, Row, find
from mixmin.config.schema import Config

_SHARES = (0.05, 0.2, 0.5)
_XRAY_UNITS, _FASHION_UNITS = (400, 1600), (500, 8000)
_SEEDS = 5


def main(argv: list[str]) -> None:
    parser = xray_parser("composition", __doc__)
    add_fashion_option(parser)
    parser.add_argument("--shares", type=float, nargs="+", metavar="S", help=f"in place of {_SHARES}")
    parser.add_argument("--data", choices=("xrays", "fashion"), help="only this data set")
    options = parser.parse_args(argv)
    mixtures = Mixtures(Bench(options.work))
    xrays = xray_config(options, mixtures.bench)
    seeds = range(options.seeds or (1 if options.quick else _SEEDS))
    shares = options.shares or (_SHARES[1:2] if options.quick else _SHARES)
    xray_units, fashion_units = ((800,), (200,)) if options.quick else (_XRAY_UNITS, _FASHION_UNITS)

    # The X-rays' frozen body, at a size that suits these images.
    frozen = xrays.model_dump(include={"model", "pretrain", "finetune", "proxies"}, exclude_unset=True)
    fashion = varied(
        rare_config(options.fashion, mixtures.bench.folder, TARGETS[0], max(fashion_units)),
        frozen,
        {} if options.quick else {"model.image_size": 32},
    )
    rows = []
    for name, config, sizes in (("xrays", xrays, xray_units), ("fashion", fashion, fashion_units)):
        for units in sizes if options.data in (None, name) else ():
            for row in _rows(mixtures, config, units, shares, seeds):
                rows.append({"data": name, "units": units} | row)
                print({key: value for key, value in rows[-1].items() if key != "by_seed"}, flush=True)
    report("composition", options, {"epsilon": 1, "rows": rows}, tables, _plot)


def _rows(
    mixtures: Mixtures, config: Config, units: int, shares: Sequence[float], seeds: range
) -> Iterator[dict[str, Any]]:
    assert config.private.num_units is not None
    training = units / config.private.num_units
    # Units are set aside as validation, which no stage reads, so every size has the same test units.
    config = varied(
        config, {"split.weights": 0.01, "split.validation": round(1 - config.test_share - training, 9)}
    )
    uniform = mixtures.scores(config, "uniform", seeds)
    figures = mixtures.runs(config, "uniform", seeds[:1])[0]
    shape = {"outputs": len(figures["weights"]), "sources": len(next(iter(figures["weights"].values())))}
    yield shape | {"composition": "uniform", "share": 0.0} | summary(uniform, uniform=uniform)
    for share in shares:
        parallel = mixtures.scores(varied(config, {"split.weights": share * training}), "learned", seeds)
        in_turn = varied(config, {"privacy.composition": "sequential", "split.weights": share})
        sequential = mixtures.scores(in_turn, "learned_sequential", seeds)
        yield shape | {"composition": "parallel", "share": share} | summary(parallel, uniform=uniform)
        yield (
            shape
            | {"composition": "sequential", "share": share}
            | summary(sequential, uniform=uniform, parallel=parallel)
        )


def tables(results: Results) -> dict[str, str]:
    return {"composition": _table(results)}


def _table(results: Results) -> str:
    rows, names = results["rows"], {"xrays": "X-rays", "fashion": "Fashion-MNIST"}

    def line(row: Row) -> list[str]:
        same = {"data": row["data"], "units": row["units"]}
        uniform = find(rows, composition="uniform", **same)
        parallel = find(rows, composition="parallel", share=row["share"], **same)
        gains = map(interval, (parallel["over_uniform"], row["over_uniform"], row["over_parallel"]))
        return [names[row["data"]], f"{row['units']:,}", f"{row['share']:g}", plain(uniform["score"]), *gains]

    header = ["Data", "Units", "Share", "Uniform", "Parallel, less it", "Sequential, less it"]
    return table(
        [*header, "Sequential less parallel"],
        (line(row) for row in rows if row["composition"] == "sequential"),
    )


def _plot(axes: Axes, results: Results) -> None:
    points = [
        (f"{row['data']}, {row['units']:,} units, {row['share']:g}", row["composition"], row["over_uniform"])
        for row in results["rows"]
        if row["share"]
    ]
    plot_differences(axes, points, OVER_UNIFORM)
