"""After the stages: how good is the model on units that it has never seen?"""

if __name__ == "__main__":  # Before the imports, so that help and mistakes are quick.
    from mixmin.cli import main_of

    main_of("evaluate")

from typing import Any

from mixmin.errors import InputError
from mixmin.evaluation.assessment import assess
from mixmin.evaluation.release import release_metrics
from mixmin.runs.account import Account
from mixmin.runs.run import ConfigLike, open_run

__all__ = ["evaluate"]


def evaluate(config: ConfigLike, *, rerun: bool = False) -> dict[str, Any]:
    """Write private/evaluation.json, and return what it holds. It is exact, and outside the guarantee.

    With `evaluation.release`, also write the release's metrics.json, which is noisy and inside it.

    Args:
        config: a `Config`, or the path of its file.
        rerun: release the metrics again, with new noise and a new charge.
    """
    with open_run(config) as run:
        if rerun and not run.config.evaluation.release:
            raise InputError("--rerun draws the released metrics again, and needs --release")
        account = Account(run)
        evaluation = assess(account)
        if run.config.evaluation.release:
            release_metrics(account, rerun=rerun)
        return evaluation
