"""The table of stages. Each result in a release is built on those before it here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mixmin.data.records import Records
from mixmin.privacy.plan import FINETUNE, LEARN_WEIGHTS, SELECT, TEST_METRICS
from mixmin.runs import backbone, fingerprint, folder, trial, upstream, weights_file
from mixmin.runs.fingerprint import GIVEN_INPUTS, PRETRAIN, Fingerprint, of_public, of_records, settings
from mixmin.runs.run import Run
from mixmin.runs.scores import private_records_if_any
from mixmin.storage import digest_files


@dataclass(frozen=True)
class StageSpec:
    name: str
    """As the ledger and the plan know it."""
    result: str
    """Its file or folder in the release."""
    already: str
    """What to say if there is nothing to do."""
    fingerprint: Callable[[Run], Fingerprint] = lambda run: {}
    check: Callable[[Run, upstream.Charges], None] = lambda run, charges: None
    """Refuses, even under `--rerun`, to build on what is in the release."""
    trial: Callable[[Run], object] = lambda run: None
    """Tries what could fail after the charge."""
    records: Callable[[Run], Records[Any]] | None = None
    """The private records that it reads, if it is charged."""
    scores: Records[Any] | None = None
    """The user's own, where those records are of them."""
    digest: Callable[[Path], str | None] = digest_files
    """How the ledger knows the result."""


def _private_data(run: Run) -> Fingerprint:
    if not run.config.privacy.epsilon:
        return {}
    data = run.private_data
    return fingerprint.of_private(data.records) | fingerprint.of_inputs(data.with_charged, GIVEN_INPUTS)


SELECTION = StageSpec(
    SELECT,
    folder.SELECTION,
    "The winner has been chosen already.",
    records=lambda run: run.partition(run.private_data.records, "validation"),
)
WEIGHTS = StageSpec(
    LEARN_WEIGHTS,
    folder.WEIGHTS,
    "The weights have been learned already.",
    fingerprint=lambda run: (
        settings(run.config, LEARN_WEIGHTS)
        | of_public(run.task.public)
        | _private_data(run)
        | ({fingerprint.COMMIT: run.initial.commit} if run.initial.commit else {})
    ),
    check=upstream.check_for_weights,
    trial=trial.try_later_stages,
    records=lambda run: run.read_by(LEARN_WEIGHTS, run.private_data.records),
    digest=weights_file.learned_digest,
)
BACKBONE = StageSpec(
    PRETRAIN,
    folder.BACKBONE,
    "The backbone has been pretrained already.",
    fingerprint=backbone.pretraining_fingerprint,
    check=upstream.check_for_backbone,
    trial=trial.try_pretraining,
)
MODEL = StageSpec(
    FINETUNE,
    folder.MODEL,
    "The model has been finetuned already.",
    fingerprint=lambda run: (
        settings(run.config, FINETUNE)
        | _private_data(run)
        | {fingerprint.THE_BACKBONE: digest_files(run.backbone)}
        # The backbone serves the public rows in any order, but finetuning samples them by position.
        | {fingerprint.PUBLIC_ORDER: run.task.public.digest}
    ),
    check=upstream.check_for_model,
    trial=backbone.keep_backbone,
    records=lambda run: run.read_by(FINETUNE, run.private_data.records),
)
METRICS = StageSpec(
    TEST_METRICS,
    folder.METRICS,
    "The metrics have been released already.",
    fingerprint=lambda run: (
        settings(run.config, FINETUNE)
        | of_public(run.task.public)
        | {fingerprint.THE_MODEL: digest_files(run.model)}
        | {
            f"evaluation.{key}": str(aim)
            for key, aim in run.config.evaluation.model_dump(
                include={"sensitivity"}, exclude_defaults=True
            ).items()
        }
        | of_records(fingerprint.TEST_RECORDS, run.test_records())
    ),
    check=upstream.check_for_metrics,
    records=lambda run: run.test_records(),
)
STAGES = (SELECTION, WEIGHTS, BACKBONE, MODEL, METRICS)


def around(spec: StageSpec) -> tuple[tuple[StageSpec, ...], tuple[StageSpec, ...]]:
    """The stages before `spec`, and those after it."""
    index = [stage.name for stage in STAGES].index(spec.name)
    return STAGES[:index], STAGES[index + 1 :]


def weights_from(scores: Records[Any]) -> StageSpec:
    """The first stage on a user's own scores. It needs neither the public data nor the private."""
    return replace(
        WEIGHTS,
        fingerprint=lambda run: (
            settings(run.config, LEARN_WEIGHTS)
            | of_records(fingerprint.SCORES, scores)
            | fingerprint.of_inputs(private_records_if_any(run))
        ),
        check=lambda run, charges: None,
        trial=lambda run: run.initial,
        scores=scores,
        records=lambda run: run.read_by(LEARN_WEIGHTS, scores),
    )
