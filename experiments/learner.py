"""How close the private weights come to the exact optimum at ε = 1: on Fashion-MNIST, X-rays and mail.

Leftover is the excess loss of the learned weights over that of the prior: 0 is optimal, and 1 gains nothing.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from experiments.fashion import Classes, add_fashion_option, choose_sources
from experiments.learner_problems import FashionProbes, MailCorpus, Problem, xray_problems
from experiments.learner_trials import BOTH_RULES, DELTA, EPSILON, Figures, Yardstick, adaptive, compare
from experiments.results import study_parser, write_results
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

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Size:
    targets: tuple[Classes, ...] = TARGETS
    seeds: int = 3
    draws: int = 5
    label_sources: tuple[int, ...] = (14, 32, 64)
    label_units: tuple[int, ...] = (30, 300, 2000, 8000)
    slope_sources: tuple[int, ...] = (16, 32, 64, 128, 256, 512)
    units: int = 2000
    patients: tuple[int, ...] = (100, 400, 1000, 2000)
    chunks_per_set: int = 4000
    clusters_and_users: tuple[tuple[int, int], ...] = (
        (100, 30),
        (100, 150),
        (100, 1500),
        (512, 150),
        (512, 1500),
        (1024, 1500),
    )


_QUICK = Size(TARGETS[:1], 1, 1, (14,), (30, 300), (32, 40), 300, (100,), 100, ((8, 150),))


def main(argv: list[str]) -> None:
    parser = study_parser("learner", __doc__)
    add_fashion_option(parser)
    parser.add_argument(
        "--xrays", type=Path, help="a folder of X-rays (see docs/learner.md), to add that part"
    )
    parser.add_argument("--text", type=Path, help="a folder of texts (see docs/learner.md), to add that part")
    options = parser.parse_args(argv)
    for folder in (options.fashion, options.xrays, options.text):
        if folder and not folder.is_dir():
            parser.error(f"there is no folder {folder}")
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
    if options.xrays:
        figures["xrays"] = _shown("xrays", _xrays(options.xrays, size))
    if options.text:
        figures["text"] = _shown("text", _text(options.text, size))
    print(f"slope in k: {figures['slope_in_k']}; a small call: {figures['small_call_ms']} ms")
    print(write_results("learner", options, figures))


def _against_k(probes: FashionProbes, size: Size) -> Iterable[tuple[dict[str, Any], Figures]]:
    for k in size.slope_sources:
        problems = _draw_from_each((probes.problem(target, k) for target in size.targets), size.units)
        yield {"k": k, "units": size.units}, compare(problems, size.seeds)


def _slope(rows: Rows, rule: str) -> float:
    """Of the log of the mean excess loss against log k, by least squares."""
    points = np.log([(row["k"], row[rule]["excess"]) for row in rows if row["k"] >= _LEAST_K_OF_SLOPE])
    return round(float(np.polyfit(points[:, 0], points[:, 1], 1)[0]), 3)


def _labels(probes: FashionProbes, size: Size) -> Iterable[tuple[dict[str, Any], Figures]]:
    for k in size.label_sources:
        populations = [probes.problem(target, k) for target in size.targets]
        for units in size.label_units:
            yield {"k": k, "units": units}, compare(_draw_from_each(populations, units), size.seeds)


def _robustness(probes: FashionProbes, size: Size) -> Iterable[tuple[dict[str, Any], Figures]]:
    k, plain = 32, BOTH_RULES
    told_wrong = {
        "half_the_count": adaptive(0.5),
        "twice_the_count": adaptive(2),
        "noisy_count": adaptive(None),
    }
    kinds = {
        "calibrated": ([probes.problem(target, k) for target in size.targets], {**plain, **told_wrong}),
        "overconfident": ([probes.problem(target, k, sharpness=3) for target in size.targets], plain),
        "timid": ([probes.problem(target, k, sharpness=0.2) for target in size.targets], plain),
        "rare": ([probes.problem(target, k, prevalence=0.025) for target in size.targets], plain),
    }
    for kind, (populations, learners) in kinds.items():
        for units in (30, size.units):
            problems = _draw_from_each(populations, units)
            yield {"problem": kind, "k": k, "units": units}, compare(problems, size.seeds, learners)


def _xrays(folder: Path, size: Size) -> Iterable[tuple[dict[str, Any], Figures]]:
    """Judged on all patients, since a few hundred hold hardly a case of the rarest findings."""
    for prior, population in xray_problems(folder).items():
        judge = Yardstick(population)
        for units in size.patients:
            problems = _draw_from_each([population] * size.draws, units)
            yield {"start": prior, "units": units}, compare(problems, size.seeds, judge=judge)


def _text(folder: Path, size: Size) -> Iterable[tuple[dict[str, Any], Figures]]:
    corpus = MailCorpus(folder, size.chunks_per_set)
    populations = {k: corpus.problem(k, seed=0) for k in dict(size.clusters_and_users)}
    for k, units in size.clusters_and_users:
        # The exact optimum takes long for many sources, so they get one draw of the users.
        problems = _draw_from_each([populations[k]] * (size.draws if k <= 100 else 1), units)
        yield {"k": k, "units": units, "users": "random"}, compare(problems, size.seeds)
    k = min(populations)
    yield {"k": k, "units": 150, "users": "busiest"}, compare([populations[k].busiest(150)], size.seeds)


def _draw_from_each(populations: Iterable[Problem], num_units: int) -> Iterable[Problem]:
    return (population.draw(num_units, seed) for seed, population in enumerate(populations))


def _small_call_ms(probes: FashionProbes) -> float:
    """The median processor time of a call with 200 units and 4 sources."""
    cells = probes.problem(TARGETS[0], 4).cells[:200, 0]
    times = []
    for _ in range(51):
        start = time.process_time()
        learn_mixture(cells, epsilon=EPSILON, delta=DELTA)
        times.append(time.process_time() - start)
    return round(1000 * float(np.median(times)), 1)


def _shown(title: str, results: Iterable[tuple[dict[str, Any], Figures]]) -> Rows:
    rows = []
    for setting, figures in results:
        where = ", ".join(f"{name} {value}" for name, value in setting.items())
        leftovers = ", ".join(
            f"{name} {one['leftover']:.3f}" for name, one in figures.items() if name != "prior"
        )
        print(f"{title} ({where}): leftover {leftovers}", flush=True)
        rows.append(setting | figures)
    return rows
