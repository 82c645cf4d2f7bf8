"""The release of a sweep: one candidate's files, under a statement that covers them all."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import replace

from mixmin.privacy.ledger import Charge
from mixmin.privacy.plan import run_epsilon
from mixmin.privacy.statement import Statement, round_up
from mixmin.progress import log
from mixmin.runs.folder import BACKBONE, MODEL, SELECTION, STATEMENT, WEIGHTS, RunFolder
from mixmin.runs.in_memory import changed, digests_in, to_json
from mixmin.runs.lineage import LINEAGE, Origin, as_entry, read_lineage, write_lineage
from mixmin.runs.release import restating, statement_of
from mixmin.runs.run import Run
from mixmin.runs.stage import Stage
from mixmin.storage import read_json, write_json
from mixmin.sweep.price import as_stated
from mixmin.sweep.training import CandidateTrainer, Entry


def release_winner(stage: Stage, trainer: CandidateTrainer, entries: Sequence[Entry]) -> None:
    """The statement comes from the ledger's charges for the models that were compared, not from the plan."""
    run, folder, status = stage.run, stage.run.folder, stage.status
    assert status.charge is not None
    assert status.result is not None
    releases = [RunFolder.of(entry.model).release for entry in entries]
    starts = [origin for release in releases for origin in read_lineage(release / MODEL / LINEAGE)[1:]]
    charges = {charge.id: charge for entry in entries for charge in trainer.charges[entry.model.output]}
    statement = _statement(run, [*charges.values(), status.charge], starts, len(entries))
    # Even on a mixture that was not learned, the weights and the backbone are those that private data chose.
    lineage = [run.account.origin(status.charge, statement.epsilon), *starts]
    winner = read_json(status.result)["winner"]
    # Its tensors are known to the ledger by the candidate's own charge, which is a part of the whole price.
    finetuned = changed(*(digests_in(releases[winner] / name) for name in (BACKBONE, MODEL)))
    run.account.ledger.restate_models(finetuned, to_json(tuple(dict.fromkeys(lineage))))

    as_winner = Run(entries[winner].candidate.config, folder, run.ranks)
    with restating(as_winner, statement, replacing=None if status.is_published else stage.spec):
        if not status.is_published:
            folder.publish(SELECTION, status.result)
        if not (folder.release / WEIGHTS).exists():
            with folder.writing(WEIGHTS) as partial:
                write_json(partial, read_json(releases[winner] / WEIGHTS) | as_entry(lineage))
        for name in (BACKBONE, MODEL):
            if not (folder.release / name).exists():
                with folder.writing(name) as partial:
                    shutil.copytree(releases[winner] / name, partial, copy_function=shutil.copyfile)
                    write_lineage(partial, lineage)
                    if name == MODEL:
                        write_json(partial / STATEMENT, statement.as_json())
    log.info("%s is %s", folder.release, statement.headline())


def _statement(
    run: Run, charges: Sequence[Charge], starts: Sequence[Origin], num_candidates: int
) -> Statement:
    planned = statement_of(run, charges, starts)
    queries = as_stated(planned.queries)
    epsilon = max(planned.epsilon, round_up(run_epsilon(queries, planned.delta)))
    return replace(planned, epsilon=epsilon, queries=queries, num_candidates=num_candidates)
