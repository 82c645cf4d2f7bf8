"""The figures of `speed` as Markdown, for the terminal and for docs/speed.md."""

from statistics import geometric_mean, median
from typing import Any

from experiments.harness.results import ROOT

DOCS = ROOT / "docs" / "speed.md"
_START, _END = "<!-- figures: start -->\n", "<!-- figures: end -->\n"
_PRIVATE = {"ours": "mixmin", "opacus_hooks": "Opacus hooks", "opacus_ghost": "Opacus ghost"}


def _table(cases: dict[str, Any], title: str, figure: str, plain_format: str) -> list[str]:
    rows = [[title, "plain", *_PRIVATE.values()], ["---"] * (2 + len(_PRIVATE))]
    for name, case in cases.items():
        plain = case["plain"][figure]
        ratios = [f"{case[m][figure] / plain:.2f}×" if figure in case[m] else "cannot run" for m in _PRIVATE]
        rows.append([name, plain_format.format(plain), *ratios])
    mean = geometric_mean(case["ours"][figure] / case["plain"][figure] for case in cases.values())
    rows.append(["geometric mean", "", f"**{mean:.2f}×**", "", ""])
    return [*(f"| {' | '.join(row)} |" for row in rows), ""]


def tables(results: dict[str, Any]) -> str:
    cases, machine, growth, head = (results[key] for key in ("cases", "machine", "growth", "head_only"))
    threads = results["threads"]
    clock = "CPU time of one thread" if threads == 1 else f"time on the clock with {threads} threads"
    busy = any(sum(case["plain"]["clock"]) > 1.25 * sum(case["plain"]["cpu"]) for case in cases.values())
    lines = [
        f"{machine['cpu']}, {machine['cores']} cores, torch {machine['torch']}; {clock}, the median of "
        f"{results['repeats']} steps (1 for Opacus)."
        + " Other jobs were using the cores, so the times are rough."
        * busy,
        "",
        *_table(cases, f"Step of {results['logical_batch']} records", "seconds", "{:.2f} s"),
        *_table(cases, "Peak memory", "peak_mib", "{:.0f} MiB"),
    ]
    peaks = ", ".join(f"{peak:.0f} MiB at {size}" for size, peak in growth["peak_mib"].items())
    lines.append(f"- Peak memory of {growth['case']} by logical batch: {peaks}.")
    for name, case in cases.items():
        if "ours_from_disk" in case:
            disk, memory = (median(case[method]["clock"]) for method in ("ours_from_disk", "ours"))
            lines.append(
                f"- A step of {name} takes {disk:.2f} s on the clock with its images read from disk, "
                f"and {memory:.2f} s with them in memory."
            )
    lines.append(
        f"- `clipped_gradient_sum` on one linear layer, with {head['records']:,} records in {head['units']} "
        f"uneven units, takes {1000 * head['seconds']:.1f} ms a call."
    )
    return "\n".join(lines) + "\n"


def update_docs(results: dict[str, Any]) -> None:
    before, _, rest = DOCS.read_text(encoding="utf-8").partition(_START)
    DOCS.write_text(before + _START + tables(results) + _END + rest.partition(_END)[2], encoding="utf-8")
