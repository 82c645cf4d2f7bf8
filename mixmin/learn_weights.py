"""Stage 1: learn privately how to mix the public sources."""

if __name__ == "__main__":  # Before the imports, so that help and mistakes are quick.
    from mixmin.cli import main_of

    main_of("learn_weights")

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mixmin.config import Config
from mixmin.data.apart import require_public_apart
from mixmin.data.records import Records, Strings
from mixmin.data.scores import read_scores
from mixmin.data.sources import Sources, Weights
from mixmin.errors import InputError
from mixmin.mixture import Likelihood, descend, plan_learner
from mixmin.mixture.priors import as_table, starting_weights
from mixmin.privacy.plan import LEARN_WEIGHTS
from mixmin.progress import log
from mixmin.runs.account import Account
from mixmin.runs.card import release_card, release_statement, statement_of
from mixmin.runs.folder import BACKBONE, MODEL, WEIGHTS
from mixmin.runs.inputs import PRIVATE_DATA, PUBLIC_DATA, SCORES, Inputs, settings
from mixmin.runs.lineage import Lineage, as_entry
from mixmin.runs.roster import note_units, require_same_ids
from mixmin.runs.run import ConfigLike, Run, open_run
from mixmin.runs.stage import Paid, PrivateStage
from mixmin.runs.trial import try_later_stages
from mixmin.runs.weights import Table, read_uncapped, release_weights, uncapped_table, write_weights

__all__ = ["learn_weights"]


def learn_weights(
    config: ConfigLike, *, scores: str | os.PathLike[str] | None = None, rerun: bool = False
) -> Table:
    """Write the release's weights.json, and return its weights by output and source.

    Args:
        config: a `Config`, or the path of its file.
        scores: a table of log-likelihoods by unit, to use in place of the proxies and the private data.
        rerun: run again, with new noise and a new charge.
    """
    with open_run(config) as run:
        run.folder.require_no_winner()
        if scores is None:
            require_public_apart(run.config)
        if run.config.mixture.method != "learned":
            if scores is not None:
                raise InputError("--scores needs mixture.method: learned")
            log.info("The mixture is %s, so no private data is read.", run.config.mixture.method)
            # What was built on other weights keeps them, until pretrain replaces both.
            return uncapped_table(run) if (run.folder.release / BACKBONE).exists() else release_weights(run)

        account = Account(run)
        start = run.start_lineage
        records, sources, score, data = (
            _from_proxies(run) if scores is None else _from_file(run, Path(scores))
        )
        stage = PrivateStage(account, LEARN_WEIGHTS, settings(run.config, LEARN_WEIGHTS) | data, rerun=rerun)
        if stage.is_done:
            log.info("The weights have been learned already.")
        else:
            if scores is None:
                try_later_stages(run)
            with run.timed(LEARN_WEIGHTS):
                _learn(account, stage, records, sources, score, start)

        if not stage.is_published:
            run.ranks.from_leader(lambda: run.folder.withdraw_after(WEIGHTS))
        # A model's statement covers the weights too.
        alone = run.ranks.from_leader(lambda: not (run.folder.release / MODEL).exists())
        statement = statement_of(account, [stage.charge])
        if alone:
            release_statement(account, statement)
        stage.publish()
        table = release_weights(run) if scores is None else read_uncapped(run.folder.release / WEIGHTS)
        if alone:
            release_card(account, statement)
        return table


Score = Callable[[Records[Any]], Any]


def _learn(
    account: Account,
    stage: PrivateStage,
    everyone: Records[Any],
    sources: Sources,
    score: Score,
    start: Lineage,
) -> None:
    run, records = account.run, account.read_by(LEARN_WEIGHTS, everyone)
    prior, log_likelihoods = starting_weights(run.config.mixture, sources), score(records)
    units, owners = records.units()
    with stage.charged() as paid:
        lineage = account.origin(paid.charge, run.config.privacy.epsilon), *start

        def learn() -> None:
            learner = planned_learner(run.config, run.task.likelihood, prior, paid, len(units))
            weights = descend(log_likelihoods, owners, key=paid.key(LEARN_WEIGHTS), **learner)
            write_weights(paid.output, run.config, as_table(weights, sources), **as_entry(lineage))
            note_units(paid.output.parent, read=records.split_ids, known=everyone.split_ids)

        run.ranks.from_leader(learn)


def planned_learner(
    config: Config, likelihood: Likelihood, prior: Weights, paid: Paid, exact_units: int
) -> dict[str, Any]:
    """The public arguments of `descend`, for the stage and for the audits alike."""
    noise, num_units = paid.query(LEARN_WEIGHTS).mechanism.noise_multiplier, paid.expected_units(exact_units)
    kind: dict[str, Any] = {"likelihood": likelihood, "rule": config.mixture.rule, "num_units": num_units}
    mu = 1 / noise if noise else math.inf
    mechanism = plan_learner(mu, num_outputs=prior.shape[0], num_sources=prior.shape[1], **kind)
    return kind | {"mechanism": mechanism, "prior": prior}


def _from_proxies(run: Run) -> tuple[Records[Any], Sources, Score, Inputs]:
    task, records = run.task, run.private_data.records
    return (
        records,
        task.sources,
        task.score,
        {PUBLIC_DATA: task.public.digest, PRIVATE_DATA: records.digest()},
    )


def _from_file(run: Run, path: Path) -> tuple[Records[Any], Sources, Score, Inputs]:
    private = run.config.private
    if private.unit is None:
        raise InputError("--scores needs private.unit, the column by which both files name a record's unit")
    records, sources = read_scores(path, private.unit, run.folder.private / "cache")
    if private.test and (test := run.private_data.fixed_test) is not None:
        held_out = set(test.split_ids)
        records = records.select(np.array([unit not in held_out for unit in records.split_ids]))
    if (present := _private_ids(run)) is not None:
        require_same_ids(records.split_ids, present)
    return records, sources, lambda own: own.store[own.rows], {SCORES: records.digest()}


def _private_ids(run: Run) -> Strings | None:
    """Those who want only the weights need no private data that mixmin can read."""
    try:
        return run.private_data.records.split_ids if Path(run.config.private.path).exists() else None
    except InputError:
        return None
