"""How to switch off each heuristic of `training/` and `mixture/`. These are patches, and never shipped."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import torch

from mixmin.mixture import label_rule, posterior_rule
from mixmin.models.table_models import TableModel
from mixmin.training import head, head_rate, private, private_scaling, scaling, screening


class Heuristic(NamedTuple):
    part: Literal["head", "body", "mixture"]
    off: Callable[[], AbstractContextManager[Any]]


def _set(part: Any, owner: object, name: str, value: object) -> Heuristic:
    return Heuristic(part, partial(patch.object, owner, name, value))


def _around(part: Any, owner: object, name: str, changed: Callable[..., Any]) -> Heuristic:
    original = getattr(owner, name)
    return _set(part, owner, name, lambda *arguments, **named: changed(original, *arguments, **named))


def _unchanged(first: Any, *_: Any) -> Any:
    return first


def _unweighted(original: Callable[..., Any], fit: Any) -> None:
    original(fit)
    fit.records["weight"] = torch.ones_like(fit.records["weight"])


def _flat_scale(_: Any, rule: Any, step: int) -> None:
    rule.scale = rule._offered / rule._thresholds[step]


HEURISTICS = {
    "Whitening the features": _set("head", scaling.Scaling, "whitened", _unchanged),
    "Measuring the features' norm": _set("head", private_scaling, "_with_norm", _unchanged),
    "Measuring the features' centre": _set("head", private_scaling, "_with_centre", _unchanged),
    "Measuring the features' covariance": _set("head", private_scaling, "_FOR_THE_COVARIANCE", 0),
    "Base rates for a new head": _set("head", head, "_FOR_BASE_RATES", 0),
    "A temperature for a pretrained head": _set("head", head, "_FOR_THE_TEMPERATURE", 0),
    "Weighting records to features of norm 1": _around("head", head._Fit, "_weigh", _unweighted),
    "A first gradient, to set the step size": _set("head", head, "_FOR_A_FIRST_GRADIENT", 0),
    "Scaling the loss up to the clip norm": _set("head", head_rate, "MOST_SCALE", 0.0),
    "Screening a table's columns": _set("head", screening, "_FEWEST_GROUPS", 10**9),
    "Momentum where steps would diverge": _set("head", head_rate, "MOMENTUM", 0.0),
    "A line search along the change": _set("head", head, "_FOR_THE_SEARCH", 0),
    "Leaving each record out in that search": _around(
        "head", head_rate.Problem, "leverages", lambda original, *given: 0 * original(*given)
    ),
    "Weighting units by their records": _set("head", private, "_weighed", lambda job, steps, _: steps),
    "Taking a table's sites to differ": _set("head", TableModel, "sites_differ", False),
    "Fitting the head before the body": _set("body", private, "_FOR_THE_HEAD", 0),
    "Taking the noise out of Adam's moment": _around(
        "body",
        private,
        "Schedule",
        lambda original, *given, **named: replace(original(*given, **named), noise=0),
    ),
    "Backtracking along the body's change": _set("body", private, "_FOR_BACKTRACKING", 0),
    "A temperature after the body": _set("body", private, "_FOR_THE_TEMPERATURE", 0),
    "Shrinking the weights to the prior": _set(
        "mixture", label_rule._JamesStein, "add", lambda own, _: setattr(own, "factor", 1.0)
    ),
    "Clipping less for the likelier sources": _around(
        "mixture", label_rule.LabelRule, "_set_scale", _flat_scale
    ),
    "A growing clip threshold": _set("mixture", label_rule, "_THRESHOLD_GROWTH", 1.0),
    "Momentum in the weights": _set("mixture", label_rule, "_MOMENTUM", 0.0),
    "Unions of labels as hypotheses": _around(
        "mixture", posterior_rule.Evidence, "weights", lambda original, *given: original(*given[:5], 1)
    ),
    "The private records' own centre": _set(
        "mixture", posterior_rule.PosteriorRule, "_centre", lambda rule, _: (rule._reference.mean, 0.0)
    ),
}
