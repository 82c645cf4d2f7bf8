"""Stage 3: DP-SGD on the private data."""

if __name__ == "__main__":  # Before the imports, so that help and mistakes are quick.
    from mixmin.cli import main_of

    main_of("finetune")

from dataclasses import replace
from pathlib import Path

from mixmin.config.schema import Finetune
from mixmin.privacy.ledger import Charge
from mixmin.privacy.plan import FINETUNE, REFIT
from mixmin.progress import log
from mixmin.runs.account import Account
from mixmin.runs.card import release_card, release_statement, statement_of, write_statement
from mixmin.runs.folder import BACKBONE, MODEL, STATEMENT
from mixmin.runs.inputs import PRIVATE_DATA, settings
from mixmin.runs.lineage import inherited_guarantees
from mixmin.runs.run import ConfigLike, Run, open_run
from mixmin.runs.stage import PrivateStage
from mixmin.runs.upstream import charges_upstream
from mixmin.runs.weights import mixture_weights
from mixmin.storage import digest_files
from mixmin.training.checkpoint import Checkpoint
from mixmin.training.private import PrivateTrainer, spending

__all__ = ["finetune"]


def finetune(config: ConfigLike, *, rerun: bool = False) -> Path:
    """Write the release's model/, its statement and its card, and return the model's path.

    Args:
        config: a `Config`, or the path of its file.
        rerun: run again, with new noise and a new charge.
    """
    with open_run(config) as run:
        account, release = Account(run), run.folder.release
        inherited_guarantees(run.config)
        upstream = charges_upstream(account, rerun=rerun)
        inputs = settings(run.config, FINETUNE) | {
            PRIVATE_DATA: run.private_data.records.digest(),
            "the backbone": digest_files(release / BACKBONE),
        }
        spent = [query for charge in upstream for query in charge.queries]
        stage = PrivateStage(account, FINETUNE, inputs, rerun=rerun, upstream=spent)
        if stage.is_done:
            log.info("The model has been finetuned already.")
        else:
            with run.timed(FINETUNE):
                _train(account, stage, upstream)

        if not stage.is_published:
            run.ranks.from_leader(lambda: run.folder.withdraw_after(BACKBONE))
        statement = statement_of(account, [*upstream, stage.charge, *account.charges_after(FINETUNE)])
        release_statement(account, statement)
        stage.publish()
        release_card(account, statement)
        log.info("%s is %s", release, statement.headline())
        return release / MODEL


def _train(account: Account, stage: PrivateStage, upstream: list[Charge]) -> None:
    run, task, delta = account.run, account.run.task, account.terms.delta
    model, weights = task.load(run.folder.release / BACKBONE), mixture_weights(run)
    records = account.partition(run.private_data.records, account.plan.query(FINETUNE).partition)
    job = task.finetuning(model, weights)
    trainer, examples = PrivateTrainer.prepare(job, run.config, run.ranks), job.examples(records)
    with stage.charged() as paid:
        mechanism, num_units = paid.query(FINETUNE).mechanism, paid.expected_units(len(examples.tags))
        checkpoint = Checkpoint(paid.checkpoints / f"{FINETUNE}.safetensors", run.ranks.leads)
        status = spending(mechanism, delta)
        trainer.train(
            examples, mechanism, paid.key(FINETUNE), num_units, status=status, checkpoint=checkpoint
        )
        job.finish()
        if run.config.finetune.refit_share:
            head_only = _for_refitting(run)
            job = head_only.task.finetuning(model, weights)
            trainer = PrivateTrainer.prepare(job, head_only.config, run.ranks)
            trainer.train(job.examples(records), paid.query(REFIT).mechanism, paid.key(REFIT), num_units)
            job.finish()
        statement = statement_of(account, [*upstream, paid.charge])

        def save() -> None:
            task.save(model, paid.output)
            write_statement(paid.output / STATEMENT, account, statement)

        run.ranks.from_leader(save)


def _for_refitting(run: Run) -> Run:
    kept = run.config.finetune.model_dump(include={"clip_norm", "class_weights", "max_records_per_unit"})
    return replace(run, config=run.config.model_copy(update={"finetune": Finetune(method="head", **kept)}))
