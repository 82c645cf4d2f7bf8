"""Stage 3: DP-SGD on the private data."""

if __name__ == "__main__":  # Before the imports, so that help and mistakes are quick.
    from mixmin.cli import main_of

    main_of("finetune")

from pathlib import Path

from mixmin.runs import stages
from mixmin.runs.results import write_model
from mixmin.runs.run import ConfigLike, open_run
from mixmin.runs.stage import open_stage
from mixmin.runs.training import finetune_model, try_finetuning
from mixmin.runs.weights import mixture_weights

__all__ = ["finetune"]


def finetune(config: ConfigLike, *, rerun: bool = False) -> Path:
    """Write the release's model/ and its statement, and return the model's path.

    Args:
        config: a `Config`, a dict of its keys, or the path of its file.
        rerun: run again, with new noise and a new charge.
    """
    with open_run(config, rerun=rerun) as run, open_stage(run, stages.MODEL, rerun=rerun) as stage:
        if stage.pending:
            model, weights = run.task.load(run.backbone), mixture_weights(run)
            if run.plan.queries:
                try_finetuning(run, model, weights, stage.records)
            with stage.charge() as budget:
                if run.plan.queries:
                    finetune_model(run, model, weights, stage.records, budget, checkpoint=stage.checkpoint)
                stage.save(model, write_model)
    return run.model
