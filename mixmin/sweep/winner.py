"""The release of a sweep: one candidate's files, under a statement that covers them all."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mixmin.privacy.ledger import Charge
from mixmin.privacy.plan import run_epsilon
from mixmin.privacy.statement import Statement, round_up
from mixmin.progress import log
from mixmin.runs.account import Account, inherited_by
from mixmin.runs.card import release_card, release_statement, statement_of
from mixmin.runs.folder import BACKBONE, CARD, MODEL, SELECTION, STATEMENT, WEIGHTS, RunFolder
from mixmin.runs.lineage import LINEAGE, Origin, as_entry, read_lineage, write_lineage
from mixmin.runs.run import Run
from mixmin.runs.stage import PrivateStage
from mixmin.storage import read_json, write_json
from mixmin.sweep.price import as_stated
from mixmin.sweep.workshop import Entry, Workshop


def release_winner(
    account: Account, stage: PrivateStage, workshop: Workshop, entries: Sequence[Entry]
) -> dict[str, Any]:
    """The statement goes first, so that the release never holds more than it states."""
    run, folder = account.run, account.run.folder
    models = [RunFolder.of(entry.model).release / MODEL for entry in entries]
    starts = [origin for model in models for origin in read_lineage(model / LINEAGE)[1:]]
    statement = _statement(account, stage.charge, workshop, entries, starts)
    lineage = [account.origin(stage.charge, statement.epsilon), *starts]

    def withdraw() -> None:
        for name in (CARD, MODEL, BACKBONE, WEIGHTS, SELECTION):
            folder.withdraw(name)

    if not stage.is_published:
        run.ranks.from_leader(withdraw)
    release_statement(account, statement)
    stage.publish()
    selection = run.ranks.from_leader(lambda: read_json(folder.release / SELECTION))
    winner = entries[selection["winner"]]
    source = RunFolder.of(winner.model).release

    def copy() -> None:
        if not (folder.release / WEIGHTS).exists():
            with folder.writing(WEIGHTS) as partial:
                write_json(partial, read_json(source / WEIGHTS) | as_entry(lineage))
        if not (folder.release / BACKBONE).exists():
            with folder.writing(BACKBONE) as partial:
                shutil.copytree(source / BACKBONE, partial)
                # Even on a mixture that was not learned, it is the backbone that private data chose.
                write_lineage(partial, lineage)
        if not (folder.release / MODEL).exists():
            with folder.writing(MODEL) as partial:
                shutil.copytree(source / MODEL, partial)
                write_json(partial / STATEMENT, statement.as_json())
                write_lineage(partial, lineage)

    run.ranks.from_leader(copy)
    release_card(Account(Run(winner.candidate.config, folder, run.ranks)), statement)
    log.info("%s is %s", folder.release, statement.headline())
    return selection


def _statement(
    account: Account, choice: Charge, workshop: Workshop, entries: Sequence[Entry], starts: Sequence[Origin]
) -> Statement:
    """From the ledger's charges for the files that were compared, and not from what was planned."""
    charges: dict[int, Charge] = {}
    for entry in entries:
        charges |= {charge.id: charge for charge in workshop.charges[entry.model.output]}
    alone = statement_of(account, [*charges.values(), choice])
    queries = as_stated(alone.queries)
    return replace(
        alone,
        epsilon=max(alone.epsilon, round_up(run_epsilon(queries, alone.delta))),
        queries=queries,
        inherited=inherited_by(account.run, starts),
        num_candidates=len(entries),
    )
