"""Stage 3: DP-SGD on the private data."""

if __name__ == "__main__":  # Before the imports, so that help and mistakes are quick.
    from mixmin.cli import main_of

    main_of("finetune")

from pathlib import Path

from mixmin.runs import stages
from mixmin.runs.run import ConfigLike, open_run
from mixmin.runs.training import Finetuner

__all__ = ["finetune"]


def finetune(config: ConfigLike, *, rerun: bool = False) -> Path:
    """Write the release's model/ and its statement, and return the model's path.

    Args:
        config: a `Config`, a dict of its keys, or the path of its file.
        rerun: run again, with new noise and a new charge.
    """
    with open_run(config, rerun=rerun) as run, run.stage(stages.MODEL, rerun=rerun) as stage:
        if stage.pending:
            model = run.task.load(run.backbone)
            finetuner = Finetuner.of_stage(stage, model) if run.plan.queries else None
            with stage.charge() as budget:
                if finetuner:
                    finetuner.train(budget, checkpoint=stage.checkpoint)
                stage.save(model)
    return run.model
