"""How close the private weights come to the exact optimum at ε = 1: on Fashion-MNIST, X-rays and mail.

Leftover is the excess loss of the learned weights over that of the prior: 0 is optimal, and 1 gains nothing.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from experiments.harness.datasets.fashion import Classes, add_fashion_option, choose_sources
from experiments.harness.learner_problems import FashionProbes, MailCorpus, xray_problems
from experiments.harness.learner_trials import (
    BOTH_RULES,
    DELTA,
    EPSILON,
    Figures,
    JudgedOn,
    adaptive,
    compare,
)
from experiments.harness.results import ROOT, study_parser, write_results
from mixmin.mixture import learn_mixture

# None of these is among the sources.
TARGETS: tuple[Classes, ...] = (
    (0, 6),
    (2, 4),
    (5, 7, 9),
    (1, 3),
    (7, 9),
    (0, 2, 4, 6),
    (3, 8),
    (2, 4, 6),
    (0, 1, 3),
    (5, 8, 9),
)
# The published slope is for k of at least 32.
_LEAST_K_OF_SLOPE = 32
_FEW_UNITS = 30
_DATA = ROOT.parent / "shared" / "data"

Trials = Iterable[tuple[dict[str, Any], Figures]]
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Size:
    targets: tuple[Classes, ...] = TARGETS
    seeds: int = 3
    draws: int = 3
    units: int = 2000
    label_sources: tuple[int, ...] = (14, 32, 64)
    label_units: tuple[int, ...] = (_FEW_UNITS, 300, 2000, 8000)
    slope_sources: tuple[int, ...] = (16, 32, 64, 128, 256, 512)
    patients: tuple[int, ...] = (100, 400, 1000, 2000)
    users_by_clusters: tuple[tuple[int, tuple[int, ...]], ...] = ((100, (30, 150, 1500)), (512, (30, 1500)))
    chunks_per_set: int = 4000
    records_per_file: int | None = None


_QUICK = Size(
    targets=TARGETS[:1],
    seeds=1,
    draws=1,
    units=300,
    label_sources=(14,),
    label_units=(_FEW_UNITS, 300),
    slope_sources=(32, 40),
    patients=(300,),
    users_by_clusters=((8, (150,)),),
    chunks_per_set=60,
    records_per_file=600,
)


def main(argv: list[str]) -> None:
    parser = study_parser("learner", __doc__)
    add_fashion_option(parser)
    parser.add_argument(
        "--xrays", type=Path, default=_DATA / "cxr", help="the folder with the X-rays' tables"
    )
    parser.add_argument(
        "--text", type=Path, default=_DATA / "text", help="the folder with mail and public text"
    )
    options = parser.parse_args(argv)
    if not options.fashion.is_dir():
        parser.error(f"there is no folder {options.fashion}; install Debian's dataset-fashion-mnist")
    size = _QUICK if options.quick else Size()

    probes = FashionProbes(options.fashion, choose_sources(max(size.slope_sources), TARGETS, seed=0))
    against_k = _shown("against_k", _against_k(probes, size))
    figures = {
        "epsilon": EPSILON,
        "delta": DELTA,
        "small_call_ms": _small_call_ms(probes),
        "against_k": against_k,
        "slope_in_k": {rule: _slope(against_k, rule) for rule in BOTH_RULES},
        "labels": _shown("labels", _labels(probes, size)),
        "robustness": _shown("robustness", _robustness(probes, size)),
    }
    for part, folder, measure in (("xrays", options.xrays, _xrays), ("text", options.text, _text)):
        if folder.is_dir():
            figures[part] = _shown(part, measure(folder, size))
        else:
            print(f"{part}: left out, as there is no folder {folder}; name one with --{part}")
    print(f"slope in k: {figures['slope_in_k']}; a small call: {figures['small_call_ms']} ms")
    print(write_results("learner", options, figures))


def _against_k(probes: FashionProbes, size: Size) -> Trials:
    for k in size.slope_sources:
        populations = (probes.problem(target, k) for target in size.targets)
        yield {"k": k, "units": size.units}, compare(populations, size.units, size.seeds)


def _slope(rows: Rows, rule: str) -> float:
    """Of the log of the mean excess loss against log k, by least squares."""
    points = np.log([(row["k"], row[rule]["excess"]) for row in rows if row["k"] >= _LEAST_K_OF_SLOPE])
    return round(float(np.polyfit(points[:, 0], points[:, 1], 1)[0]), 3)


def _labels(probes: FashionProbes, size: Size) -> Trials:
    cases: list[tuple[JudgedOn, int]] = [("sample", units) for units in size.label_units]
    cases += [("population", _FEW_UNITS), ("population", size.units)]
    for k, (judged_on, units) in itertools.product(size.label_sources, cases):
        populations = (probes.problem(target, k) for target in size.targets)
        figures = compare(populations, units, size.seeds, judged_on=judged_on)
        yield {"k": k, "units": units, "judged_on": judged_on}, figures


def _robustness(probes: FashionProbes, size: Size) -> Trials:
    miscounted = {
        "half_the_count": adaptive(0.5),
        "twice_the_count": adaptive(2),
        "noisy_count": adaptive(None),
    }
    kinds: dict[str, dict[str, float]] = {
        "plain": {},
        "overconfident": {"sharpness": 3},
        "timid": {"sharpness": 0.2},
        "rare": {"prevalence": 0.025},
    }
    for kind, units in itertools.product(kinds, (_FEW_UNITS, size.units)):
        populations = (probes.problem(target, 32, **kinds[kind]) for target in size.targets)
        figures = compare(populations, units, size.seeds, miscounted if kind == "plain" else BOTH_RULES)
        yield {"problem": kind, "k": 32, "units": units}, figures


def _xrays(folder: Path, size: Size) -> Trials:
    """Judged on all patients, since a few hundred hold hardly a case of the rarest findings."""
    for start, population in xray_problems(folder, size.records_per_file).items():
        for units in size.patients:
            figures = compare([population] * size.draws, units, size.seeds, judged_on="population")
            yield {"start": start, "units": units}, figures


def _text(folder: Path, size: Size) -> Trials:
    corpus = MailCorpus(folder, size.chunks_per_set, size.records_per_file)
    for k, numbers_of_users in size.users_by_clusters:
        everyone = corpus.problem(k, seed=0)
        cases = [("random", everyone, units) for units in numbers_of_users]
        for users, population, units in [*cases, ("busiest", everyone.busiest(150), 150)]:
            figures = compare([population] * size.draws, units, size.seeds)
            yield {"k": k, "units": units, "users": users}, figures


def _small_call_ms(probes: FashionProbes) -> float:
    """The median processor time of a call with 200 units and 4 sources."""
    log_likelihoods = probes.problem(TARGETS[0], 4).log_likelihoods[:200, 0]
    times = []
    for _ in range(51):
        start = time.process_time()
        learn_mixture(log_likelihoods, epsilon=EPSILON, delta=DELTA)
        times.append(time.process_time() - start)
    return round(1000 * float(np.median(times)), 1)


def _shown(title: str, results: Trials) -> Rows:
    rows = []
    for setting, figures in results:
        where = ", ".join(f"{name} {value}" for name, value in setting.items())
        leftovers = ", ".join(
            f"{name} {one['leftover']:.3f}" for name, one in figures.items() if name != "prior"
        )
        print(f"{title} ({where}): leftover {leftovers}", flush=True)
        rows.append(setting | figures)
    return rows
