"""What a sweep on private data costs. All of this follows from the configs and the public data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mixmin.errors import InputError
from mixmin.privacy.accounting import budget_mu
from mixmin.privacy.plan import FINETUNE, LEARN_WEIGHTS, SELECT, Plan, Query, run_epsilon
from mixmin.privacy.selection import plan_selection
from mixmin.privacy.split import Interval
from mixmin.privacy.statement import round_up
from mixmin.runs.planning import plan_of
from mixmin.runs.run import open_run
from mixmin.runs.share import forecast_share
from mixmin.sweep.grid import Candidate, require_the_same

_GUARANTEE = ("epsilon", "delta", "ledger", "lifetime_epsilon", "lifetime_delta", "insecure_seed")


@dataclass(frozen=True)
class Price:
    epsilon: float
    """Of all candidates and the choice among them, for the worst-off unit."""
    num_weights: int
    """How many sets of weights are learned."""
    selection: Plan


def with_fixed_shares(candidates: Sequence[Candidate]) -> list[Candidate]:
    """With a number in place of `split.weights: auto`, since the price depends on it."""
    shares: dict[str, float] = {}

    def fixed(candidate: Candidate) -> Candidate:
        config = candidate.config
        if not config.chooses_share:
            return candidate
        if candidate.weights_key not in shares:
            with open_run(config) as run:
                shares[candidate.weights_key] = forecast_share(run.config, run.task)
        split = config.split.model_copy(update={"weights": shares[candidate.weights_key]})
        return replace(candidate, config=config.model_copy(update={"split": split}))

    return list(map(fixed, candidates))


def price_of(candidates: Sequence[Candidate]) -> Price:
    """The grid is fixed before anything runs, so its mechanisms compose as those of one run do.

    The validation units take part in nothing but the choice, which may therefore spend on them as much as
    all the candidates spend on the others.
    """
    _require_one_guarantee(candidates)
    config, plans = candidates[0].config, [plan_of(candidate.config) for candidate in candidates]
    weights = {
        candidate.weights_key: plan.stages[LEARN_WEIGHTS]
        for candidate, plan in zip(candidates, plans, strict=True)
        if candidate.learns_weights
    }
    stages = [*weights.values(), *(plan.stages[FINETUNE] for plan in plans)]
    epsilon = round_up(
        run_epsilon(as_stated([query for own in stages for query in own]), config.privacy.delta)
    )
    mechanism = plan_selection(budget_mu(epsilon, config.privacy.delta))
    choice = Query(SELECT, "validation", plans[0].split["validation"], mechanism)
    return Price(epsilon, len(weights), Plan(plans[0].split, {SELECT: (choice,)}))


def as_stated(queries: Sequence[Query]) -> tuple[Query, ...]:
    """A statement names partitions, and its readers take `weights` and `finetune` to share no unit.

    Where candidates divide the units differently that is untrue, and all are stated as reading `train`.
    """
    divided = [query for query in queries if query.partition in ("weights", "finetune")]
    if len({(query.partition, query.interval) for query in divided}) <= 2:
        return tuple(queries)
    train = Interval(0.0, max(query.interval.high for query in divided))
    return tuple(
        replace(query, partition="train", interval=train) if query in divided else query for query in queries
    )


def _require_one_guarantee(candidates: Sequence[Candidate]) -> None:
    require_the_same(
        candidates,
        ("split.validation", "split.test"),
        "one candidate would train on units on which another is judged",
    )
    require_the_same(
        candidates,
        [f"privacy.{name}" for name in _GUARANTEE],
        "on private data all candidates have the same guarantee. A rehearsal can compare budgets",
    )
    if not candidates[0].config.privacy.epsilon:
        raise InputError("privacy.epsilon: choosing on private data needs a budget above 0")
    if not candidates[0].config.split.validation:
        raise InputError(
            "split.validation: a sweep on private data picks its winner on these units, and there are none; "
            "give them a share, such as 0.1"
        )
