"""A run's model on its test units, exactly. The results are outside the guarantee and stay in private/."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from torch import nn

from mixmin.config.data import Data, Private
from mixmin.config.names import public_name
from mixmin.data.records import Records
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.evaluation.bootstrap import CONFIDENCE, Array
from mixmin.evaluation.geometry import feature_change, suggestion, utilisation
from mixmin.evaluation.measure import Entries, HeldOut, Scored
from mixmin.evaluation.stored import EVALUATION, write_evaluation
from mixmin.evaluation.subgroups import compare_groups, groups_of
from mixmin.privacy.plan import FINETUNE
from mixmin.progress import log
from mixmin.runs.account import Account
from mixmin.runs.folder import BACKBONE, MODEL, SELECTION
from mixmin.runs.inputs import PRIVATE_DATA, changes, listed, settings
from mixmin.runs.run import Run
from mixmin.storage import digest_files, read_json

_GEOMETRY_RECORDS, _GEOMETRY_RESAMPLES, _PROBE_RECORDS = 2_000, 1_000, 10_000
_LAYOUT = ("input", "labels", "unit", "aliases", "uncertain", "blank", "skip_unreadable", "dicom_tag")


def require_trained(account: Account) -> None:
    """With other settings or another split key, the test partition could hold units that were trained on."""
    config, path = account.run.config, account.run.folder.release / MODEL
    if not path.exists():
        raise InputError(f"there is no model at {path}; `mixmin run` makes one")
    if (path.parent / SELECTION).exists():
        # A sweep's winner was charged in a folder of its own. The ledger's pins still hold the test units.
        if account.is_private:
            account.run.ranks.from_leader(lambda: account.ledger.quote(account.terms, account.plan_name, ()))
        return
    charge = account.paid_for(FINETUNE)
    if charge is None:
        if config.privacy.insecure_seed is None:
            raise PrivacyRefusal(
                f"the ledger {account.ledger.path} has no charge for {path}, so nothing says which units "
                "it has seen. If it was edited, finetune puts it back; if the ledger is lost, restore it"
            )
        return
    # The inputs that are not settings have spaces in their names.
    if changed := [key for key in changes(charge.inputs, settings(config, FINETUNE)) if " " not in key]:
        raise InputError(
            f"since finetune ran, this has changed: {listed(changed)}. Put it back to evaluate {path}"
        )


def assess(account: Account) -> Entries:
    """Write private/evaluation.json, and return what it holds."""
    run = account.run
    measure, options = run.task.measure, run.config.evaluation
    require_trained(account)
    with run.timed("evaluate"):
        records = account.test_records(options.columns)
        if not len(records):
            raise InputError("there are no test records; they come from split.test or private.test")
        groups = {
            column: groups_of(column, records.attributes[column], options.bands.get(column, ()))
            for column in options.columns
        }
        others = {name: _read_external(run, name, spec) for name, spec in options.external.items()}
        _warn_of_other_data(account)
        model = run.task.load(run.folder.release / MODEL)
        scored = _finite(score(run, model, records))

        @cache
        def validation() -> Scored | None:
            own = account.partition(run.private_data.records, "validation")
            return _finite(score(run, model, own)) if len(own) else None

        entries, parts = measure.assess(scored, validation, options.resamples)
        evaluation = {
            "format": 1,
            "private": account.is_private,
            "headline": measure.headline,
            "higher_is_better": measure.higher_is_better,
            **scored.sizes(),
            **entries,
            "subgroups": {
                column: compare_groups(measure, scored, own, options.resamples)
                for column, own in groups.items()
            },
            "external": {
                name: _assess_external(run, name, model, own, lambda: validation() or scored)
                for name, own in others.items()
            },
            "geometry": _geometry(account, model, records, scored) if options.geometry else None,
            "confidence": CONFIDENCE,
            "resamples": options.resamples,
            "run": _description(run),
            "inputs": _inputs(run, records),
        }
        run.ranks.from_leader(lambda: write_evaluation(run.folder.private, evaluation, parts))
    return evaluation


def is_current(account: Account) -> bool:
    """An evaluation may hold more than the config asks for, since flags may have added to it."""
    require_trained(account)
    run, now = account.run, _inputs(account.run, account.test_records())
    path = run.folder.private / EVALUATION
    stored: Entries = run.ranks.from_leader(
        lambda: read_json(path).get("inputs", {}) if path.exists() else {}
    )
    return all(stored.get(key) == value for key, value in now.items() if key != "settings") and all(
        stored["settings"].get(key) == value for key, value in now["settings"].items()
    )


def _inputs(run: Run, records: Records[Any]) -> Entries:
    return {
        "folder": run.folder.release.name,
        "model": digest_files(run.folder.release / MODEL),
        "test_records": records.digest(),
        "settings": run.config.evaluation.model_dump(mode="json", exclude_defaults=True, exclude={"release"}),
    }


def score(run: Run, model: nn.Module, records: Records[Any]) -> Scored:
    units, owners = records.units()
    return Scored(run.task.apply(model, records), records.labels, owners, len(units))


def _warn_of_other_data(account: Account) -> None:
    charge = account.paid_for(FINETUNE)
    if charge and charge.inputs.get(PRIVATE_DATA) != account.run.private_data.records.digest():
        log.warning("the private data has changed since finetune; if ids did, test units may have been seen")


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


def _geometry(account: Account, model: nn.Module, records: Records[Any], scored: Scored) -> Entries:
    """The probe reads training records without privacy. Only its AUROC is kept, and only in private/."""
    run, task = account.run, account.run.task
    resamples = min(run.config.evaluation.resamples, _GEOMETRY_RESAMPLES)
    rows = _sample(len(records), _GEOMETRY_RECORDS)
    backbone = task.load(run.folder.release / BACKBONE)
    before, after = (task.embed(one, records.select(rows)) for one in (backbone, model))
    geometry = feature_change(before, after, scored.owners[rows], resamples)

    def training() -> tuple[Array, Array]:
        own = account.partition(run.private_data.records, "train")
        own = own.select(_sample(len(own), _PROBE_RECORDS))
        return task.embed(model, own), own.labels

    probe = task.measure.probe(training)
    if probe is not None:
        geometry |= utilisation(task.measure, scored, probe(task.embed(model, records)), resamples)
    return geometry | {"suggestion": suggestion(geometry)}


def _sample(length: int, most: int) -> Array:
    return np.sort(np.random.default_rng(0).permutation(length)[:most])
