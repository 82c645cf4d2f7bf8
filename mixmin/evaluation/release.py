"""The private stage that buys publishable metrics from the test units."""

from __future__ import annotations

from mixmin.errors import PrivacyRefusal
from mixmin.evaluation.assessment import require_trained, score
from mixmin.evaluation.bootstrap import CONFIDENCE
from mixmin.evaluation.measure import Entries
from mixmin.privacy.ledger import Charge
from mixmin.privacy.plan import FINETUNE, TEST_METRICS
from mixmin.progress import log
from mixmin.runs.account import Account
from mixmin.runs.card import release_card, release_statement, statement_of
from mixmin.runs.folder import METRICS, MODEL, SELECTION
from mixmin.runs.inputs import PRIVATE_DATA, PUBLIC_DATA, settings
from mixmin.runs.stage import PrivateStage
from mixmin.runs.upstream import charges_upstream
from mixmin.runs.weights import mixture_weights
from mixmin.storage import digest_files, read_json, write_json


def release_metrics(account: Account, *, rerun: bool) -> Entries:
    """Write the release's metrics.json, and return what it holds.

    Guarantee: a test unit reaches it through one Gaussian mechanism, and any other only through the model.
    """
    run, release = account.run, account.run.folder.release
    run.folder.require_no_winner()
    require_trained(account)
    upstream, records = _charges_behind_the_model(account), account.test_records()
    inputs = settings(run.config, FINETUNE) | {
        "the model": digest_files(release / MODEL),
        "the test records": records.digest(),
        PUBLIC_DATA: run.task.public.digest,
    }
    spent = [query for charge in upstream for query in charge.queries]
    stage = PrivateStage(account, TEST_METRICS, inputs, rerun=rerun, upstream=spent)
    if stage.is_done:
        log.info("The metrics have been released already.")
    else:
        model, declared = run.task.load(release / MODEL), run.config.private.num_units
        expected_units = (declared or 0) * run.config.test_share or None
        publish = run.task.measure.publisher(
            run.task.apply_to_public(model, mixture_weights(run)), expected_units
        )
        scored = score(run, model, records)
        header = {
            "format": 1,
            "private": account.is_private,
            "model": inputs["the model"],
            "confidence": CONFIDENCE,
        }
        with stage.charged() as paid:
            mechanism, key = paid.query(TEST_METRICS).mechanism, paid.key(TEST_METRICS)
            run.ranks.from_leader(lambda: write_json(paid.output, header | publish(scored, mechanism, key)))

    statement = statement_of(account, [*upstream, stage.charge])
    release_statement(account, statement)
    stage.publish()
    release_card(account, statement)
    return run.ranks.from_leader(lambda: read_json(release / METRICS))


def _charges_behind_the_model(account: Account) -> list[Charge]:
    run, release = account.run, account.run.folder.release
    if (release / SELECTION).exists():
        raise PrivacyRefusal(
            f"{release} is a sweep's, and its statement covers all the candidates. Metrics can be released "
            "for a single run only"
        )
    finetuned = account.paid_for(FINETUNE)
    if finetuned is None:
        raise PrivacyRefusal(f"the ledger {account.ledger.path} has no charge for {release / MODEL}")
    charges = [*charges_upstream(account), finetuned]
    # Only for the records that were trained on is it known that no test unit is among them: a fixed test set
    # was checked against those, and under a respelt id a unit hashes anew. `charges_upstream` has looked for
    # respelt ids in the weights' own partition.
    for charge in charges:
        looked_at = not run.config.private.test and charge.queries[0].partition == "weights"
        if not looked_at and PRIVATE_DATA not in charge.inputs:
            raise PrivacyRefusal(
                "the weights came from --scores, so nothing shows that they read no test unit. With "
                "--scores, metrics can be released under parallel composition and split.test only"
            )
        if not looked_at and charge.inputs.get(PRIVATE_DATA) != run.private_data.records.digest():
            raise PrivacyRefusal(
                f"{charge.stage} read other records than the private data now holds, so nothing shows that "
                "the test set shares no unit with them. Put the data back, or run all stages again"
            )
    return charges
