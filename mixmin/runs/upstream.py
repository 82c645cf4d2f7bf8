"""May a stage build on what is in the release?"""

from __future__ import annotations

from mixmin.data.apart import require_public_apart
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.privacy.ledger import Charge
from mixmin.privacy.plan import FINETUNE, LEARN_WEIGHTS
from mixmin.runs.backbone import changes_since_pretraining
from mixmin.runs.fingerprint import (
    PRIVATE_DATA,
    SCORES,
    changes,
    has_same_records,
    listed,
    of_public,
    of_records,
    settings,
    settings_in,
)
from mixmin.runs.folder import SELECTION, WEIGHTS
from mixmin.runs.run import Run
from mixmin.runs.unit_ids import require_stable_ids
from mixmin.runs.weights import backbone_lineage, uncapped_table
from mixmin.runs.weights_file import were_learned

Charges = dict[str, Charge]
"""Those behind the earlier results in the release, by stage."""


def check_for_weights(run: Run, _: Charges) -> None:
    require_public_apart(run.config)


def check_for_backbone(run: Run, _: Charges) -> None:
    require_public_apart(run.config)
    uncapped_table(run)
    backbone_lineage(run)


def check_for_model(run: Run, charges: Charges) -> None:
    """Guarantee: the backbone owes nothing to the private data but its start's lineage and the output of
    `charges`, which were either calibrated together with this finetuning or read none of its units."""
    check_for_backbone(run, charges)
    method, weights = run.config.mixture.method, run.folder.release / WEIGHTS
    if method == "learned":
        _check_weights(run, charges.get(LEARN_WEIGHTS))
    elif were_learned(weights):
        raise PrivacyRefusal(
            f"{weights} was learned from private data, and mixture.method is now {method}; run pretrain "
            "again first, which is free"
        )
    changed = changes_since_pretraining(run)
    if changed is None:
        raise InputError(f"there is no backbone at {run.backbone}; run pretrain first")
    if changed:
        raise PrivacyRefusal(
            f"since pretrain ran, this has changed: {listed(changed)}. Put it back, or run pretrain again "
            "first, which is free"
        )


def check_for_metrics(run: Run, charges: Charges) -> None:
    """Guarantee: no test unit was read by `charges`, and they are all that the model cost."""
    require_trained(run, charges.get(FINETUNE))
    if FINETUNE not in charges:
        raise PrivacyRefusal(f"the ledger {run.account.ledger.path} has no charge for {run.model}")
    check_for_model(run, charges)
    # A fixed test set was checked against the records that were trained on, and under another id a unit
    # hashes anew. `check_for_model` has looked for such ids in the weights' own partition.
    for charge in charges.values():
        if not run.config.private.test and charge.queries[0].partition == "weights":
            continue
        if PRIVATE_DATA not in charge.fingerprint:
            raise PrivacyRefusal(
                "the weights came from --scores, so nothing shows that they read no test unit. With "
                "--scores, metrics can be released under parallel composition and split.test only"
            )
        if not has_same_records(charge.fingerprint, run.private_data.records):
            raise PrivacyRefusal(
                f"{charge.stage} read other records than the private data now holds, so nothing shows that "
                "the test set shares no unit with them. Put the data back, or run all stages again"
            )


def require_trained(run: Run, charge: Charge | None) -> None:
    """With other settings or another split key, the test partition could hold units that were trained on."""
    account = run.account
    if not run.model.exists():
        raise InputError(f"there is no model at {run.model}; `mixmin run` makes one")
    if (run.folder.release / SELECTION).exists():
        # A sweep's winner was charged in a folder of its own. The ledger's pins still hold the test units.
        if account.is_private:
            account.ledger.quote(account.data_set, SELECTION, ())
    elif charge is None:
        if run.config.privacy.insecure_seed is None:
            raise PrivacyRefusal(
                f"the ledger {account.ledger.path} has no charge for {run.model}, so nothing says which "
                "units it has seen. If it was edited, finetune puts it back; otherwise restore the ledger"
            )
    elif changed := changes(settings_in(charge.fingerprint), settings(run.config, FINETUNE)):
        raise InputError(
            f"since finetune ran, this has changed: {listed(changed)}. Put it back to evaluate {run.model}"
        )


def changes_since_learning(run: Run, charge: Charge) -> list[str]:
    changed = changes(settings_in(charge.fingerprint), settings(run.config, LEARN_WEIGHTS))
    if SCORES in charge.fingerprint:
        return changed
    data = of_public(run.task.public) | of_records(PRIVATE_DATA, run.private_data.records)
    return changed + [name for name in changes(charge.fingerprint, data, finished=True) if name in data]


def changes_to_weights(run: Run, charges: Charges) -> list[str]:
    """Weights from other settings are safe to build on, but a new charge for that must be asked for."""
    return changes_since_learning(run, charges[LEARN_WEIGHTS]) if LEARN_WEIGHTS in charges else []


def _check_weights(run: Run, charge: Charge | None) -> None:
    if charge is None:
        raise PrivacyRefusal(
            f"the ledger {run.account.ledger.path} has no charge for the weights in "
            f"{run.folder.release / WEIGHTS}. If they were edited, learn_weights puts them back. If the "
            "ledger is lost, so is the split key, and finetune cannot keep clear of the units that they "
            "were learned from"
        )
    if charge.released and charge.queries and charge.cohort != run.account.data_set.cohort:
        raise PrivacyRefusal(
            f"the weights in {run.folder.release / WEIGHTS} were learned from other units than this run's; "
            "run learn_weights again with --rerun"
        )
    changed, planned = changes_since_learning(run, charge), run.plan.query(LEARN_WEIGHTS)
    same_units = all(
        (query.partition, query.interval) == (planned.partition, planned.interval) for query in charge.queries
    )
    if not same_units or (charge.plan != run.plan_name and planned.partition != "weights"):
        raise PrivacyRefusal(
            f"since learn_weights ran, this has changed: {listed(changed or ['the partition'])}. Put it "
            "back, or run all stages again with `mixmin run --rerun`, for a new charge of up to ε = "
            f"{run.config.privacy.epsilon:g}."
        )
    if planned.partition == "weights" and (SCORES in charge.fingerprint or PRIVATE_DATA in changed):
        has_changed = PRIVATE_DATA in changed
        require_stable_ids(run.folder.output_of(charge), run.private_data.records, has_changed=has_changed)
