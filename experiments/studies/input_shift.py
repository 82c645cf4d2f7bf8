"""Sources whose inputs differ: weights from labels alone, against weights from labels and inputs, at ε = 1.

`shares` is the weight on each pool of images. `true_shares` is where the private images really come from.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from experiments.harness.bench import Bench, Changes, Figures, judge, seeded, varied
from experiments.harness.datasets.xrays import only, xray_config, xray_parser
from experiments.harness.paired import mean, rounded, summary
from experiments.harness.results import write_results
from mixmin.config.schema import Config
from mixmin.runs.run import Run
from mixmin.runs.weights import mixture_weights
from mixmin.storage import cached, digest, digest_files

_SEEDS = 10
_KERMANY_PATIENTS = {"private": 1000, "public": 500}


def main(argv: list[str]) -> None:
    options = xray_parser("input_shift", __doc__).parse_args(argv)
    bench = Bench(options.work)
    config = varied(xray_config(options, bench), {"mixture.prior": "uniform"})
    seeds = range(options.seeds or (1 if options.quick else _SEEDS))
    rows = []
    for name, changes, truth in _cases(config, bench.folder, options.quick):
        case = varied(config, changes)
        alone, with_inputs = (
            [
                bench.run(varied(case, {"mixture.input_shift": on}, seeded(seed)), _with_shares)
                for seed in seeds
            ]
            for on in (False, True)
        )
        baseline = [figures["score"] for figures in alone]
        rows.append(
            {
                "case": name,
                "true_shares": [rounded(share) for share in truth],
                "labels": _shares(alone, truth) | summary(baseline),
                "labels_and_inputs": _shares(with_inputs, truth)
                | summary([figures["score"] for figures in with_inputs], labels=baseline),
            }
        )
        print(rows[-1], flush=True)
    command = "python -m experiments input_shift --xrays FOLDER"
    print(write_results("input_shift", options, {"command": command, "epsilon": 1, "rows": rows}))


def _cases(config: Config, folder: Path, quick: bool) -> Iterator[tuple[str, Changes, list[float]]]:
    """Each with the true shares of its pools, in their order."""
    views = pq.read_table(config.private.path, columns=["patient_id", "view"]).to_pandas()
    front = float((views["view"] == "AP").groupby(views["patient_id"]).mean().mean())
    by_view = {"public.nih.split_by": "view", "public.kermany.split_by": None}
    yield (
        "NIH pneumonia; AP, PA and Kermany as sources",
        {**only("Pneumonia"), **by_view},
        [front, 1 - front, 0],
    )

    files = _kermany_in_two(Path(config.public["kermany"].path), folder)
    children = {
        **only("Pneumonia"),
        "private.name": "kermany",
        "private.path": str(files / "private.parquet"),
        "private.num_units": _KERMANY_PATIENTS["private"],
        "public.kermany.path": str(files / "public.parquet"),
    }
    yield "Kermany pneumonia; each label as a source", children, [0, 1]
    if quick:
        return
    opposite = {"public.kermany.classes": ["NORMAL"]}
    yield "Kermany pneumonia; its own hospital has only the label NORMAL", children | opposite, [0, 1]
    yield "NIH pneumonia; each label as a source", only("Pneumonia"), [1, 0]
    yield "NIH, 14 findings; each label as a source", {}, [1, 0]
    yield "NIH, 14 findings; from the by_name prior", {"mixture.prior": "by_name"}, [1, 0]


def _kermany_in_two(path: Path, folder: Path) -> Path:
    """Patients in the private role, and others in the public one."""

    def write(partial: Path) -> None:
        table = pq.read_table(path)
        distinct, unit_indices = np.unique(table["patient_id"].to_numpy(), return_inverse=True)
        order, start = np.random.default_rng(0).permutation(len(distinct))[unit_indices], 0
        for role, count in _KERMANY_PATIENTS.items():
            part = table.filter((start <= order) & (order < start + count))
            pq.write_table(part, partial / f"{role}.parquet")
            start += count

    return cached(folder / "kermany" / digest(digest_files(path), _KERMANY_PATIENTS), write)


def _with_shares(run: Run) -> Figures:
    return judge(run) | {"shares": run.task.sources.pool_shares(mixture_weights(run)).tolist()}


def _shares(runs: list[Figures], truth: list[float]) -> dict[str, Any]:
    shares = np.array([figures["shares"] for figures in runs])
    return {
        "shares": [rounded(share) for share in shares.mean(axis=0)],
        "total_variation": mean((np.abs(shares - truth).sum(axis=1) / 2).tolist()),
    }
