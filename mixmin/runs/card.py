"""privacy.json and the model card."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import yaml

import mixmin
from mixmin.config.names import public_name
from mixmin.evaluation.wording import METRIC_NAMES, with_range
from mixmin.privacy.ledger import Charge
from mixmin.privacy.statement import Statement
from mixmin.runs.account import Account, inherited_by
from mixmin.runs.folder import CARD, METRICS, MODEL, STATEMENT, WEIGHTS
from mixmin.storage import read_json, write_json

_LISTED_SOURCES = 5


def statement_of(account: Account, charges: Sequence[Charge]) -> Statement:
    config = account.run.config
    total = account.run.ranks.from_leader(lambda: account.ledger.total(account.terms.data_set))
    return Statement(
        config.privacy.epsilon,
        config.privacy.delta,
        account.terms.unit,
        tuple(query for charge in charges for query in charge.queries),
        all_runs=total if account.is_private else None,
        not_private_because=config.not_private_because,
        inherited=inherited_by(account.run, account.run.start_lineage),
    )


def release_statement(account: Account, statement: Statement) -> None:
    """Before the results that it covers are published, so that the release never holds more than it
    states."""

    def write() -> None:
        with account.run.folder.writing(STATEMENT) as partial:
            write_json(partial, statement.as_json())

    account.run.ranks.from_leader(write)


def release_card(account: Account, statement: Statement) -> None:
    def write() -> None:
        with account.run.folder.writing(CARD) as partial:
            partial.write_text(_card(account, statement), encoding="utf-8")

    account.run.ranks.from_leader(write)


def _card(account: Account, statement: Statement) -> str:
    config, release = account.run.config, account.run.folder.release
    front: dict[str, object] = {
        "tags": ["mixmin", "differential-privacy" if account.is_private else "not-private"]
    }
    base = public_name(config.model.name)
    if config.model.pretrained and "/" in base:
        front["base_model"] = base.rpartition(":")[2]
    title, sections = "Mixture weights for pretraining", []
    if (release / MODEL).exists():
        library, code = account.run.task.model_card(release / MODEL)
        front |= library
        title = f"A {config.task} model"
        sections += [
            f"It starts from {_plain(base)} ({'with' if config.model.pretrained else 'without'} its "
            "weights), was pretrained on the public mixture below, and was finetuned on private data. "
            "`backbone/` is the model before finetuning.",
            f"## Use\n\n```python\n{code}\n```",
        ]
    if (release / METRICS).exists():
        sections.append(f"## Test metrics\n\n{_metrics_table(release / METRICS)}")
    sections += [
        f"## Privacy\n\n{statement.as_markdown()}",
        f"## Public mixture\n\n{_weights_table(release / WEIGHTS)}",
    ]
    heading = f"# {title}\n\n{statement.headline()} Made with mixmin {mixmin.__version__}."
    return "\n\n".join([f"---\n{yaml.safe_dump(front)}---", heading, *sections]) + "\n"


def _weights_table(path: Path) -> str:
    content = read_json(path)
    lines = [
        f"The weights are {content['method']}; `{WEIGHTS}` has them all.",
        "",
        "| Output | Largest weights |",
        "| --- | --- |",
    ]
    for output, row in content["weights"].items():
        largest = sorted(row, key=row.get, reverse=True)[:_LISTED_SOURCES]
        lines.append(
            f"| {_plain(output)} | {', '.join(f'{_plain(name)} {row[name]:.2f}' for name in largest)} |"
        )
    return "\n".join(lines)


def _metrics_table(path: Path) -> str:
    content = read_json(path)
    rows = {METRIC_NAMES[name].overall: found for name, found in content["metrics"].items()}
    rows |= {
        f"AUROC, {_plain(name)}": own["metrics"]["auroc"] for name, own in content.get("classes", {}).items()
    }
    return "\n".join(
        [
            "These come from noisy sums over the test units, each of which counts about the same. What the "
            f"noise drowns is undefined, and is left out of a mean. `{METRICS}` has the noisy sums.",
            "",
            "| Metric | Value (95% interval) |",
            "| --- | --- |",
            *(f"| {name} | {with_range(found)} |" for name, found in rows.items()),
        ]
    )


def _plain(name: str) -> str:
    """Names come from users' files, and must stay text."""
    escaped = re.sub(r"([\\`*\[\]|~$]|\b_|_\b)", r"\\\1", " ".join(name.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
