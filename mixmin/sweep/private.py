"""A sweep on private data: priced, confirmed, charged stage by stage, and stated as a whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mixmin.data.records import Records
from mixmin.errors import InputError, Outdated
from mixmin.privacy.ledger import Planned, Total
from mixmin.privacy.plan import SELECT, Plan
from mixmin.privacy.selection import choose_best
from mixmin.progress import log
from mixmin.runs.account import Account, Product
from mixmin.runs.folder import MODEL, SELECTION, WEIGHTS, RunFolder
from mixmin.runs.inputs import PRIVATE_DATA, PUBLIC_DATA, Inputs, changes, listed
from mixmin.runs.run import Run, open_run
from mixmin.runs.stage import PrivateStage
from mixmin.storage import digest, digest_files, read_json, write_json
from mixmin.sweep.grid import Candidate
from mixmin.sweep.price import Price
from mixmin.sweep.winner import release_winner
from mixmin.sweep.workshop import Entry, Workshop, runs_of

Confirm = Callable[[Total], None]
"""Told what the data set's total will be, before anything is charged. It stops the sweep by raising."""


class _SweepAccount(Account):
    """The sweep's own folder pays for one stage: the choice."""

    products: ClassVar = {SELECT: Product(SELECTION)}

    def __init__(self, run: Run, plan: Plan) -> None:
        super().__init__(run)
        self.plan, self.plan_name = plan, digest(repr(plan))


def sweep_privately(
    candidates: Sequence[Candidate], price: Price, *, confirm: Confirm, rerun: bool = False
) -> dict[str, Any]:
    """Train all candidates, release the best, and return what selection.json holds.

    Guarantee: the release is a function of the candidates' mechanisms and of `select`, which reads the
    validation units alone, and its statement lists them all. Nothing is charged that `confirm` was not told.
    """
    first = candidates[0].config
    privacy = first.privacy.model_copy(update={"epsilon": price.epsilon})
    with open_run(first.model_copy(update={"privacy": privacy})) as run:
        _require_own_folder(run)
        account, workshop = _SweepAccount(run, price.selection), Workshop(run)
        entries = [workshop.enter(candidate) for candidate in candidates]
        inputs = _inputs(entries)
        _require_unchanged(run, inputs, rerun)

        owed = _owed(workshop, entries, rerun)
        if owed and not rerun and account.paid_for(SELECT):
            raise Outdated(
                f"{next(iter(owed))} has no result, although the sweep has released a winner. Restore "
                "it, or add --rerun to be told the price of making it"
            )
        if owed or not _is_paid(account, SELECT, rerun, inputs | _models(run, entries)):
            owed[run.config.output] = (account.plan_name, account.plan.queries)
            if account.is_private:
                run.ranks.from_leader(
                    lambda: confirm(account.ledger.quote_in_turn(account.terms, [*owed.values()]))
                )
        run.ranks.from_leader(lambda: write_json(_state(run), {"format": 1, "inputs": inputs}))

        for number, entry in enumerate(entries, start=1):
            log.info("Candidate %d of %d: %s", number, len(entries), ", ".join(entry.candidate.cells))
            workshop.train(entry, may_repeat=lambda config: config.output in owed)

        inputs |= _models(run, entries)
        stage = PrivateStage(account, SELECT, inputs, rerun=run.config.output in owed)
        if not stage.is_done:
            _select(account, stage, workshop, entries)
        return release_winner(account, stage, workshop, entries)


def _select(account: Account, stage: PrivateStage, workshop: Workshop, entries: Sequence[Entry]) -> None:
    def validation(run: Run) -> Records[Any]:
        return account.partition(run.private_data.records, "validation")

    losses, what_if = np.stack([workshop.losses(entry, validation).T for entry in entries], axis=2)
    _, owners = validation(account.run).units()
    with stage.charged() as paid:
        mechanism, key = paid.query(SELECT).mechanism, paid.key(SELECT)
        choice = choose_best(losses, owners, mechanism=mechanism, key=key, what_if=what_if)
        content = {
            "format": 1,
            "winner": choice.best,
            "totals": choice.totals.tolist(),
            "noise": choice.noise,
        }
        account.run.ranks.from_leader(lambda: write_json(paid.output, content))


def _owed(workshop: Workshop, entries: Sequence[Entry], rerun: bool) -> dict[Path, Planned]:
    """What is still to be charged, in the order in which it will be, by the folder of the run that pays."""
    owed: dict[Path, Planned] = {}
    for entry in entries:
        for stage, config in runs_of(entry).items():
            with workshop.open(config) as run:
                account = Account(run)
                if config.output not in owed and not _is_paid(account, stage, rerun):
                    owed[config.output] = (account.plan_name, account.plan.stages[stage])
    return owed


def _is_paid(account: Account, stage: str, rerun: bool, inputs: Inputs | None = None) -> bool:
    """Whether the run's last charge, if it was for `inputs`, can be resumed or reused."""
    own = [charge for charge in account.charges(stage) if charge.run == account.run_id]
    if not own or (inputs and not inputs.items() <= own[-1].inputs.items()):
        return False
    try:
        PrivateStage(account, stage, own[-1].inputs, rerun=False)
    except Outdated:
        if not rerun:
            raise
        return False
    return True


def _inputs(entries: Sequence[Entry]) -> Inputs:
    return {
        "the candidates' settings": digest([entry.candidate.inputs for entry in entries]),
        **{
            name: digest(sorted({entry.data[name] for entry in entries}))
            for name in (PRIVATE_DATA, PUBLIC_DATA)
        },
    }


def _models(run: Run, entries: Sequence[Entry]) -> Inputs:
    paths = [RunFolder.of(entry.model).release / MODEL for entry in entries]
    found = run.ranks.from_leader(lambda: [digest_files(path) for path in paths if path.exists()])
    return {"the candidates' models": digest(found)}


def _state(run: Run) -> Path:
    return run.folder.private / "sweep" / f"{run.folder.release.name}.json"


def _require_unchanged(run: Run, inputs: Inputs, rerun: bool) -> None:
    before = run.ranks.from_leader(
        lambda: read_json(_state(run))["inputs"] if _state(run).exists() else inputs
    )
    if (changed := changes(before, inputs)) and not rerun:
        raise Outdated(
            f"since the sweep in {run.config.output} began, this has changed: {listed(changed)}. Put it "
            "back, or add --rerun to be told the price of what is new; unchanged candidates are kept"
        )


def _require_own_folder(run: Run) -> None:
    """A sweep publishes its selection before its weights, and withdraws it after them."""
    if run.ranks.from_leader(
        lambda: (run.folder.release / WEIGHTS).exists() and not (run.folder.release / SELECTION).exists()
    ):
        raise InputError(
            f"output: {run.folder.release} holds the result of an ordinary run; give the sweep another output"
        )
