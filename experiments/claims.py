"""Each published claim beside our figure, which is read from the results files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from statistics import geometric_mean

from experiments.benchmarks.speed_tables import ratio
from experiments.harness.markdown import interval, table
from experiments.harness.results import Results, find
from experiments.league.head_arms import NOT_LEARNED
from experiments.league.table import lead

NOT_RUN = "not run"

Studies = Mapping[str, Results]
"""By the name of the results file. The league's rows are among them."""


def _over_the_baseline(studies: Studies) -> str:
    row = studies["xrays-hidden"]
    return (
        f"{interval(lead(row, 'uniform_opacus'))} with the labels' names hidden; "
        f"{interval(lead(row, NOT_LEARNED))} over our own finetuning of the uniform mixture"
    )


def _rare(studies: Studies) -> str:
    return f"{interval(lead(studies['fashion-rare'], 'uniform_opacus'))} on Fashion-MNIST, 2.5% positive"


def _text(studies: Studies) -> str:
    change = find(studies["enron"]["rows"], arm="150 busiest: learned over tokens")["change"]
    return f"{interval({part: 100 * value for part, value in change.items()}, 1)} per cent, with 150 senders"


def _slope(studies: Studies) -> str:
    slopes, most = studies["learner"]["slope_in_k"], studies["learner"]["against_k"][-1]["k"]
    return f"{slopes['adaptive']:.2f} up to k = {most}; {slopes['published']:.2f} with plain DP-SGD"


def _audit(studies: Studies) -> str:
    rows = [row for row in studies["audits"]["xrays"]["rows"] if row["view"] == "weights alone"]
    natural, largest = (find(rows, canary=name) for name in ("natural", "largest gradient"))
    return f"{natural['bound']:g} and {largest['bound']:g}; {largest['without_noise']:.2f} without noise"


def _speed(studies: Studies) -> str:
    cases = studies["speed"]["cases"].values()
    ratios = [ratio(case, "step") for case in cases if case["plain"]["step"]]
    return f"{geometric_mean(ratios):.2f} times for a step ({min(ratios):.2f} to {max(ratios):.2f})"


# The claim, the published figure, our command, and how to read our figure.
_CLAIMS: tuple[tuple[str, str, str, Callable[[Studies], str]], ...] = (
    (
        "Learning beats uniform pretraining on X-rays",
        "up to +0.037 macro AUROC",
        "league",
        _over_the_baseline,
    ),
    ("It gains most for a rare label", "+22.8% on Cardiomegaly", "league", _rare),
    ("It lowers perplexity on Enron", "−16 per cent, with 148 users", "enron", _text),
    ("The error grows as √k, for k sources", "a log-log slope of 0.49", "learner", _slope),
    (
        "The learner passes its audit at ε = 1",
        "natural canary 0, largest gradient 0.131; 5.60 without noise",
        "audits",
        _audit,
    ),
    ("Privacy costs time", "2.1 times, and about 10 times", "speed", _speed),
)


def claims(studies: Studies) -> str:
    rows = ([claim, theirs, _figure(read, studies), f"`{name}`"] for claim, theirs, name, read in _CLAIMS)
    return table(["Claim", "Published", "Ours", "Command"], (row for row in rows if NOT_RUN not in row))


def _figure(read: Callable[[Studies], str], studies: Studies) -> str:
    try:
        return read(studies)
    except LookupError:
        return NOT_RUN
