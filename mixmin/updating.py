"""A run on new people alone, from the last release."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path

from mixmin.config import Config, load_config
from mixmin.config.names import DESCRIPTION
from mixmin.errors import InputError
from mixmin.mixture.evidence import contribution, precision, read_evidence
from mixmin.pipeline import run
from mixmin.privacy.accounting import budget_mu
from mixmin.runs.folder import MODEL, RunFolder
from mixmin.runs.run import ConfigLike
from mixmin.runs.update import as_update
from mixmin.storage import copy, digest_files, remove, replacing
from mixmin.training.ranks import Ranks

# Of units × μ, and of the new evidence over the old.
_LEAST_SIGNAL, _LEAST_SHARE = 20.0, 0.005


def update(config: ConfigLike, previous: str | os.PathLike[str], *, rerun: bool = False) -> Path:
    """Train the last release further on the units for which nothing has been spent, and return the new
    release.

    Guarantee: that of `run`. A unit that the ledger knows to have been charged is left out, so updates at one
    ε leave the data set's total where it was.

    Args:
        config: as for `run`, with a new `output`. Its data may hold everybody, and `num_units` counts the
            new.
        previous: the last run's folder, or its release.
        rerun: as for `run`. It charges this update's units again.
    """
    config = config if isinstance(config, Config) else load_config(config)
    Ranks.join(config.compute).from_leader(lambda: begin_update(config, Path(previous)))
    return run(config, rerun=rerun)


def begin_update(config: Config, previous: Path) -> None:
    """From now on the config's folder is an update, for every command."""
    folder = RunFolder.of(config)
    places = (
        previous / folder.release.name / MODEL,
        previous / "release" / MODEL,
        previous / MODEL,
        previous,
    )
    if (model := next((one.absolute() for one in places if (one / DESCRIPTION).exists()), None)) is None:
        raise InputError(f"--from: there is no model of mixmin's at {previous}")
    as_update(config, model)
    with ExitStack() as held:
        held.callback(folder.lock().release)
        if folder.previous.exists() and digest_files(folder.previous) == digest_files(model):
            return
        if folder.state.exists() or folder.release.exists():
            raise InputError(f"output: {folder.root} holds another run; give each update a folder of its own")
        _require_enough(config, model)
        remove(folder.previous)
        with replacing(folder.previous) as partial:
            copy(model, partial)


def _require_enough(config: Config, model: Path) -> None:
    """By the declared number alone."""
    if not (declared := config.private.num_units) or not config.privacy.epsilon:
        return
    units, mu = declared * (1 - config.test_share), budget_mu(config.privacy.epsilon, config.privacy.delta)
    known = precision(read_evidence(model) or {})
    if units * mu < _LEAST_SIGNAL or contribution(units, mu).precision < _LEAST_SHARE * known:
        raise InputError(
            f"private.num_units: {declared:,} new units are too few to improve the last release at this ε. "
            "Nothing was charged, so they can wait for the next update"
        )
