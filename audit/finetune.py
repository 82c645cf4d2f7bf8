"""The game against `finetune`: many canaries in one run, each included by a fair coin."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from audit.bounds import Array
from audit.evidence import Finding, OneRun
from audit.gradient_canaries import GradientCanaries
from audit.input_canaries import InputCanaries, input_canaries
from audit.options import Options
from audit.setting import Setting
from mixmin.data.records import Records
from mixmin.data.sources import Weights
from mixmin.mixture.priors import starting_weights
from mixmin.privacy.clipping import Batch
from mixmin.privacy.dp_sgd import Rows, UnitExamples
from mixmin.privacy.plan import FINETUNE
from mixmin.progress import log
from mixmin.runs.folder import BACKBONE
from mixmin.runs.run import Run
from mixmin.runs.training import finetune_model, train_jobs, try_finetuning
from mixmin.training.jobs import Finetuning


def play(setting: Setting, options: Options) -> list[Finding]:
    background, spare, _ = setting.divide(FINETUNE, options.background)
    if not (setting.run.folder.release / BACKBONE).exists():
        log.info("There is no backbone yet, so the audit finetunes the model as it is before pretraining.")
    findings = []
    if options.gradient_canaries:
        ids = setting.ids_in(FINETUNE, options.gradient_canaries)
        (sums, holes), (control, _) = (
            _with_gradient_canaries(setting, background, ids, noisy=noisy) for noisy in (True, False)
        )
        findings += [
            Finding("gradient", "each step", sums, control),
            Finding("low bits", "each step", holes, control),
        ]
    if options.input_canaries:
        canaries = input_canaries(setting, setting.ids_in(FINETUNE, options.input_canaries), spare)
        runs = (_with_input_canaries(setting, background, canaries, noisy=noisy) for noisy in (True, False))
        findings.append(Finding(canaries.name, "final model", *runs))
    return findings


def _with_gradient_canaries(
    setting: Setting, background: Records[Any], ids: list[str], *, noisy: bool
) -> tuple[OneRun, OneRun]:
    """Scored by the sums, and by their low bits."""
    model, weights = _start(setting.run)
    canaries, included = (
        GradientCanaries(setting, ids, setting.records_per_canary),
        setting.coins(len(ids), "gradient"),
    )
    canaries.start(included)
    try_finetuning(setting.run, model, weights)
    budget = setting.budget(FINETUNE, "gradient", noisy=noisy)
    finetune_model(setting.run, model, weights, background, budget, audit=canaries.audit)
    return OneRun(canaries.scores, included), OneRun(canaries.holes, included)


def _with_input_canaries(
    setting: Setting, background: Records[Any], canaries: InputCanaries, *, noisy: bool
) -> OneRun:
    """A canary's score is how far its loss fell from the start, which is public, to the final model."""
    model, weights = _start(setting.run)
    units, owners = canaries.records.units()
    included = setting.coins(len(units), "input")
    added = setting.run.read_by(FINETUNE, canaries.records.select(included[owners]))

    def losses() -> Array:
        by_record = canaries.losses(setting.run.task.apply(model, canaries.records))
        return np.bincount(owners, by_record).astype(np.float64)

    def job_of(phase: Run) -> Finetuning:
        job = phase.task.finetuning(model, weights)
        return replace(job, examples=lambda records: _joined(job.examples(records), job.examples(added)))

    before = losses()
    try_finetuning(setting.run, model, weights)
    setting.run.task.learn_encoding(
        model, background, budget := setting.budget(FINETUNE, "input", noisy=noisy)
    )
    train_jobs(setting.run, job_of, background, budget)
    return OneRun(before - losses(), included)


def _start(run: Run) -> tuple[nn.Module, Weights]:
    """The mixture only picks the public records on which the step size is found, so the prior serves."""
    backbone = run.folder.release / BACKBONE
    model = run.task.load(backbone) if backbone.exists() else run.task.initial_model()
    return model, starting_weights(run.config.mixture, run.task.sources)


def _joined(first: UnitExamples, second: UnitExamples) -> UnitExamples:
    def load(rows: Rows, draws: Array) -> Batch:
        later = rows >= len(first.owners)
        sides = ((first, ~later, 0), (second, later, len(first.owners)))
        parts = [side.load(rows[own] - start, draws[own]) for side, own, start in sides if own.any()]
        back = torch.from_numpy(np.argsort(np.argsort(later, kind="stable")))
        return {name: torch.cat([part[name] for part in parts])[back] for name in parts[0]}

    return UnitExamples(
        np.concatenate([first.tags, second.tags]),
        np.concatenate([first.owners, len(first.tags) + second.owners]),
        load,
        first.num_draws,
        None if first.groups is None or second.groups is None else np.append(first.groups, second.groups),
    )
