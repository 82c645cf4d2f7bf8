"""What a released model makes of new files. A table's model needs no torch for that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mixmin.config.names import COLUMNS_BESIDE
from mixmin.config.schema import Config
from mixmin.config.sections import Compute
from mixmin.migration import read_description
from mixmin.models.table_predict import Applied, apply_table, load_table
from mixmin.models.table_release import activate
from mixmin.runs.folder import STATEMENT
from mixmin.storage import free_name, read_json

Prediction = dict[str, str | float]
_USUAL_IDS = ("id",)


def predict(
    folder: Path, inputs: Sequence[str], config: Config | None, keep: Sequence[str] = ()
) -> Iterator[Prediction]:
    """For each record in these files, or each of these prompts. The columns in `keep` come last, after a
    table's ids."""
    description = read_description(folder)
    if description["task"] == "causal_lm":
        from mixmin.tasks.objectives.next_token.predict import continue_prompts

        yield from continue_prompts(folder, inputs, _ranks(config))
        return
    names = prediction_names(description)
    for outputs, locations, kept in _applied(folder, description, inputs, config, keep):
        for at, values in enumerate(activate(outputs, description).tolist()):
            row: Prediction = {
                free_name("input", names): locations[at],
                **dict(zip(names, values, strict=True)),
            }
            yield row | {free_name(name, row): own[at] if at < len(own) else "" for name, own in kept.items()}


def prediction_names(description: Mapping[str, Any]) -> list[str]:
    return [f"risk at {time:g}" for time in description.get("horizons", ())] or list(description["classes"])


def _applied(
    folder: Path,
    description: Mapping[str, Any],
    paths: Sequence[str],
    config: Config | None,
    keep: Sequence[str],
) -> Iterator[Applied]:
    if description["modality"] == "table":
        model = load_table(lambda name: (folder / name).read_bytes(), config.model.name if config else None)
        stated = read_json(folder / STATEMENT) if (folder / STATEMENT).exists() else {}
        unit = [one["unit"] for one in (stated, *stated.get("starts_from", ())) if "unit" in one]
        for path in paths:
            yield apply_table(model, str(Path(path).absolute()), keep, [*unit, *_USUAL_IDS])
        return
    from mixmin.tasks import modality_named
    from mixmin.tasks.supervised.predict import apply_to_files

    modality, beside = modality_named(description["modality"]), folder / COLUMNS_BESIDE
    if not beside.exists():
        yield from apply_to_files(modality, folder, paths, config, _ranks(config), keep)
        return
    import pandas as pd

    model = load_table(lambda name: (beside / name).read_bytes())
    names = [column["name"] for column in model.columns]
    for own in apply_to_files(
        modality, folder, paths, config, _ranks(config), [*dict.fromkeys([*keep, *names])]
    ):
        outputs = own.outputs + apply_table(model, pd.DataFrame(own.kept)).outputs
        yield Applied(outputs, own.locations, {name: own.kept[name] for name in keep})


def _ranks(config: Config | None) -> Any:
    from mixmin.training.ranks import Ranks

    return Ranks.join(config.compute if config else Compute())
