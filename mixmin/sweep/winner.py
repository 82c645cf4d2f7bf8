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
from mixmin.runs.account import Account, history
from mixmin.runs.card import release_card, release_statement, statement_of, write_statement
from mixmin.runs.folder import BACKBONE, MODEL, SELECTION, STAMP, STATEMENT, WEIGHTS, RunFolder
from mixmin.runs.lineage import inherited_guarantees
from mixmin.runs.run import Run
from mixmin.runs.stage import PrivateStage
from mixmin.storage import read_json, write_json
from mixmin.sweep.price import as_stated
from mixmin.sweep.workshop import Entry, Workshop

_CARD = "README.md"


def release_winner(
    account: Account, stage: PrivateStage, workshop: Workshop, entries: Sequence[Entry]
) -> dict[str, Any]:
    """The statement goes first, so that the release never holds more than it states."""
    run, folder = account.run, account.run.folder
    statement = _statement(account, stage.charge, workshop, entries)

    def withdraw() -> None:
        for name in (_CARD, MODEL, BACKBONE, WEIGHTS, SELECTION):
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
            folder.publish(WEIGHTS, source / WEIGHTS)
        if not (folder.release / BACKBONE).exists():
            with folder.writing(BACKBONE) as partial:
                shutil.copytree(source / BACKBONE, partial)
                # Even on a mixture that was not learned, it is the backbone that private data chose.
                write_json(partial / STAMP, read_json(partial / STAMP) | {"from_public_data_alone": False})
        if not (folder.release / MODEL).exists():
            with folder.writing(MODEL) as partial:
                shutil.copytree(source / MODEL, partial)
                write_statement(partial / STATEMENT, account, statement)

    run.ranks.from_leader(copy)
    release_card(Account(Run(winner.candidate.config, folder, run.ranks)), statement)
    log.info("%s is %s", folder.release, statement.headline())
    return selection


def _statement(account: Account, choice: Charge, workshop: Workshop, entries: Sequence[Entry]) -> Statement:
    """From the ledger's charges for the files that were compared, and not from what was planned."""
    charges: dict[int, Charge] = {}
    for entry in entries:
        charges |= {charge.id: charge for charge in workshop.charges[entry.model.output]}
    alone = statement_of(account, [*charges.values(), choice])
    queries = as_stated(alone.queries)
    starts = {
        entry.model.model.name: inherited_guarantees(entry.model, history(account.run)) for entry in entries
    }
    return replace(
        alone,
        epsilon=max(alone.epsilon, round_up(run_epsilon(queries, alone.delta))),
        queries=queries,
        inherited=tuple(earlier for own in starts.values() for earlier in own),
        num_candidates=len(entries),
        selection=choice.output,
    )
