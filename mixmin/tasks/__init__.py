"""A task is a modality times an objective. Outside this package nothing asks which one it is.

A modality reads inputs, and builds and exports models. An objective owns the targets, the loss, the proxies'
likelihood and the metrics. The two tables below register them.
"""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any

from mixmin.errors import InputError
from mixmin.tasks.base import BaseTask, Context
from mixmin.tasks.supervised.interfaces import Modality, Objective
from mixmin.tasks.supervised.task import SupervisedTask

__all__ = ["Context", "Task", "make_task"]

Task = BaseTask[Any, Any]
"""A task of any kind. Its callers hand its models and records back to it, and never look inside them."""

# By name, so that a run imports only the libraries of its own modality.
MODALITIES = {
    "array": "mixmin.tasks.modalities.array.modality:ArrayModality",
    "image": "mixmin.tasks.modalities.image.modality:ImageModality",
    "table": "mixmin.tasks.modalities.table.modality:TableModality",
    "text": "mixmin.tasks.modalities.text.modality:TextModality",
}
_TASKS = {"table": "mixmin.tasks.modalities.table.task:TableTask"}
"""Subclasses of `SupervisedTask`, for the modalities that need one."""
OBJECTIVES = {
    "binary": "mixmin.tasks.objectives.classes:Classes",
    "multiclass": "mixmin.tasks.objectives.classes:Classes",
    "multilabel": "mixmin.tasks.objectives.classes:Classes",
    "regression": "mixmin.tasks.objectives.number:Number",
    "survival": "mixmin.tasks.objectives.survival:Survival",
}
# Its targets are its inputs, so it goes with text alone and needs no labels.
_NEXT_TOKEN = "causal_lm"


def make_task(context: Context) -> Task:
    config = context.config
    if config.task == _NEXT_TOKEN:
        from mixmin.tasks.objectives.next_token.task import NextTokenTask

        return NextTokenTask(context)
    if config.private.columns and config.input_kind != "table":
        from mixmin.tasks.with_columns import WithColumns

        return WithColumns(context, make_task)
    kind = resolve_name(_TASKS[config.input_kind]) if config.input_kind in _TASKS else SupervisedTask
    task: Task = kind(context, modality_named(config.input_kind)(context), objective_named(config.task))
    return task


def modality_named(name: str) -> type[Modality[Any]]:
    if name not in MODALITIES:
        raise InputError(f"this mixmin cannot predict labels from the modality {name!r}")
    found: type[Modality[Any]] = resolve_name(MODALITIES[name])
    return found


def objective_named(name: str) -> type[Objective]:
    if name not in OBJECTIVES:
        raise InputError(f"there is no task {name!r}; a newer mixmin may have it")
    found: type[Objective] = resolve_name(OBJECTIVES[name])
    return found
