"""Where a stage stands. Nothing here writes, and every command decides by it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import mixmin
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.privacy.ledger import Charge
from mixmin.privacy.plan import FINETUNE, LEARN_WEIGHTS, SELECT
from mixmin.runs import stages, upstream
from mixmin.runs.backbone import added_files, changes_since_pretraining
from mixmin.runs.fingerprint import (
    CODE,
    SCORES,
    SHARE,
    THE_BACKBONE,
    WHILE_UNFINISHED,
    Fingerprint,
    changes,
    listed,
    settings_in,
    source_digest,
)
from mixmin.runs.folder import STATEMENT
from mixmin.runs.run import Run
from mixmin.runs.stages import StageSpec
from mixmin.storage import read_json


@dataclass(frozen=True)
class Status:
    """A stage is `unfinished` if it has been charged and can resume, and `outdated` if going on would spend
    or discard what the user has not asked to."""

    state: Literal["pending", "unfinished", "done", "outdated"]
    charge: Charge | None = None
    result: Path | None = None
    """A finished result for these inputs: in the release, or else a copy under private/."""
    is_published: bool = False
    reason: str = ""
    """Why it is outdated."""
    fingerprint: Fingerprint = field(default_factory=dict)
    upstream: upstream.Charges = field(default_factory=dict)

    @property
    def is_paid(self) -> bool:
        return self.charge is not None


def status(run: Run, spec: StageSpec) -> Status:
    """All ranks call this. It raises where not even `--rerun` may go on."""
    share = {SHARE: str(run.automatic_share)} if spec.records and run.automatic_share else {}
    charges = run.ranks.from_leader(lambda: _checked_upstream(run, spec))
    fingerprint = spec.fingerprint(run) | share
    if spec.records:
        fingerprint |= {CODE: f"{mixmin.__version__} {source_digest()}"}
    if differing := {key for other in run.ranks.gather(fingerprint) for key in changes(other, fingerprint)}:
        raise PrivacyRefusal(f"the ranks must read the same, and they differ in {listed(sorted(differing))}")
    found = run.ranks.from_leader(
        lambda: _of_private_stage(run, spec, fingerprint, charges) if spec.records else _of_backbone(run)
    )
    return replace(found, fingerprint=fingerprint, upstream=charges)


def statuses(run: Run, specs: Iterable[StageSpec]) -> dict[str, Status]:
    """Up to the first stage whose result is not in the release, since the later ones depend on it."""
    found = {}
    for spec in specs:
        found[spec.name] = status(run, spec)
        if not found[spec.name].is_published:
            break
    return found


def stages_of(run: Run) -> list[StageSpec]:
    """Those that `mixmin run` takes. It leaves weights from `--scores`, as no config names that file."""

    def learns() -> bool:
        charge = charge_behind(run, stages.WEIGHTS)
        return (
            not charge
            or SCORES not in charge.fingerprint
            or bool(upstream.changes_since_learning(run, charge))
        )

    first = (
        [stages.WEIGHTS] if run.config.mixture.method == "learned" and run.ranks.from_leader(learns) else []
    )
    return [*first, stages.BACKBONE, stages.MODEL]


def has_model_without_weights(run: Run) -> bool:
    """Whether finetuning has been paid for in this folder, and learning the weights never. For the leader."""
    account = run.account

    def is_paid(stage: str) -> bool:
        return any(charge.queries and charge.run == account.run_id for charge in account.charges(stage))

    return is_paid(FINETUNE) and not (is_paid(LEARN_WEIGHTS) or charge_behind(run, stages.WEIGHTS))


def charge_behind(run: Run, spec: StageSpec, fingerprint: Fingerprint | None = None) -> Charge | None:
    """The charge that paid for the stage's result in the release. For the leading rank."""
    found = _digest_in(run.folder.release, spec)
    matching = (
        [charge for charge in run.account.charges(spec.name) if charge.output == found] if found else []
    )

    def likeness(charge: Charge) -> tuple[bool, int, int]:
        """Runs that are not private may repeat exactly, so several charges may have one result."""
        now = fingerprint or spec.fingerprint(run)
        differences = changes(settings_in(charge.fingerprint), settings_in(now))
        return charge.run == run.account.run_id, -len(differences), charge.id

    return max(matching, key=likeness) if len(matching) > 1 else next(iter(matching), None)


