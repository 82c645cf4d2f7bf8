"""All that the page shows of a run, read from its folder."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mixmin.data.units import unit_in_words
from mixmin.errors import InputError
from mixmin.evaluation.bootstrap import Estimate
from mixmin.evaluation.measure import Entries
from mixmin.evaluation.stored import read_evaluation
from mixmin.migration import read_metrics
from mixmin.page.attacks import stated_trade_off
from mixmin.privacy.ledger import RECORD
from mixmin.privacy.trade_off import TradeOff
from mixmin.runs.folder import METRICS, MODEL, STATEMENT, WEIGHTS
from mixmin.storage import digest_files, read_json

_PICTURES = {".png": "image/png", ".svg": "image/svg+xml"}


@dataclass(frozen=True)
class EvaluatedRun:
    name: str
    root: Path
    evaluation: Entries
    parts: Estimate
    statement: Entries
    weights: Entries
    published: Entries | None
    audits: dict[str, Entries]
    resources: dict[str, Entries]

    @property
    def headline(self) -> Entries:
        return dict(self.evaluation["metrics"][self.evaluation["headline"]])

    @property
    def trade_off(self) -> TradeOff:
        return stated_trade_off(self.statement)

    @property
    def is_refuted(self) -> bool:
        return any(audit["verdict"] == "violation" for audit in self.audits.values())

    @property
    def is_safe(self) -> bool:
        """Whether what is in its release may be marked as safe to publish."""
        return bool(self.statement["private"]) and not self.is_refuted

    @property
    def unit(self) -> str:
        """What to call one in a sentence."""
        column = self.statement["unit"]
        return str(self.evaluation["run"].get("unit") or unit_in_words(None if column == RECORD else column))

    @property
    def units(self) -> str:
        return self.unit + ("es" if self.unit.endswith("x") else "s")


def read_runs(roots: Sequence[Path]) -> list[EvaluatedRun]:
    """Each is named by as much of its path as tells it from the others."""
    roots = [root.resolve() for root in roots]
    if len(set(roots)) < len(roots):
        raise InputError("a run is named twice; runs side by side each need an output folder of their own")
    depth = 1
    while len({root.parts[-depth:] for root in roots}) < len(roots):
        depth += 1
    return [_read("/".join(root.parts[-depth:]), root) for root in roots]


def _read(name: str, root: Path) -> EvaluatedRun:
    private = root / "private"
    evaluation, parts = read_evaluation(private)
    release = root / evaluation["inputs"]["folder"]
    if not (release / MODEL).exists() or digest_files(release / MODEL) != evaluation["inputs"]["model"]:
        raise InputError(
            f"the model of {root} has changed since it was evaluated; run `mixmin evaluate` again"
        )
    resources = read_json(path) if (path := private / "resources.json").exists() else {}
    return EvaluatedRun(
        name,
        root,
        evaluation,
        parts,
        statement=read_json(release / STATEMENT),
        weights=read_json(release / WEIGHTS),
        published=read_metrics(release / METRICS) if (release / METRICS).exists() else None,
        audits={path.stem: _audit(path) for path in sorted((private / "audits").glob("[!.]*.json"))},
        resources={stage: used for stage, used in resources.items() if stage != "format"},
    )


def _audit(path: Path) -> Entries:
    pictures = (
        f"data:{kind};base64,{base64.b64encode(path.with_suffix(suffix).read_bytes()).decode()}"
        for suffix, kind in _PICTURES.items()
        if path.with_suffix(suffix).exists()
    )
    return read_json(path) | {"picture": next(pictures, None)}
