"""Holds the advice of `mixmin check` against measurements at ε = 1.

`progress` compares its forecast with what the learner does. `composition` compares what it recommends with
the test AUROC of each choice in the composition study, whose results file it reads.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from experiments.harness.datasets.fashion import add_fashion_option, choose_sources
from experiments.harness.learner_problems import FashionProbes, MailCorpus, Problem, xray_problems
from experiments.harness.learner_trials import DELTA, EPSILON, adaptive, compare
from experiments.harness.paired import difference, rounded
from experiments.harness.results import RESULTS, Row, study_parser, write_results
from experiments.studies.learner import TARGETS
from mixmin.advice import advise, expected_progress
from mixmin.config.schema import Config
from mixmin.data.sources import Sources
from mixmin.privacy.accounting import budget_mu

_UNITS = (30, 100, 300, 1000, 2000)
_SEEDS = 5
_DEFAULT = ("parallel", 0.2)


def main(argv: list[str]) -> None:
    parser = study_parser("advice", __doc__)
    add_fashion_option(parser)
    parser.add_argument("--xrays", type=Path, help="the folder with the X-rays' tables")
    parser.add_argument("--text", type=Path, help="the folder with mail and public text")
    parser.add_argument("--composition", type=Path, default=RESULTS / "composition.json", metavar="FILE")
    options = parser.parse_args(argv)
    studied = json.loads(options.composition.read_bytes())["rows"] if options.composition.is_file() else []
    if not studied:
        print(
            f"composition: left out, until `python -m experiments composition` writes {options.composition}"
        )
    choices = [
        _choice([*rows]) for _, rows in itertools.groupby(studied, lambda row: (row["data"], row["units"]))
    ]
    forecasts = [
        _forecast(name, problems, informed, units, 1 if options.quick else _SEEDS)
        for name, problems, informed in _problems(options.fashion, options.xrays, options.text, options.quick)
        for units in (_UNITS[1:2] if options.quick else _UNITS)
    ]
    for row in (*forecasts, *choices):
        print(row)
    figures = {
        "command": "python -m experiments advice --xrays FOLDER --text FOLDER",
        "mean_error": rounded(np.mean([abs(row["forecast"] - row["measured"]) for row in forecasts])),
        "same_verdict": sum((row["forecast"] >= 0.5) == (row["measured"] >= 0.5) for row in forecasts),
        "progress": forecasts,
        "composition": choices,
    }
    print(write_results("advice", options, figures))


def _problems(
    fashion: Path, xrays: Path | None, text: Path | None, quick: bool
) -> Iterator[tuple[str, list[Problem], bool]]:
    """Each with whether its prior is informed. The curves were fitted on other targets and clusterings."""
    probes = FashionProbes(fashion, choose_sources(14 if quick else 128, TARGETS, seed=0))
    targets = TARGETS[3:4] if quick else TARGETS[3:6]
    yield (
        "Fashion-MNIST, 14 sources, 2.5% positive",
        [probes.problem(one, 14, prevalence=0.025) for one in targets],
        False,
    )
    for count in () if quick else (32, 128):
        yield f"Fashion-MNIST, {count} sources", [probes.problem(one, count) for one in targets], False
    if xrays:
        for prior, whole in xray_problems(xrays).items():
            each = [
                Problem(whole.log_likelihoods[:, [row]], whole.units, whole.prior[[row]])
                for row in (2, 8, 12)
            ]
            yield f"X-rays, 14 findings, {prior} prior", [whole], prior != "uniform"
            yield f"X-rays, one finding, {prior} prior", each, prior != "uniform"
    if text:
        mail = MailCorpus(text, chunks_per_set=1000, max_emails=16_000)
        for count in (32, 256):
            yield f"mail, {count} clusters", [mail.problem(count, seed=1)], False


def _forecast(name: str, problems: list[Problem], informed: bool, units: int, seeds: int) -> Row:
    """Judged on at most 2,000 units of the population, of which the learner sees `units`."""
    populations, first = [problem.draw(max(_UNITS), seed=0) for problem in problems], problems[0]
    assert populations[0].num_units >= units
    measured = compare(populations, units, seeds, {"ours": adaptive()}, judged_on="population")["ours"]
    noise_level = 1 / (budget_mu(EPSILON, DELTA) * units)
    forecast = expected_progress(noise_level, first.prior.size, first.likelihood, informed=informed)
    return {
        "problem": name,
        "units": units,
        "forecast": rounded(forecast),
        "measured": rounded(1 - measured["leftover"]),
    }


def _choice(rows: list[Row]) -> Row:
    """The studied choice nearest to the advice, against the best one, the default and not learning."""
    first, scored = rows[0], {(row["composition"], row["share"]): row for row in rows}
    names = [str(index) for index in range(first["sources"])]
    sources = Sources.unsized(
        ["output"] * first["outputs"], names, np.ones((first["outputs"], len(names)), np.bool_)
    )
    advice = advise(_config(), sources, "label", first["units"])
    best, uniform = max(scored, key=lambda key: scored[key]["score"]), ("uniform", 0.0)
    offered = [key for key in scored if key[0] == advice.best.composition]
    nearest = (
        min(offered, key=lambda key: abs(np.log(key[1] / advice.best.share)))
        if advice.is_learnable
        else uniform
    )
    others = {"best": best, "default": _DEFAULT, "uniform": uniform}
    return {
        "data": first["data"],
        "units": first["units"],
        "advised": (advice.best.composition, advice.best.share) if advice.is_learnable else uniform,
        "nearest_studied": nearest,
        "best_studied": best,
        "score": scored[nearest]["score"],
        **{
            f"over_{name}": difference(scored[nearest]["by_seed"], scored[key]["by_seed"])
            for name, key in others.items()
        },
    }


def _config() -> Config:
    """The advice reads the budget, the uniform prior, and that every unit is a training unit."""
    return Config.model_validate(
        {
            "task": "binary",
            "output": "unused",
            "private": {"name": "unused", "path": "unused", "classes": ["unused"]},
            "public": {"unused": {"path": "unused"}},
            "privacy": {"epsilon": EPSILON, "delta": DELTA},
            "split": {"test": 0},
            "model": {"name": "unused"},
        }
    )
