"""A run's model on its test units, exactly. The results are outside the guarantee and stay in private/."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from torch import nn

from mixmin.config.data import Data, Private
from mixmin.config.names import public_name
from mixmin.data.records import Records
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.evaluation.bootstrap import CONFIDENCE, Array, Estimate
from mixmin.evaluation.geometry import feature_change, suggestion, utilisation
from mixmin.evaluation.measure import Entries, HeldOut, Scored
from mixmin.evaluation.stored import EVALUATION, write_evaluation
from mixmin.evaluation.subgroups import compare_groups, groups_of
from mixmin.privacy.ledger import Charge
from mixmin.progress import log
from mixmin.runs import stages
from mixmin.runs.fingerprint import has_same_records
from mixmin.runs.folder import PREVIOUS
from mixmin.runs.run import Run
from mixmin.runs.status import charge_behind
from mixmin.runs.unit_ids import require_stable_ids, were_read
from mixmin.runs.upstream import require_trained
from mixmin.storage import digest_files, read_json

_GEOMETRY_RECORDS, _GEOMETRY_RESAMPLES, _PROBE_RECORDS = 2_000, 1_000, 10_000
_LAYOUT = (
    "input",
    "labels",
    "duration",
    "event",
    "series",
    "unit",
    "aliases",
    "uncertain",
    "blank",
    "decimal",
    "skip_unreadable",
    "dicom_tag",
)


def _charge_of_model(run: Run) -> Charge | None:
    def checked() -> Charge | None:
        require_trained(run, charge := charge_behind(run, stages.MODEL))
        return charge

    return run.ranks.from_leader(checked)


def assess(run: Run) -> Entries:
    """Write private/evaluation.json, and return what it holds."""
    measure, options = run.task.measure, run.config.evaluation
    charge = _charge_of_model(run)
    with run.timed("evaluate"):
        records = run.test_records(options.columns)
        if not len(records):
            raise InputError("there are no test records; they come from split.test or private.test")
        groups = {
            column: groups_of(column, records.attributes[column], options.bands.get(column, ()))
            for column in options.columns
        }
        others = {name: _read_external(run, name, spec) for name, spec in options.external.items()}
        if (
            charge
            and run.config.privacy.epsilon
            and not has_same_records(charge.fingerprint, run.private_data.records)
        ):
            run.ranks.from_leader(lambda: _require_unseen(run, charge, records))
        model = run.task.load(run.model)
        scored, validation = _finite(score(run, model, records)), _validation(run, model)
        entries, parts = measure.assess(scored, validation, options.resamples)
        evaluation = {
            "format": 1,
            "private": run.config.not_private_because is None,
            "headline": measure.headline,
            "higher_is_better": measure.higher_is_better,
            **scored.sizes(),
            **entries,
            "before_finetuning": _before_finetuning(run, records, parts)
            if run.config.privacy.epsilon and run.backbone.exists()
            else None,
            "last_release": _beside(
                run, run.task.apply_release(PREVIOUS, run.folder.previous, records), scored, parts
            )
            if run.folder.previous.exists()
            else None,
            "curves": run.task.curves(run.task.load(run.backbone), model)
            if run.config.private.columns and run.backbone.exists()
            else [],
            "subgroups": {
                column: compare_groups(measure, scored, own, options.resamples)
                for column, own in groups.items()
            },
            "external": {
                name: _assess_external(run, name, model, own, validation) for name, own in others.items()
            },
            "geometry": _geometry(run, model, records, scored) if options.geometry else None,
            "confidence": CONFIDENCE,
            "resamples": options.resamples,
            "run": _description(run),
            "inputs": _inputs(run, records),
        }
        run.ranks.from_leader(lambda: write_evaluation(run.folder.private, evaluation, parts))
    return evaluation


def _require_unseen(run: Run, charge: Charge, test: Records[Any]) -> None:
    """The data has changed since finetuning, and metrics of units that were trained on would flatter."""
    try:
        require_stable_ids(run.folder.output_of(charge), run.private_data.records, has_changed=True)
        is_unseen = not were_read(run.folder.output_of(charge), test.split_ids)
    except PrivacyRefusal:
        is_unseen = False
    if not is_unseen:
        raise PrivacyRefusal(
            "the private data has changed since finetune, and the test set may hold units that were trained "
            "on, under their own or other ids. Put the data back; new records can go in evaluation.external"
        )


def is_current(run: Run) -> bool:
    """An evaluation may hold more than the config asks for, since flags may have added to it."""
    _charge_of_model(run)
    now, path = _inputs(run, run.test_records()), run.folder.private / EVALUATION
    stored: Entries = run.ranks.from_leader(
        lambda: read_json(path).get("inputs", {}) if path.exists() else {}
    )
    return all(stored.get(key) == value for key, value in now.items() if key != "settings") and all(
        stored["settings"].get(key) == value for key, value in now["settings"].items()
    )


def _inputs(run: Run, records: Records[Any]) -> Entries:
    return {
        "folder": run.folder.release.name,
        "model": digest_files(run.model),
        "test_records": records.digest(),
        "settings": run.config.evaluation.model_dump(mode="json", exclude_defaults=True, exclude={"release"}),
    }


def score(run: Run, model: nn.Module, records: Records[Any]) -> Scored:
    units, owners = records.units()
    return Scored(run.task.apply(model, records), records.labels, owners, len(units))


def _validation(run: Run, model: nn.Module) -> HeldOut:
    """The validation records, or else some of those that the model was trained on."""

    @cache
    def scored() -> Scored | None:
        if not len(records := run.partition(run.private_data.records, "validation")):
            records = run.partition(run.private_data.records, "train")
            records = records.select(_sample(len(records), _PROBE_RECORDS))
        return _finite(score(run, model, records)) if len(records) else None

    return scored


def _before_finetuning(run: Run, records: Records[Any], after: Estimate) -> Entries:
    backbone = run.task.load(run.backbone)
    scored = score(run, backbone, records)
    return _beside(run, scored.outputs, scored, after, _validation(run, backbone))


def _beside(
    run: Run, outputs: Array, like: Scored, after: Estimate, validation: HeldOut = lambda: None
) -> Entries:
    """Another model's metrics, and the headline's change since, paired over the same resamples of units."""
    measure = run.task.measure
    entries, before = measure.assess(
        replace(like, outputs=outputs), validation, run.config.evaluation.resamples
    )
    change = (after - before).macro()
    low, high = change.interval()
    rose, fell = ("better", "worse") if measure.higher_is_better else ("worse", "better")
    verdict = rose if low > 0 else fell if high < 0 else "unclear"
    entries.pop("classes", None)
    return entries | {"change": change.as_json(), "verdict": verdict}


def _finite(scored: Scored) -> Scored:
    if not np.isfinite(scored.outputs).all():
        raise InputError(
            "the model's outputs are not all finite, so training diverged; lower the learning rates"
        )
    return scored


def _description(run: Run) -> Entries:
    config = run.config
    return {
        "task": config.task,
        "modality": config.input_kind,
        "unit": config.private.unit_name,
        "data_set": config.private.name,
        "model": public_name(config.model.name),
        "mixture": config.mixture.method,
        "finetune": config.finetune.method,
    }


def _read_external(run: Run, name: str, spec: Data) -> Records[Any]:
    private = run.config.private
    layout = {} if spec.preset else {key: getattr(private, key) for key in _LAYOUT}
    own = {key: getattr(spec, key) for key in spec.model_fields_set}
    try:
        records = run.task.read(Private(name=name, classes=private.classes, **(layout | own)))
    except InputError as error:
        raise InputError(f"evaluation.external.{name}: {error}") from error
    return records


def _assess_external(
    run: Run, name: str, model: nn.Module, records: Records[Any], held_out: HeldOut
) -> Entries:
    shared = set(records.contents) & set(run.private_data.records.contents)
    overlaps = bool(shared or run.task.public.overlaps(records))
    if overlaps:
        log.warning("some records of evaluation.external.%s are in this run's data too", name)
    scored = _finite(score(run, model, records))
    entries, _ = run.task.measure.assess(scored, held_out, run.config.evaluation.resamples)
    return scored.sizes() | {"overlaps": overlaps} | entries


def _geometry(run: Run, model: nn.Module, records: Records[Any], scored: Scored) -> Entries:
    """The probe reads training records without privacy. Only its AUROC is kept, and only in private/."""
    task = run.task
    resamples = min(run.config.evaluation.resamples, _GEOMETRY_RESAMPLES)
    rows = _sample(len(records), _GEOMETRY_RECORDS)
    backbone = task.load(run.backbone)
    before, after = (task.embed(one, records.select(rows)) for one in (backbone, model))
    # Columns that finetuning has found had no features before it.
    geometry = feature_change(
        before if before.shape == after.shape else after, after, scored.owners[rows], resamples
    )

    def training() -> tuple[Array, Array]:
        own = run.partition(run.private_data.records, "train")
        own = own.select(_sample(len(own), _PROBE_RECORDS))
        return task.embed(model, own), own.labels

    probe = task.measure.probe(training)
    if probe is not None:
        geometry |= utilisation(task.measure, scored, probe(task.embed(model, records)), resamples)
    return geometry | {
        "suggestion": suggestion(geometry, has_body=run.config.model.name not in ("additive", "linear"))
    }


def _sample(length: int, most: int) -> Array:
    return np.sort(np.random.default_rng(0).permutation(length)[:most])