def _checked_upstream(run: Run, spec: StageSpec) -> upstream.Charges:
    if spec.name != SELECT:
        run.folder.require_no_winner()
    # Pretraining may run on a machine that has no ledger.
    earlier = stages.around(spec)[0] if spec.records else ()
    charges = {one.name: charge for one in earlier if one.records and (charge := charge_behind(run, one))}
    spec.check(run, charges)
    return charges


def _of_private_stage(
    run: Run, spec: StageSpec, fingerprint: Fingerprint, earlier: upstream.Charges
) -> Status:
    """Guarantee: an open charge is offered only for the very fingerprint that it was opened with."""
    account, path = run.account, run.folder.release / spec.result
    intervals = {query.interval for query in run.plan.stages[spec.name]}

    def changed(charge: Charge) -> list[str]:
        ignored = WHILE_UNFINISHED if charge.output else ()
        differing = changes(charge.fingerprint, fingerprint, finished=charge.output is not None)
        keys = [key for key in differing if key not in ignored]
        return keys or ["the partition"] * ({query.interval for query in charge.queries} != intervals)

    everyones = account.charges(spec.name)
    ours = [charge for charge in everyones if charge.run == account.run_id]
    for charge in reversed(everyones if account.may_have_lost_its_id and not ours else ours):
        if charge.key and not changed(charge):
            return Status("unfinished", charge)
    published = charge_behind(run, spec, fingerprint)
    for charge in sorted([*ours, *filter(None, [published])], key=lambda charge: -charge.id):
        if charge.output and not changed(charge):
            if published and published.output == charge.output:
                return Status("done", charge, path, is_published=True)
            if _digest_in(run.folder.output_of(charge), spec) == charge.output:
                return Status("done", charge, run.folder.output_of(charge) / spec.result)

    # At ε = 0 nothing was spent, so nothing is lost.
    last = next((charge for charge in [*reversed(ours), published] if charge and charge.queries), None)
    if last and (keys := changed(last)):
        if THE_BACKBONE in keys and (added := added_files(run, last.fingerprint[THE_BACKBONE])):
            keys[keys.index(THE_BACKBONE)] = f"the backbone (it did not hold {listed(added)})"
        when = "ran" if last.output else "began"
        reason = f"since {spec.name} {when}, this has changed: {listed(keys)}. Put it back"
    elif last:
        reason = f"{spec.name} has been charged, and its result {path} is missing or altered. Restore it"
    elif not published and path.exists() and spec.digest(path):
        reason = f"the ledger {account.ledger.path} has no charge for {path}. Restore the ledger"
    elif spec.name == FINETUNE and (keys := upstream.changes_to_weights(run, earlier)):
        reason = (
            f"since learn_weights ran, this has changed: {listed(keys)}. Put it back, run all stages again "
            "with `mixmin run --rerun`, or keep the weights as they are"
        )
    else:
        return Status("pending")
    return Status("outdated", reason=reason)


def _of_backbone(run: Run) -> Status:
    if (changed := changes_since_pretraining(run)) == []:
        return Status("done", result=run.backbone, is_published=True)
    # Training may not repeat bit for bit, and a model that was paid for is tied to its very backbone.
    copy = next((path for path in run.folder.backbones() if changes_since_pretraining(run, path) == []), None)
    if changed and (_was_paid_for(run.model) or (run.folder.checkpoints / FINETUNE).exists()):
        reason = (
            f"since pretrain ran, this has changed: {listed(changed)}. Finetuning on the present backbone "
            "has been paid for. Put it back"
        )
        return Status("outdated", result=copy, reason=reason)
    return Status("done" if copy else "pending", result=copy)


def _was_paid_for(model: Path) -> bool:
    """By the model's own statement, since pretraining has no ledger."""
    statement = model / STATEMENT
    return model.exists() and not (statement.exists() and read_json(statement).get("mechanisms") == [])


def _digest_in(folder: Path, spec: StageSpec) -> str | None:
    try:
        return spec.digest(folder / spec.result) if (folder / spec.result).exists() else None
    except InputError:
        return None
