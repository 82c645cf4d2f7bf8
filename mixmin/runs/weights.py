"""The mixture of a run, and the cap on repeats. Both need public data and released weights only."""

from __future__ import annotations

from mixmin.config.schema import Config
from mixmin.data.sources import Sources, Weights
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.mixture.caps import cap_weights
from mixmin.mixture.priors import as_table, from_table, starting_weights
from mixmin.runs.folder import WEIGHTS
from mixmin.runs.lineage import Lineage, read_lineage
from mixmin.runs.run import Run
from mixmin.runs.weights_file import Table, pin, read_uncapped, were_learned, write_weights
from mixmin.storage import read_json


def released_table(run: Run) -> Table:
    return dict(read_json(run.folder.release / WEIGHTS)["weights"])


def backbone_lineage(run: Run) -> Lineage:
    """The release's statement names the start that the weights were learned with, so it must stay."""
    start, path = run.initial.lineage, run.folder.release / WEIGHTS
    if run.config.mixture.method != "learned" or not were_learned(path):
        return start
    lineage = read_lineage(path)
    if not run.initial.agrees_with(lineage):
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
            weights, sources.domains, repeats * sources.domain_sizes / drawn, offered=sources.offered
        )
    except InputError as error:
        raise InputError(
            f"mixture.max_repeats: no mixture draws pretraining's {drawn:,} records from the "
            f"{sources.domain_sizes.sum():,} public ones in {repeats:g} passes; raise it, or lower "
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
        further |= pin(run.config, run.initial.commit)
    with run.folder.writing(WEIGHTS) as partial:
        write_weights(partial, run.config, table, **further)
    return table
