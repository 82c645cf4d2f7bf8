"""From a config to the plan of its mechanisms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from mixmin.config.schema import Config
from mixmin.errors import InputError
from mixmin.privacy.attack_accuracy import epsilon_for_accuracy
from mixmin.privacy.plan import Plan, Query, plan_run, run_epsilon, with_test_metrics
from mixmin.privacy.statement import round_up
from mixmin.privacy.trade_off import trade_off
from mixmin.storage import digest


def plan_of(config: Config, **known: Any) -> Plan:
    """`known` are arguments of `plan_run` that the public data settles."""
    try:
        plan = plan_run(**_arguments(config) | known)
    except ValueError as error:
        raise InputError(f"privacy: {error}") from error
    accuracy = config.privacy.attack_accuracy
    # With a share that is given, ε was derived from this very plan.
    if accuracy and config.chooses_share and not trade_off(plan.queries).accuracy <= accuracy:
        raise InputError("privacy.attack_accuracy: with these settings it needs a number as split.weights")
    # The metrics change no other query, so they are no part of the plan's name, and may be asked for later.
    releases, privacy = config.evaluation.release, config.privacy
    return with_test_metrics(plan, privacy.full_batch_epsilon, privacy.delta) if releases else plan


def stated_epsilon(config: Config, queries: Sequence[Query]) -> float:
    """An ε that follows from `attack_accuracy` may have come out higher when these were charged."""
    privacy = config.privacy
    if privacy.attack_accuracy is None or not trade_off(queries).accuracy <= privacy.attack_accuracy:
        return privacy.epsilon
    spent = run_epsilon(queries, privacy.delta)
    return privacy.epsilon if spent <= privacy.epsilon else round_up(spent)


def plan_name(config: Config, **known: Any) -> str:
    """Equal for configs that have the same plan. An ε that was derived is left to the accountant."""
    given = config.privacy.model_dump(include={"epsilon", "attack_accuracy"})
    known.pop("num_columns", None)  # It only divides the last stage's share, and is in its fingerprint.
    return digest(_arguments(config) | known | {"epsilon": None} | given)


def with_derived_epsilon(config: Config) -> Config:
    """Subsampling allows `attack_accuracy` a higher ε than full batches do, once the weights' share is
    known."""
    privacy, planned = config.privacy, partial(plan_run, **_arguments(config))
    if privacy.attack_accuracy is None or config.chooses_share:
        return config
    try:
        epsilon = epsilon_for_accuracy(
            privacy.attack_accuracy,
            privacy.delta,
            lambda own: planned(epsilon=own).queries,
        )
    except ValueError as error:
        raise InputError(f"privacy.attack_accuracy: {error}") from error
    return config.model_copy(update={"privacy": privacy.filled({"epsilon": epsilon})})


def may_lack_ranges(config: Config) -> bool:
    """Whether what a column holds must be learned, unless a public source or the codebook tells."""
    return any(not (own and (own.range or own.categories)) for own in config.private.columns.values())


def _arguments(config: Config) -> dict[str, Any]:
    """Those of `plan_run`. A run settles an automatic share before it plans."""
    finetune = config.finetune
    return {
        "epsilon": config.privacy.epsilon,
        "delta": config.privacy.delta,
        "composition": config.privacy.composition,
        "weights_share": config.split.weights if config.mixture.method == "learned" else 0.0,
        "validation_share": config.split.validation,
        "test_share": config.test_share,
        "needs_count": config.private.num_units is None,
        "needs_ranges": may_lack_ranges(config),
        "sample_rate": finetune.sample_rate,
        "steps": finetune.steps,
        "refit": finetune.refit_share and (finetune.refit_share, finetune.refit_steps),
    }
