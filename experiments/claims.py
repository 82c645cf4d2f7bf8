"""Each published claim beside our figure, which is read from the results files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from statistics import geometric_mean

from experiments.harness.markdown import interval, plain, signed, table
from experiments.harness.results import MissingRow, Results, find
from experiments.studies.baselines_tables import means_of_runs
from experiments.studies.starts_tables import STARTS

NOT_RUN = "not run"


def _beats_the_baselines(results: Results) -> str:
    means = means_of_runs(results["rows"])
    learned, from_prior, search = (
        interval(find(means, epsilon=1, method=method)["over_uniform"])
        for method in ("learned", "namesake_learned", "search")
    )
    return f"over uniform at ε = 1: {learned}; from the default prior {from_prior}; random search {search}"


def _cardiomegaly(results: Results) -> str:
    uniform, learned, from_prior = (
        find(results["rows"], scope="Cardiomegaly", epsilon=1, method=method)["score"]
        for method in ("uniform", "learned", "namesake_learned")
    )
    return f"{learned / uniform - 1:+.1%}; from the default prior {from_prior / uniform - 1:+.1%}"


def _rare(results: Results) -> str:
    rows = [row for row in results["rows"] if row["method"] == "learned"]
    return "; ".join(f"{interval(row['over_uniform'])} at {row['records']:,} records" for row in rows)


def _price_on_xrays(results: Results) -> str:
    means = means_of_runs(results["rows"])
    learned, from_prior = (
        interval(find(means, epsilon=1, method=method)["over_not_private"])
        for method in ("learned", "namesake_learned")
    )
    return f"{learned}; from the default prior {from_prior}"


def _price_on_fashion(results: Results) -> str:
    row = find(reversed(results["rows"]), method="learned")
    return f"{interval(row['over_not_private'])} at {row['records']:,} records"


def _text(results: Results) -> str:
    def change(arm: str, results: Results) -> str:
        found = find(results["rows"], arm=arm)["change"]
        return interval({part: 100 * value for part, value in found.items()}, 1)

    arms = {"all senders": "learned over clusters", "the 150 busiest": "150 busiest: learned over clusters"}
    found = (f"{who} {_figure(partial(change, arm), results)}" for who, arm in arms.items())
    return f"in per cent, against uniform: {'; '.join(found)}"


def _slope(results: Results) -> str:
    slopes, most = results["slope_in_k"], results["against_k"][-1]["k"]
    return f"{slopes['adaptive']:.2f} up to k = {most}; {slopes['published']:.2f} with the published rule"


def _proxies(results: Results) -> str:
    rows = [row for row in results["rows"] if row["proxy"].isdigit()]
    gains, cosines = [row["over_uniform"]["value"] for row in rows], [row["cosine"] for row in rows]
    above, clear = (sum((row["over_uniform"][part] or 0) > 0 for row in rows) for part in ("value", "low"))
    return (
        f"{above} of {len(rows)} above uniform, {clear} of them clearly "
        f"({signed(min(gains))} to {signed(max(gains))}); cosine at least {min(cosines):.2f}"
    )


def _composition(results: Results) -> str:
    rows = [row for row in results["rows"] if row["composition"] == "sequential" and row["share"] == 0.2]
    row = max((row for row in rows if row["data"] == "xrays"), key=lambda row: row["units"])
    return f"sequential less parallel: {interval(row['over_parallel'])} at {row['units']:,} patients"


def _audit(results: Results) -> str:
    rows = [row for row in results["published"]["rows"] if row["data"].startswith("nih")]
    natural, largest = (
        max(row["bound"] for row in rows if row["canary"].startswith(name)) for name in ("natural", "largest")
    )
    unprotected = max(row["without_noise"] for row in rows)
    return f"per patient: natural {natural:g}; largest gradient {largest:g}; without noise {unprotected:.2f}"


def _starts(results: Results) -> str:
    rows = [row for row in results["heads"] if row["epsilon"] == 1]
    return "; ".join(f"{STARTS[row['start']]} {plain(row['score'])}" for row in rows)


def _contrasts(results: Results) -> str:
    domain, objective = (
        interval(find(results["heads"], start=start, epsilon=1)["over_imagenet"])
        for start in ("xrays", "self_supervised")
    )
    return f"at ε = 1: domain {domain}, objective {objective}"


def _gap(results: Results) -> str:
    def span(epsilon: float | None) -> str:
        rows = [row for row in results["methods"] if (row["method"], row["epsilon"]) == ("full", epsilon)]
        gaps = sorted(row["utilisation_gap"]["value"] for row in rows)
        return " to ".join(dict.fromkeys(map(plain, gaps[:1] + gaps[-1:]))) or NOT_RUN

    return f"full finetuning: {span(None)} without privacy, {span(1)} at ε = 1"


def _speed(results: Results) -> str:
    ratios = [case["ours"]["seconds"] / case["plain"]["seconds"] for case in results["cases"].values()]
    return f"{geometric_mean(ratios):.2f} times for a step ({min(ratios):.2f} to {max(ratios):.2f})"


def _architectures(results: Results) -> str:
    best = max((row for row in results["rows"] if row["epsilon"] is None), key=lambda row: row["score"])[
        "model"
    ]
    low, high, ceiling = (
        plain(find(results["rows"], model=best, epsilon=e)["score"]) for e in (0.29, 7.89, None)
    )
    return f"{low} and {high}, against {ceiling} ({best})"


# The claim, the published figure, our study, and how to read our figure from it.
_CLAIMS: tuple[tuple[str, str, str, Callable[[Results], str]], ...] = (
    (
        "Learning beats uniform and random search [1]",
        "up to +0.037 macro AUROC",
        "baselines",
        _beats_the_baselines,
    ),
    ("... most for a rare finding [1]", "+22.8% on Cardiomegaly at ε = 1", "baselines", _cardiomegaly),
    ("... and so on Fashion-MNIST", "", "rare", _rare),
    ("It is close to mixing without privacy [1]", "within 0.001 and 0.006", "baselines", _price_on_xrays),
    ("... and so on Fashion-MNIST", "", "rare", _price_on_fashion),
    ("It lowers perplexity on Enron [1]", "by 16%, with 148 users", "enron", _text),
    ("The error grows as √k [1]", "slope 0.49 for k ≥ 32", "learner", _slope),
    (
        "Cheap proxies suffice [1]",
        "1 to 6 epochs: all above uniform; stable weights",
        "proxy_budget",
        _proxies,
    ),
    ("Sequential is like parallel [1]", "similar AUROC", "composition", _composition),
    (
        "The learner passes its audit at ε = 1 [1]",
        "per image: natural canary 0; largest gradient at most 0.131; without noise up to 5.60",
        "audits",
        _audit,
    ),
    (
        "The start decides the result [2]",
        "random 0.521; ImageNet 0.668; DINOv3 0.732; X-rays, with DP 0.772; X-rays 0.821",
        "starts",
        _starts,
    ),
    ("The domain outweighs the objective [2]", "by 2.2 to 3.7 times", "starts", _contrasts),
    ("Privacy costs time [2, 4]", "2.1 times, and about 10 times", "speed", _speed),
    ("DP leaves a utilisation gap [3]", "about 0 without privacy; 0.034 to 0.080 at ε ≤ 1", "starts", _gap),
    (
        "Little AUROC is lost [4]",
        "0.83 at ε = 0.29 and 0.87 at 7.89, against 0.90",
        "architectures",
        _architectures,
    ),
)


def claims(studies: Mapping[str, Results]) -> str:
    return table(
        ["Claim", "Published", "Ours", "Study"],
        (
            [claim, published, _figure(read, studies.get(study)), f"`{study}`"]
            for claim, published, study, read in _CLAIMS
        ),
    )


def _figure(read: Callable[[Results], str], results: Results | None) -> str:
    try:
        return NOT_RUN if results is None else read(results)
    except MissingRow:
        return NOT_RUN
