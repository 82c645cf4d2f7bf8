"""The model card."""

from __future__ import annotations

import re
from pathlib import Path

import yaml

import mixmin
from mixmin.config.in_memory import InMemory
from mixmin.config.names import COLUMNS_BESIDE, DESCRIPTION, names_code, public_name
from mixmin.data.units import unit_in_words
from mixmin.evaluation.wording import title_of, with_range
from mixmin.migration import read_metrics
from mixmin.models.table_release import layout, read_weights
from mixmin.privacy.statement import Statement
from mixmin.runs.folder import METRICS, WEIGHTS
from mixmin.runs.run import Run
from mixmin.storage import read_json

WITHDRAWAL = (
    "Any ids on a list of withdrawals were left out of the data; that does not change earlier models or "
    "metrics, nor a model or mixture weights that this one started from."
)
_LISTED_SOURCES, _LISTED_CATEGORIES = 5, 12


def card(run: Run, statement: Statement) -> str:
    config, release = run.config, run.folder.release
    front: dict[str, object] = {
        "tags": ["mixmin", "not-private" if statement.not_private_because else "differential-privacy"]
    }
    title, sections = "Mixture weights for pretraining", []
    if run.model.exists():
        library, code = run.task.model_card(run.model)
        front |= library
        if run.initial.has_weights and "/" in (base := public_name(config.model.name)):
            front["base_model"] = base.rpartition(":")[2].partition("@")[0]
        title = f"A {config.task} model"
        sections += [_training(run), f"## Use\n\n```python\n{code}\n```", *_inputs(run.model)]
    if (release / METRICS).exists():
        sections.append(f"## Test metrics\n\n{_metrics_table(release / METRICS)}")
    person = as_text(config.private.unit_name or unit_in_words(statement.unit))
    sections.append(
        f"## Privacy\n\n{statement.as_markdown(as_text).replace('whether one unit', f'whether one {person}')}"
    )
    if config.private.exclude:
        sections.append(WITHDRAWAL)
    if config.has_sources:
        sections.append(f"## Public mixture\n\n{_weights_table(release / WEIGHTS)}")
    heading = f"# {title}\n\n{statement.headline(as_text)} Made with mixmin {mixmin.__version__}."
    return "\n\n".join([f"---\n{yaml.safe_dump(front)}---", heading, *sections]) + "\n"


def _training(run: Run) -> str:
    """The config's `model` and `pretrain` have been held against the backbone."""
    name, pin = run.config.model.name, read_json(run.folder.release / WEIGHTS).get("start")
    if run.initial.has_weights:
        weights = "with its weights" + (f" at commit {as_text(pin['commit'])}" if pin else "")
    else:
        weights = "as that code builds it" if names_code(name) else "with random weights"
        weights = "as it was in memory" if isinstance(name, InMemory) else weights
    pretraining = (
        "pretrained on the public mixture below"
        if run.config.pretrain.steps
        else "joined with the sources below"
        if run.config.has_models
        else "trained no further on public data"
    )
    finetuning = "was finetuned on" if run.config.privacy.epsilon else "was not finetuned on"
    start = f"{as_text(public_name(name))} ({weights}), was {pretraining},"
    return (
        f"It starts from {'the last release,' if run.folder.previous.exists() else start} and {finetuning} "
        "private data. `backbone/` is the model before finetuning."
    )


def _inputs(model: Path) -> list[str]:
    folder = model / COLUMNS_BESIDE if (model / COLUMNS_BESIDE).exists() else model
    if not (columns := read_json(folder / DESCRIPTION).get("columns")):
        return []
    weights = read_weights((folder / "model.safetensors").read_bytes())
    lows, highs, ramps = weights["encoding.lows"], weights["encoding.highs"], layout(columns)[0]
    lines = ["## Input columns", "", "Any cell may be empty.", "", "| Column | Holds |", "| --- | --- |"]
    for at, column in enumerate(columns):
        if names := column.get("categories"):
            more = f" and {len(names) - _LISTED_CATEGORIES} more" * (len(names) > _LISTED_CATEGORIES)
            holds = "; ".join(map(as_text, names[:_LISTED_CATEGORIES])) + more
        elif column["ramps"] and (low := lows[ramps == at].min()) < (high := highs[ramps == at].max()):
            holds = f"a number; the model is flat below {low:.5g} and above {high:.5g}"
            holds += ", which are noisy estimates" * bool(column.get("found"))
        else:
            holds = "anything; the model sees only whether it is filled"
        lines.append(f"| {as_text(column['name'])} | {holds} |")
    return ["\n".join(lines)]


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
            f"| {as_text(output)} | {', '.join(f'{as_text(name)} {row[name]:.2f}' for name in largest)} |"
        )
    return "\n".join(lines)


def _metrics_table(path: Path) -> str:
    content = read_metrics(path)
    rows = {title_of(name, content): found for name, found in content["metrics"].items()}
    by_class = {name: entry["metrics"]["auroc"] for name, entry in content.get("classes", {}).items()}
    rows |= {f"AUROC, {as_text(name)}": auroc for name, auroc in by_class.items() if len(by_class) > 1}
    return "\n".join(
        [
            "These come from noisy sums over the test units, each of which counts about the same. What the "
            f"noise drowns is undefined. `{METRICS}` has the noisy sums.",
            "",
            "| Metric | Value (95% interval) |",
            "| --- | --- |",
            *(f"| {name} | {with_range(found)} |" for name, found in rows.items()),
        ]
    )


def as_text(name: str) -> str:
    """Names come from users' files, and must stay text."""
    escaped = re.sub(r"([\\`*\[\]|~$]|\b_|_\b)", r"\\\1", " ".join(name.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
