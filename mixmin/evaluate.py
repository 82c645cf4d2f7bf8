"""After the stages: how good is the model on units that it has never seen?"""

if __name__ == "__main__":  # Before the imports, so that help and mistakes are quick.
    from mixmin.cli import main_of

    main_of("evaluate")

from typing import Any

from mixmin.errors import InputError
from mixmin.evaluation.measure import Scored
from mixmin.runs.account import Account
from mixmin.runs.folder import MODEL
from mixmin.runs.run import ConfigLike, open_run
from mixmin.storage import write_json

__all__ = ["evaluate"]


def evaluate(config: ConfigLike) -> dict[str, Any]:
    """Write private/evaluation.json, and return what it holds. It is outside the guarantee.

    Args:
        config: a `Config`, or the path of its file.
    """
    with open_run(config) as run:
        if not (run.folder.release / MODEL).exists():
            raise InputError(f"there is no model at {run.folder.release / MODEL}; `mixmin run` makes one")
        account = Account(run)
        records = account.test_records()
        if not len(records):
            raise InputError("there are no test records; they come from split.test or private.test")
        units, owners = records.units()
        outputs = run.task.apply(run.task.load(run.folder.release / MODEL), records)
        entries, _ = run.task.measure.assess(
            Scored(outputs, records.labels, owners, len(units)), None, run.config.evaluation.resamples
        )
        result = {"format": 1, "private": account.is_private, "num_units": len(units), **entries}
        run.ranks.from_leader(lambda: write_json(run.folder.private / "evaluation.json", result))
        return result
