"""The figures of `speed` as Markdown, for the terminal and for docs/speed.md."""

import json
from statistics import geometric_mean, median
from typing import Any

from experiments.harness.results import RESULTS, ROOT, Results

DOCS = ROOT / "docs" / "speed.md"
_START, _END = "<!-- figures: start -->\n", "<!-- figures: end -->\n"
_OPACUS = {"opacus_hooks": "Opacus hooks", "opacus_ghost": "Opacus ghost"}


def ratio(case: dict[str, Any], work: str, method: str = "ours") -> float:
    """The median over the turns, each beside the plain one before it, since a machine's speed drifts."""
    ours, plain = case[method][work], case["plain"][work]
    if len(ours) < len(plain):
        return float(median(ours) / median(plain))
    return float(median(own / other for own, other in zip(ours, plain, strict=True)))


def _rows(header: list[str], rows: list[list[str]]) -> list[str]:
    return [*(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), ""]


def _cost(case: dict[str, Any], method: str) -> str:
    if method not in case:
        return ""
    if "fails" in case[method]:
        return "cannot run"
    return f"{ratio(case, 'step', method):.2f} ({case[method]['peak_mib'] / case['plain']['peak_mib']:.1f})"


def _table(results: Results) -> list[str]:
    cases, machine, threads = results["cases"], results["machine"], results["threads"]
    models = {name: case for name, case in cases.items() if case["plain"]["step"]}
    others = [method for method in _OPACUS if any(method in case for case in models.values())]
    methods = ["ours", *others]

    def row(name: str, case: dict[str, Any]) -> list[str]:
        steps = [_cost(case, method) if name in models else "" for method in methods]
        return [name, f"{1000 * median(case['plain']['call']):,.0f} ms", f"{ratio(case, 'call'):.2f}", *steps]

    rows = [row(*pair) for pair in models.items()]
    if models:
        means = [geometric_mean(ratio(case, work) for case in models.values()) for work in ("call", "step")]
        rows.append(["geometric mean", "", *(f"**{mean:.2f}**" for mean in means), *[""] * len(others)])
    rows += [row(name, case) for name, case in cases.items() if name not in models]
    if "--device cuda" in results["command"]:
        title = f"{results['device']} in bf16, torch {machine['torch']}"
    else:
        clock = "one thread, by CPU time" if threads == 1 else f"{threads} threads, by the clock"
        title = f"{machine['cpu']} with {results['device']}, torch {machine['torch']}; {clock}"
    header = ["Case", "Plain call", "Our call", "Our step", *(_OPACUS[method] for method in others)]
    return [f"{title}. A step has {results['physical_batches']} physical batches.", "", *_rows(header, rows)]


def tables(runs: list[Results]) -> str:
    return "\n".join(line for results in runs for line in _table(results))


def stored() -> list[Results]:
    return [json.loads(path.read_bytes()) for path in sorted(RESULTS.glob("speed*.json"))]


def update_docs() -> None:
    before, _, rest = DOCS.read_text(encoding="utf-8").partition(_START)
    DOCS.write_text(before + _START + tables(stored()) + _END + rest.partition(_END)[2], encoding="utf-8")
