"""weights.json, and the cap on repeats. Both need public data and released weights only."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mixmin.config.schema import Config
from mixmin.data.records import Records
from mixmin.data.sources import Sources, Weights
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.mixture.caps import cap_weights
from mixmin.mixture.priors import as_table, from_table, starting_weights
from mixmin.runs.folder import WEIGHTS
from mixmin.runs.lineage import Lineage, as_entry, read_lineage
from mixmin.runs.scores import private_records_if_any
from mixmin.runs.stored_config import StoredConfig
from mixmin.runs.unit_ids import note_units
from mixmin.storage import digest, read_json, write_json

if TYPE_CHECKING:
    from mixmin.runs.run import Run
    from mixmin.runs.stage import Stage

Table = dict[str, dict[str, float]]
"""{output: {source: weight}}. The output of a single vector is "all"."""


def write_learned(stage: Stage, table: Table, path: Path, everyone: Records[Any]) -> None:
    """`everyone` holds the records of all partitions."""
    run = stage.run
    _write(path, run.config, table, **as_entry(stage.lineage()), **_pin(run))
    read, known = stage.records.split_ids, everyone.split_ids
    note_units(path.parent, read=read, known=known, data=private_records_if_any(run))


def released_table(run: Run) -> Table:
    return dict(read_json(run.folder.release / WEIGHTS)["weights"])


def pinned_start(config: Config, release: Path) -> Config:
    """The config with the Hub commit that the release's weights name, so that all stages start from it."""
    try:
        pin = read_json(release / WEIGHTS).get("start")
    except InputError:
        return config
    if not pin or pin["name"] != _name_of_start(config):
        return config
    model = {
        "name": config.model.name.partition("@")[0],
        "args": config.model.args | {"revision": pin["commit"]},
    }
    return config.model_copy(update={"model": config.model.model_copy(update=model)})


def _pin(run: Run) -> dict[str, object]:
    commit = run.start.commit
    return {"start": {"name": _name_of_start(run.config), "commit": commit}} if commit else {}


def _name_of_start(config: Config) -> str:
    return digest(config.model.name, config.model.args.get("revision"))


def _write(path: Path, config: Config, table: Table, **further: object) -> None:
    origin = {"private": config.not_private_because is None, "method": config.mixture.method}
    # Weights that cost nothing bind no later stage to their settings.
    kept = StoredConfig.of(config).for_pretraining() if config.mixture.method == "learned" else StoredConfig()
    write_json(path, {"format": 1, **origin, "weights": table, **further, "config": asdict(kept)})


def read_uncapped(path: Path) -> Table:
    content = read_json(path)
    table: Any = content.get("before_cap", content.get("weights"))
    rows = table.values() if isinstance(table, dict) else [None]
    if not all(
        isinstance(row, dict) and all(isinstance(value, int | float) for value in row.values())
        for row in rows
    ):
        raise InputError(f"{path} is damaged: its weights must be numbers, by output and then by source")
    return dict(table)


def were_learned(path: Path) -> bool:
    return path.exists() and bool(read_json(path).get("method", "learned") == "learned")


def learned_digest(path: Path) -> str | None:
    """Of what the learner gave, so that the cap may change without a new charge."""
    return digest(read_uncapped(path), as_entry(read_lineage(path))) if were_learned(path) else None


def backbone_lineage(run: Run) -> Lineage:
    """The release's statement names the start that the weights were learned with, so it must stay."""
    start, path = run.start.lineage, run.folder.release / WEIGHTS
    if run.config.mixture.method != "learned" or not were_learned(path):
        return start
    lineage = read_lineage(path)
    if not run.start.agrees_with(lineage):
        raise PrivacyRefusal(
            f"{path} was learned with a starting model that owed something else to private data than "
            "model.name does. Put that back, or run learn_weights again with --rerun"
        )
    return lineage


def uncapped_table(run: Run) -> Table:
    """The config's mixture: the released weights if it is learned."""
    config, sources, path = run.config, run.task.sources, run.folder.release / WEIGHTS
    if config.mixture.method != "learned":
        return as_table(starting_weights(config.mixture, sources), sources)
    if not were_learned(path):
        raise InputError(f"there are no learned weights at {path}; run learn_weights first")
    if config.not_private_because is None and read_json(path).get("private") is False:
        raise PrivacyRefusal(f"{path} was learned without privacy, and must not be in a release; take it out")
    table = read_uncapped(path)
    if set(table) != set(sources.outputs):
        raise InputError(
            f"{path} is for the outputs {list(table)}, and this run has {list(sources.outputs)}; run "
            "learn_weights again"
        )
    return table


def mixture_weights(run: Run) -> Weights:
    """The weights to pretrain with."""
    sources = run.task.sources
    return capped(
        run.config, sources, from_table(uncapped_table(run), sources, str(run.folder.release / WEIGHTS))
    )


def capped(config: Config, sources: Sources, weights: Weights) -> Weights:
    repeats, drawn = config.mixture.max_repeats, config.pretrain.steps * config.pretrain.batch_size
    if repeats is None or not drawn:
        return weights
    try:
        return cap_weights(
            weights, sources.pools, repeats * sources.pool_sizes / drawn, offered=sources.offered
        )
    except InputError as error:
        raise InputError(
            f"mixture.max_repeats: no mixture draws pretraining's {drawn:,} records from the "
            f"{sources.pool_sizes.sum():,} public ones in {repeats:g} passes; raise it, or lower "
            "pretrain.steps"
        ) from error


def release_weights(run: Run) -> Table:
    """Write the mixture to the release as pretraining will use it, beside what it was before the cap."""
    sources, before = run.task.sources, uncapped_table(run)
    weights = mixture_weights(run)
    was_capped = (weights != from_table(before, sources, WEIGHTS)).any()
    table = as_table(weights, sources) if was_capped else before
    further = ({"before_cap": before} if was_capped else {}) | run.task.public.describe(weights)
    if run.config.mixture.method == "learned":
        stored = read_json(run.folder.release / WEIGHTS)
        further |= {key: stored[key] for key in ("lineage", "start") if key in stored}
    else:
        further |= _pin(run)
    with run.folder.writing(WEIGHTS) as partial:
        _write(partial, run.config, table, **further)
    return table
