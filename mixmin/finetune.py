"""Stage 3: DP-SGD on the private data."""

if __name__ == "__main__":  # Before the imports, so that help and mistakes are quick.
    from mixmin.cli import main_of

    main_of("finetune")

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from mixmin.config.schema import Finetune
from mixmin.data.apart import require_public_apart
from mixmin.data.records import Records
from mixmin.privacy.clipping import check_model
from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.privacy.ledger import Charge
from mixmin.privacy.mechanism import Observer
from mixmin.privacy.plan import FINETUNE, REFIT
from mixmin.progress import log
from mixmin.runs.account import Account
from mixmin.runs.card import release_card, release_statement, statement_of
from mixmin.runs.folder import BACKBONE, MODEL, STATEMENT
from mixmin.runs.inputs import PRIVATE_DATA, settings
from mixmin.runs.lineage import write_lineage
from mixmin.runs.run import ConfigLike, Run, open_run
from mixmin.runs.stage import Paid, PrivateStage
from mixmin.runs.upstream import charges_upstream, require_current_weights
from mixmin.runs.weights import mixture_weights
from mixmin.storage import digest_files, write_json
from mixmin.training.checkpoint import Checkpoint
from mixmin.training.jobs import Finetuning
from mixmin.training.private import PrivateTrainer, spending

__all__ = ["finetune"]


def finetune(config: ConfigLike, *, rerun: bool = False) -> Path:
    """Write the release's model/, its statement and its card, and return the model's path.

    Args:
        config: a `Config`, or the path of its file.
        rerun: run again, with new noise and a new charge.
    """
    with open_run(config) as run:
        require_public_apart(run.config)
        account, release = Account(run), run.folder.release
        upstream = charges_upstream(account)
        inputs = settings(run.config, FINETUNE) | {
            PRIVATE_DATA: run.private_data.records.digest(),
            "the backbone": digest_files(release / BACKBONE),
        }
        spent = [query for charge in upstream for query in charge.queries]
        stage = PrivateStage(account, FINETUNE, inputs, rerun=rerun, upstream=spent)
        if not stage.is_charged and not rerun:
            require_current_weights(account, upstream)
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
    run, task = account.run, account.run.task
    model, weights = task.load(run.folder.release / BACKBONE), mixture_weights(run)
    if run.config.finetune.refit_share:
        # What the refit would refuse, it refuses now.
        refit = _for_refitting(run).task.finetuning(task.load(run.folder.release / BACKBONE), weights)
        check_model(refit.module.eval(), refit.loss, refit.public)
    records = account.read_by(FINETUNE, run.private_data.records)
    finetuner = Finetuner.prepare(run, lambda phase: phase.task.finetuning(model, weights), records)
    with stage.charged() as paid:
        checkpoint = Checkpoint(paid.checkpoints / f"{FINETUNE}.safetensors", run.ranks.leads)
        finetuner.train(paid, checkpoint=checkpoint)
        statement = statement_of(account, [*upstream, paid.charge])

        def save() -> None:
            task.save(model, paid.output)
            write_json(paid.output / STATEMENT, statement.as_json())
            write_lineage(paid.output, [account.origin(paid.charge, statement.epsilon), *run.start_lineage])

        run.ranks.from_leader(save)


@dataclass(frozen=True)
class Finetuner:
    """All that the stage does to the model, without its ledger and files. The audits drive it too."""

    run: Run
    job_of: Callable[[Run], Finetuning]
    records: Records[Any]
    trainer: PrivateTrainer
    examples: UnitExamples

    @classmethod
    def prepare(cls, run: Run, job_of: Callable[[Run], Finetuning], records: Records[Any]) -> Self:
        trainer = PrivateTrainer.prepare(job_of(run), run.config, run.ranks)
        return cls(run, job_of, records, trainer, trainer.job.examples(records))

    def train(
        self, paid: Paid, *, checkpoint: Checkpoint | None = None, observer: Observer | None = None
    ) -> None:
        config = self.run.config
        mechanism, num_units = paid.query(FINETUNE).mechanism, paid.expected_units(len(self.examples.tags))
        self.trainer.train(
            self.examples,
            mechanism,
            paid.key(FINETUNE),
            num_units,
            status=spending(mechanism, config.privacy.delta),
            checkpoint=checkpoint,
            observer=observer,
        )
        self.trainer.job.finish()
        if config.finetune.refit_share:
            head = self.prepare(_for_refitting(self.run), self.job_of, self.records)
            mechanism = paid.query(REFIT).mechanism
            head.trainer.train(head.examples, mechanism, paid.key(REFIT), num_units, observer=observer)
            head.trainer.job.finish()


def _for_refitting(run: Run) -> Run:
    kept = run.config.finetune.model_dump(include={"clip_norm", "class_weights", "max_records_per_unit"})
    return replace(run, config=run.config.model_copy(update={"finetune": Finetune(method="head", **kept)}))
