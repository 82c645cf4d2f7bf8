"""Before finetuning: are the weights and the backbone in the release those that this config would make?"""

from __future__ import annotations

from mixmin.errors import InputError, PrivacyRefusal
from mixmin.privacy.ledger import Charge
from mixmin.privacy.plan import LEARN_WEIGHTS
from mixmin.runs.account import PRODUCTS, Account
from mixmin.runs.backbone import changes_since_pretraining
from mixmin.runs.folder import BACKBONE, WEIGHTS
from mixmin.runs.inputs import PRIVATE_DATA, PUBLIC_DATA, SCORES, VERSION, changes, listed, settings
from mixmin.runs.weights import uncapped_table


def charges_upstream(account: Account, *, rerun: bool) -> list[Charge]:
    """The charges that the backbone rests on.

    Guarantee: the backbone owes nothing to the private data but the output of these charges, and they were
    either calibrated together with this finetuning or read none of its units.
    """
    run = account.run
    uncapped_table(run)
    charges = [_charge_of_weights(account, rerun)] if run.config.mixture.method == "learned" else []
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
            f"since pretrain ran, this has changed: {listed(changed)}. Put it back, or run pretrain again first, which is free"
        )
    return charges


def changes_since_learning(account: Account, charge: Charge) -> list[str]:
    run = account.run
    now = settings(run.config, LEARN_WEIGHTS)
    if SCORES not in charge.inputs:
        now |= {PUBLIC_DATA: run.task.public_digest, PRIVATE_DATA: run.private_data.records.digest()}
    return [key for key in changes(charge.inputs, now) if key not in (SCORES, VERSION)]


def _charge_of_weights(account: Account, rerun: bool) -> Charge:
    run, charge = account.run, account.paid_for(LEARN_WEIGHTS)
    if charge is None:
        raise PrivacyRefusal(
            f"the ledger {account.ledger.path} has no charge for the weights in {run.folder.release / WEIGHTS}. If they "
            "were edited, learn_weights puts them back. If the ledger is lost, so is the split key, and finetune "
            "cannot keep clear of the units that they were learned from"
        )
    changed = changes_since_learning(account, charge)
    planned = account.plan.query(LEARN_WEIGHTS)
    same_units = all(
        (query.partition, query.interval) == (planned.partition, planned.interval) for query in charge.queries
    )
    fits = charge.plan == account.plan_name or (same_units and planned.partition == "weights")
    if not fits or (changed and not rerun):
        keep = " To keep the weights as they are, run finetune with --rerun." if fits else ""
        raise PrivacyRefusal(
            f"since learn_weights ran, this has changed: {listed(changed)}. Put it back, or run all stages again with "
            f"`mixmin run --rerun`, for a new charge of up to ε = {run.config.privacy.epsilon:g}.{keep}"
        )
    return charge
