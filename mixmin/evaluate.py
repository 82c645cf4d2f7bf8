"""After the stages: how good is the model on units that it has never seen?"""

if __name__ == "__main__":  # Before the imports, so that help and mistakes are quick.
    from mixmin.cli import main_of

    main_of("evaluate")

from typing import Any

from mixmin.assessment import assess, score
from mixmin.errors import InputError
from mixmin.evaluation.bootstrap import CONFIDENCE
from mixmin.privacy.plan import TEST_METRICS
from mixmin.runs import stages
from mixmin.runs.fingerprint import THE_MODEL
from mixmin.runs.run import ConfigLike, Run, open_run
from mixmin.runs.stage import open_stage
from mixmin.runs.weights import mixture_weights

__all__ = ["evaluate"]


def evaluate(config: ConfigLike, *, rerun: bool = False) -> dict[str, Any]:
    """Write private/evaluation.json, and return what it holds. It is exact, and outside the guarantee.

    With `evaluation.release`, also write the release's metrics.json, which is noisy and inside it.

    Args:
        config: a `Config`, a dict of its keys, or the path of its file.
        rerun: release the metrics again, with new noise and a new charge.
    """
    with open_run(config) as run:
        if rerun and not run.config.evaluation.release:
            raise InputError("--rerun draws the released metrics again, and needs --release")
        evaluation = assess(run)
        if run.config.evaluation.release:
            _measure_privately(run, rerun)
        return evaluation


def _measure_privately(run: Run, rerun: bool) -> None:
    """Guarantee: a test unit reaches the metrics by one Gaussian mechanism, and any other by the model."""
    with open_stage(run, stages.METRICS, rerun=rerun) as stage:
        if stage.pending:
            model, config = run.task.load(run.model), run.config
            expected_units = (config.private.num_units or 0) * config.test_share or None
            on_public = run.task.apply_to_public(model, mixture_weights(run))
            measure = run.task.measure.publisher(on_public, expected_units)
            scored = score(run, model, stage.records)
            header = {
                "format": 1,
                "private": config.not_private_because is None,
                "model": stage.status.fingerprint[THE_MODEL],
                "confidence": CONFIDENCE,
            }
            with stage.charge() as budget:
                stage.save(header | measure(scored, budget.mechanism(TEST_METRICS), budget.key(TEST_METRICS)))
