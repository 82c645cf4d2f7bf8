"""Stage 3: DP-SGD on the private data."""

if __name__ == "__main__":  # Before the imports, so that help and mistakes are quick.
    from mixmin.cli import main_of

    main_of("finetune")

from pathlib import Path

from mixmin.runs import stages
from mixmin.runs.run import ConfigLike, open_run
from mixmin.runs.training import Finetuner, check_finetuning
from mixmin.runs.weights import mixture_weights

__all__ = ["finetune"]


def finetune(config: ConfigLike, *, rerun: bool = False) -> Path:
    """Write the release's model/ and its statement, and return the model's path.

    Args:
        config: a `Config`, a dict of its keys, or the path of its file.
        rerun: run again, with new noise and a new charge.
    """
    with open_run(config) as run, run.stage(stages.MODEL, rerun=rerun) as stage:
        if stage.pending:
            model, weights = run.task.load(run.backbone), mixture_weights(run)
            if run.config.finetune.refit_share:
                check_finetuning(run, lambda: run.task.load(run.backbone), weights)
            finetuner = Finetuner.prepare(
                run, lambda phase: phase.task.finetuning(model, weights), stage.records
            )
            with stage.charge() as budget:
                finetuner.train(budget, checkpoint=stage.checkpoint)
                stage.save(model)
    return run.model
