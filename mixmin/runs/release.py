"""Changing a release so that, wherever that stops, its statement covers all that is in it.

For the leading rank alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from mixmin.config.in_memory import InMemory
from mixmin.errors import Outdated
from mixmin.privacy.ledger import Charge, cohort_of
from mixmin.privacy.statement import Statement
from mixmin.progress import log
from mixmin.runs import stages
from mixmin.runs.account import has_what_ifs, own_ids
from mixmin.runs.card import card
from mixmin.runs.fingerprint import SCORES, THE_BACKBONE
from mixmin.runs.folder import BACKBONE, CARD, MODEL, STATEMENT, SUMMARY, WEIGHTS
from mixmin.runs.lineage import LINEAGE, Origin, read_lineage
from mixmin.runs.planning import stated_epsilon
from mixmin.runs.run import Run
from mixmin.runs.stages import StageSpec
from mixmin.runs.status import Status, charge_behind
from mixmin.runs.summary import summary
from mixmin.runs.weights import release_weights, uncapped_table
from mixmin.runs.weights_file import Table, were_learned
from mixmin.storage import digest_files, write_json


def statement_of(run: Run, charges: Sequence[Charge], starts: Iterable[Origin]) -> Statement:
    """The config's ε, δ and unit are in the last charge's fingerprint, so they are what was paid for."""
    account, config = run.account, run.config
    queries = tuple(query for charge in charges for query in charge.queries)
    starts, earlier = tuple(starts), None
    if cohort_of(account.data_set, queries) and account.is_private:
        ours = own_ids(account.ledger, config.private.name)
        earlier = next(
            ((one.epsilon or 0.0, one.delta) for one in account.inherited(starts) if one.same_data),
            (0.0, 0.0),
        )
        if charges:
            may_share = account.origin(charges[0], 0.0, starts).may_share_units
        else:
            known = account.known_before()
            may_share = lambda other: not (other.cohort or other.charge in known)  # noqa: E731
        starts = tuple(one for one in starts if one.data_set not in ours or may_share(one))
    return Statement(
        stated_epsilon(config, queries),
        config.privacy.delta,
        config.private.unit,
        queries,
        all_runs=account.ledger.total(config.private.name) if account.is_private else None,
        not_private_because=config.not_private_because,
        inherited=account.inherited(starts),
        starts_in_memory=isinstance(config.model.name, InMemory),
        after_what_ifs=account.is_private and has_what_ifs(account.ledger, config.private.name),
        earlier_units=earlier,
        days=tuple(sorted({charge.charged_at.partition("T")[0] for charge in charges})),
    )


def planned_statement(run: Run) -> Statement:
    """What the release will state once all stages have run."""
    return replace(statement_of(run, (), run.initial.lineage), queries=tuple(run.plan.queries), all_runs=None)


@contextmanager
def restating(run: Run, statement: Statement, *, replacing: StageSpec | None) -> Iterator[None]:
    """What is replaced goes first, then comes the statement, then what the block adds, and last the card."""
    if replacing is not None:
        for name in (CARD, SUMMARY):
            run.folder.withdraw(name)
        _withdraw_from(run, replacing)
    with run.folder.writing(STATEMENT) as partial:
        write_json(partial, statement.as_json())
    yield
    # A finished release without the page stays so, since only the page publishes the data set's name.
    if run.account.is_private and (
        (run.folder.release / SUMMARY).exists() or not (run.folder.release / CARD).exists()
    ):
        with run.folder.writing(SUMMARY) as partial:
            partial.write_text(summary(run, statement), encoding="utf-8")
    with run.folder.writing(CARD) as partial:
        partial.write_text(card(run, statement), encoding="utf-8")


def publish(run: Run, spec: StageSpec, status: Status, *, rerun: bool) -> None:
    """The statement follows from the results in the release: their charges, and the lineage in them."""
    assert status.result is not None
    if status.charge is None:
        return _publish_backbone(run, status, rerun=rerun)
    if spec.result == WEIGHTS and status.is_published:
        if run.model.exists():
            return None  # The model's statement covers them.
        has_other_backbone = run.backbone.exists() and (
            read_lineage(run.backbone / LINEAGE) != read_lineage(status.result)
        )
        _withdraw_from(run, stages.BACKBONE if has_other_backbone else stages.METRICS)
    charges = [*status.upstream.values(), status.charge]
    if status.is_published and spec.result == MODEL:
        if metrics := charge_behind(run, stages.METRICS):
            charges.append(metrics)
        else:
            _withdraw_from(run, stages.METRICS)
    last = status.result if spec.result in (WEIGHTS, MODEL) else run.model
    starts = read_lineage(last / LINEAGE if last.is_dir() else last)[1:]
    # Runs without privacy have one entry between them, so a stored lineage cannot tell a run from its start.
    statement = statement_of(run, charges, starts if run.account.is_private else run.initial.lineage)
    with restating(run, statement, replacing=None if status.is_published else spec):
        if not status.is_published:
            run.folder.publish(spec.result, status.result)
        # Beside a backbone, the file says what that was pretrained on, whatever the cap on repeats is now.
        if spec.result == WEIGHTS and SCORES not in status.charge.fingerprint and not run.backbone.exists():
            release_weights(run)
    if spec.result == MODEL:
        log.info("%s is %s", run.folder.release, statement.headline())
    return None


def fixed_weights(run: Run) -> Table:
    """A mixture that is not learned. A backbone keeps its own weights, until pretrain replaces both."""

    def publish_once() -> Table:
        run.folder.require_no_winner()
        return uncapped_table(run) if run.backbone.exists() or run.model.exists() else _replace_weights(run)

    why = (
        f"The mixture is {run.config.mixture.method}"
        if run.config.has_sources
        else "There are no public sets"
    )
    log.info("%s, so no private data is read.", why)
    return run.ranks.from_leader(publish_once)


def price_of_another_backbone(run: Run) -> str:
    epsilon = run.config.privacy.epsilon
    return f"That is free, but finetune must then run again, for a new charge of up to ε = {epsilon:g}."


def _publish_backbone(run: Run, status: Status, *, rerun: bool) -> None:
    source = status.result
    assert source is not None
    if status.is_published:
        if not (run.folder.release / WEIGHTS).exists():
            release_weights(run)
        return
    if run.model.exists() and not run.backbone.exists():
        finetuned = charge_behind(run, stages.MODEL)
        if finetuned and finetuned.fingerprint[THE_BACKBONE] == digest_files(source):
            run.folder.publish(BACKBONE, source)
            return
        if not rerun:
            raise Outdated(
                f"{run.backbone} is missing, and pretraining again did not give the very one on which "
                f"{run.model} was finetuned. The model works as it is. Restore the backbone, or add --rerun "
                f"to take the new one. {price_of_another_backbone(run)}"
            )
    _withdraw_from(run, stages.BACKBONE)
    _replace_weights(run)
    run.folder.publish(BACKBONE, source)


def _replace_weights(run: Run) -> Table:
    if run.config.mixture.method != "learned":
        if were_learned(run.folder.release / WEIGHTS):
            _withdraw_from(run, stages.WEIGHTS)
        # What they covered has gone, and the next backbone may have another start.
        for name in (CARD, SUMMARY, STATEMENT):
            run.folder.withdraw(name)
    return release_weights(run)


def _withdraw_from(run: Run, spec: StageSpec) -> None:
    """The card, then all that was built on the stage's result, last first, and then that result."""
    names = [
        one.result for one in (spec, *stages.around(spec)[1]) if (run.folder.release / one.result).exists()
    ]
    for name in [CARD, SUMMARY, *reversed(names)] if names else []:
        run.folder.withdraw(name)
