"""The stored rows as Markdown."""

from __future__ import annotations

from collections.abc import Sequence

from experiments.harness.markdown import MISSING, interval, plain, table
from experiments.harness.paired import Interval, difference, mean
from experiments.harness.results import Results
from experiments.league.row import COLUMNS, RIVALS


def lead(row: Results, arm: str, ours: str = "mixmin") -> Interval:
    """How much better `ours` is than `arm`, with a paired 95% interval."""
    pair = row["scores"][ours], row["scores"][arm]
    return difference(*(pair[::-1] if row["lower_is_better"] else pair))


def columns_of(rows: Sequence[Results]) -> list[str]:
    return [column for column in COLUMNS if any(column in row["scores"] for row in rows)]


def league_table(rows: Sequence[Results]) -> str:
    columns = columns_of(rows)

    def line(row: Results) -> list[str]:
        scores = [plain(mean(row["scores"].get(column, []))) for column in columns]
        leads = _least_lead(row, ["parallel"]), _least_lead(row, ["opacus"]), _least_lead(row)
        return [f"{row['title']} ({row['metric']})", *scores, *leads, str(len(row["seeds"]))]

    header = [
        "Task",
        *(COLUMNS[column] for column in columns),
        "Lead over parallel",
        "Lead over Opacus",
        "Lead over the best rival",
        "Seeds",
    ]
    return table(header, map(line, rows))


def further_arms(rows: Sequence[Results]) -> str:
    lines = (
        [row["title"], arm, plain(mean(scores)), _least_lead(row, [arm])]
        for row in rows
        for arm, scores in row["scores"].items()
        if arm not in COLUMNS
    )
    return table(["Task", "Arm", "Score", "mixmin's lead"], lines)


def _least_lead(row: Results, arms: Sequence[str] = RIVALS) -> str:
    leads = [lead(row, arm) for arm in arms if {arm, "mixmin"} <= row["scores"].keys()]
    return interval(min(leads, key=lambda found: found["value"] or 0)) if leads else MISSING
