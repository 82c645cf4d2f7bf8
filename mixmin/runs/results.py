"""Writing each stage's result, with its lineage."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mixmin.config.in_memory import InMemory, module_in
from mixmin.mixture.evidence import Evidence, contribution, with_run, write_evidence
from mixmin.privacy.accounting import budget_mu
from mixmin.privacy.plan import FINETUNE
from mixmin.runs.backbone import hashed
from mixmin.runs.folder import PRETRAINING, STATEMENT
from mixmin.runs.in_memory import digests_in, digests_of, note_trained
from mixmin.runs.lineage import as_entry, write_lineage
from mixmin.runs.scores import private_records_if_any
from mixmin.runs.stage import Stage
from mixmin.runs.unit_ids import note_units
from mixmin.runs.weights import backbone_lineage, mixture_weights
from mixmin.runs.weights_file import Table, pin, write_weights
from mixmin.storage import digest_files, write_json


def write_learned(stage: Stage, table: Table, path: Path) -> None:
    run = stage.run
    write_weights(path, run.config, table, **as_entry(stage.lineage()), **pin(run.config, run.initial.commit))
    everyone = run.private_data.records if stage.spec.scores is None else stage.spec.scores
    note_units(
        path.parent, read=stage.records.split_ids, known=everyone.split_ids, data=private_records_if_any(run)
    )


def write_backbone(stage: Stage, model: object, folder: Path) -> None:
    run = stage.run
    run.task.save(model, folder)
    lineage = backbone_lineage(run)
    origin = {"private": run.config.not_private_because is None, "has_lineage": bool(lineage)}
    write_json(folder / PRETRAINING, {"format": 2, **origin, "inputs": hashed(stage.status.fingerprint)})
    write_lineage(folder, lineage)


def write_model(stage: Stage, model: Any, path: Path) -> None:
    stage.run.task.save(model, path)
    write_evidence(path, _evidence(stage, path))
    write_json(path / STATEMENT, stage.statement().as_json())
    write_lineage(path, stage.lineage())
    _note_tensors(stage, path)
    if stage.run.config.privacy.epsilon:
        everyone = stage.run.private_data.records
        note_units(path.parent, read=stage.records.split_ids, known=everyone.split_ids, data=everyone)


def _evidence(stage: Stage, model: Path) -> Evidence:
    """The count is the very one that finetuning had: declared, or with the same noise."""
    run, privacy = stage.run, stage.run.config.privacy
    earlier = run.task.evidence(mixture_weights(run))
    if not privacy.epsilon:
        return earlier
    units = stage.budget.expected_units(FINETUNE, len(stage.records.units()[0]))
    own = contribution(units, budget_mu(privacy.epsilon, privacy.delta))
    return with_run(earlier, stage.lineage()[0].charge or digest_files(model), own)


def _note_tensors(stage: Stage, model: Path) -> None:
    """So that a module into which they are loaded brings their lineage."""
    run, ledger = stage.run, stage.run.account.ledger
    pretrained = set(digests_in(run.backbone))
    if isinstance(name := run.config.model.name, InMemory):
        start = digests_of(module_in(name.value)).values()
        note_trained(ledger, start, pretrained, backbone_lineage(run))
    note_trained(ledger, pretrained, digests_in(model), stage.lineage())
