"""Stage 2: train the backbone on the public mixture. It needs neither the private data nor the ledger."""

if __name__ == "__main__":  # Before the imports, so that help and mistakes are quick.
    from mixmin.cli import main_of

    main_of("pretrain")

from pathlib import Path

from mixmin.runs import stages
from mixmin.runs.results import write_backbone
from mixmin.runs.run import ConfigLike, open_run
from mixmin.runs.stage import open_stage
from mixmin.runs.training import pretrain_model
from mixmin.runs.weights import mixture_weights

__all__ = ["pretrain"]


def pretrain(config: ConfigLike, *, rerun: bool = False) -> Path:
    """Write the release's backbone/, and return its path. It trains again only if its inputs have changed.

    Args:
        config: a `Config`, a dict of its keys, or the path of its file.
        rerun: train again in any case, even if a model that was paid for rests on the present backbone.
    """
    with open_run(config, rerun=rerun) as run, open_stage(run, stages.BACKBONE, rerun=rerun) as stage:
        if stage.pending:
            model, weights = run.task.initial_model(), mixture_weights(run)
            pretrain_model(run, model, weights, run.config.pretrain, stage.checkpoint)
            stage.save(model, write_backbone)
    return run.backbone
