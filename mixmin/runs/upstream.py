"""Before finetuning: are the weights and the backbone in the release those that this config would make?"""

from __future__ import annotations

from mixmin.errors import InputError, PrivacyRefusal
from mixmin.privacy.ledger import Charge
from mixmin.privacy.plan import LEARN_WEIGHTS
from mixmin.runs.account import PRODUCTS, Account
from mixmin.runs.backbone import changes_since_pretraining
from mixmin.runs.folder import BACKBONE, WEIGHTS
from mixmin.runs.inputs import PRIVATE_DATA, PUBLIC_DATA, SCORES, VERSION, changes, listed, settings
from mixmin.runs.roster import may_be_renamed
from mixmin.runs.weights import backbone_lineage, uncapped_table


def charges_upstream(account: Account) -> list[Charge]:
    """The charges that the backbone rests on.

    Guarantee: the backbone owes nothing to the private data but the output of these charges, and they were
    either calibrated together with this finetuning or read none of its units.
    """
    run = account.run
    uncapped_table(run)
    backbone_lineage(run)
    charges = [_charge_of_weights(account)] if run.config.mixture.method == "learned" else []
    if not charges and PRODUCTS[LEARN_WEIGHTS].is_in(run.folder.release):
        raise PrivacyRefusal(
            f"{run.folder.release / WEIGHTS} was learned from private data, and mixture.method is now "
            f"{run.config.mixture.method}; run pretrain again first, which is free"
        )
    changed = changes_since_pretraining(run)
    if changed is None:
        raise InputError(f"there is no backbone at {run.folder.release / BACKBONE}; run pretrain first")
    if changed:
        raise PrivacyRefusal(
            f"since pretrain ran, this has changed: {listed(changed)}. Put it back, or run pretrain again "
            "first, which is free"
        )
    return charges


def changes_since_learning(account: Account, charge: Charge) -> list[str]:
    run = account.run
    now = settings(run.config, LEARN_WEIGHTS)
    if SCORES not in charge.inputs:
        now |= {PUBLIC_DATA: run.task.public.digest, PRIVATE_DATA: run.private_data.records.digest()}
    return [key for key in changes(charge.inputs, now) if key not in (SCORES, VERSION)]


def require_current_weights(account: Account, upstream: list[Charge]) -> None:
    """Weights from other settings are safe to build on, but a new charge for that must be asked for."""
    for charge in upstream:
        if changed := changes_since_learning(account, charge):
            raise PrivacyRefusal(
                f"{_outdated(account, changed)} To keep the weights as they are, run finetune with --rerun."
            )


def _charge_of_weights(account: Account) -> Charge:
    run = account.run
    charge = account.paid_for(LEARN_WEIGHTS, lambda charge: changes_since_learning(account, charge))
    if charge is None:
        raise PrivacyRefusal(
            f"the ledger {account.ledger.path} has no charge for the weights in "
            f"{run.folder.release / WEIGHTS}. If they were edited, learn_weights puts them back. If the "
            "ledger is lost, so is the split key, and finetune cannot keep clear of the units that they "
            "were learned from"
        )
    changed = changes_since_learning(account, charge)
    planned = account.plan.query(LEARN_WEIGHTS)
    same_units = all(
        (query.partition, query.interval) == (planned.partition, planned.interval) for query in charge.queries
    )
    if not same_units or (charge.plan != account.plan_name and planned.partition != "weights"):
        raise PrivacyRefusal(_outdated(account, changed or ["the partition"]))
    if planned.partition == "weights" and (SCORES in charge.inputs or PRIVATE_DATA in changed):
        renamed = may_be_renamed(run.folder.output_of(charge), run.private_data.records.split_ids)
        if renamed or (renamed is None and PRIVATE_DATA in changed):
            raise PrivacyRefusal(
                "the private data lacks units that the weights were learned from, and has new ones. If "
                "those are the same under other ids (007 and 7, or without private.unit, an input that "
                "was saved again), they would be in both partitions. Give them their earlier ids, or run "
                "learn_weights again with --rerun"
            )
    return charge


def _outdated(account: Account, changed: list[str]) -> str:
    return (
        f"since learn_weights ran, this has changed: {listed(changed)}. Put it back, or run all stages "
        "again with `mixmin run --rerun`, for a new charge of up to ε = "
        f"{account.run.config.privacy.epsilon:g}."
    )
