"""Stage 2: train the backbone on the public mixture. It opens neither the private data nor the ledger."""

if __name__ == "__main__":  # Before the imports, so that help and mistakes are quick.
    from mixmin.cli import main_of

    main_of("pretrain")

from pathlib import Path

from mixmin.data.apart import require_public_apart
from mixmin.errors import Outdated
from mixmin.privacy.plan import FINETUNE
from mixmin.progress import log
from mixmin.runs.backbone import changes_since_pretraining, pretraining_inputs, stamp
from mixmin.runs.folder import BACKBONE, CARD, MODEL, STATEMENT, WEIGHTS
from mixmin.runs.inputs import listed
from mixmin.runs.run import ConfigLike, Run, open_run
from mixmin.runs.weights import backbone_lineage, mixture_weights, release_weights
from mixmin.storage import digest, remove
from mixmin.training.checkpoint import Checkpoint
from mixmin.training.plain import train_on_mixture

__all__ = ["pretrain"]


def pretrain(config: ConfigLike, *, rerun: bool = False) -> Path:
    """Write the release's backbone/, and return its path. It trains again only if its inputs have changed.

    Args:
        config: a `Config`, or the path of its file.
        rerun: train again in any case, even if a model that was paid for rests on the present backbone.
    """
    with open_run(config) as run:
        run.folder.require_no_winner()
        require_public_apart(run.config)
        backbone_lineage(run)  # Read before the start is loaded, and refused before anything is trained.
        changed = changes_since_pretraining(run)
        if changed == [] and not rerun:
            log.info("The backbone has been pretrained already.")
        else:
            if changed and not rerun:
                _keep_what_was_paid_for(run, changed)
            if changed == [] or not _bring_back(run):
                with run.timed("pretrain"):
                    _train(run)
        return run.folder.release / BACKBONE


def _train(run: Run) -> None:
    task, folder, settings = run.task, run.folder, run.config.pretrain
    model, weights = task.start(), mixture_weights(run)
    inputs = pretraining_inputs(run)
    checkpoints = folder.checkpoints / "pretrain"
    if settings.steps:
        checkpoint = Checkpoint(checkpoints / f"{digest(inputs)}.safetensors", run.ranks.leads)
        job = task.pretraining(model, weights)
        train_on_mixture(
            job, task.sources, weights, settings, seed=run.config.seed, ranks=run.ranks, checkpoint=checkpoint
        )

    def publish() -> None:
        with folder.writing(BACKBONE) as partial:
            task.save(model, partial)
            stamp(partial, run, inputs)
        remove(checkpoints)

    _make_way(run)
    run.ranks.from_leader(publish)


def _make_way(run: Run) -> None:
    run.ranks.from_leader(lambda: run.folder.withdraw_after(WEIGHTS))
    release_weights(run)
    if run.config.mixture.method != "learned":
        # What they covered has gone, and the new backbone may have another start.
        run.ranks.from_leader(lambda: run.folder.withdraw(CARD))
        run.ranks.from_leader(lambda: run.folder.withdraw(STATEMENT))


def _bring_back(run: Run) -> bool:
    """Training may not repeat bit for bit, and a model that was paid for is tied to its very backbone."""
    folder = run.folder
    shelved = run.ranks.from_leader(lambda: folder.superseded(BACKBONE))
    earlier = next((path for path in shelved if changes_since_pretraining(run, path) == []), None)
    if earlier is not None:
        log.info("Taking the backbone that was pretrained earlier with these inputs.")
        _make_way(run)
        run.ranks.from_leader(lambda: folder.publish(BACKBONE, earlier))
    return earlier is not None


def _keep_what_was_paid_for(run: Run, changed: list[str]) -> None:
    if (run.folder.release / MODEL).exists() or (run.folder.checkpoints / FINETUNE).exists():
        raise Outdated(
            f"since pretrain ran, this has changed: {listed(changed)}. Finetuning on the present backbone "
            "has been paid for. Put it back, or add --rerun: pretrain is free, but finetune must then "
            f"run again, for a new charge of up to ε = {run.config.privacy.epsilon:g}."
        )
