"""The guarantee of a release, for programs and for people."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from mixmin.privacy.accounting import full_batch
from mixmin.privacy.ledger import RECORD, Total
from mixmin.privacy.plan import Query, run_epsilon
from mixmin.privacy.trade_off import TradeOff, trade_off, worst_trade_off

ACCOUNTANT = "Gaussian DP in closed form for full batches; otherwise the lesser of a PLD and an RDP bound"
NOT_COVERED = (
    "Choices that people made after looking at private data or at test metrics, such as settings or "
    "which run to publish.",
    "Whatever read the private data before mixmin did: a scaler or another transformer that was fitted "
    "upstream, arrays that were padded to the longest record, "
    "or a grid search with its folds, its scores and its choice.",
    "Runs on the same people in another ledger, or under an unrelated name with changed records. The total "
    "leaves them out.",
    "People who appear in another unit's records, or under more than one id, as when ids change between "
    "runs. Where each record is a unit, a person with several has less protection.",
    "Private records that are also in the base model's training data, or in a public source in a form that "
    "the search for copies misses: edited, or too plain to tell from chance.",
    "What a starting model or a public source owes to private data, if it came without its lineage and the "
    "ledger does not know it.",
    "The operator's own code and scores: whatever a model, a loss or a proxy keeps between calls outside the "
    "model's layers, and its source file and arguments, which are published as they are.",
    "Whether the data passed validation: a malformed record or a failed check stops a run, and its operator "
    "sees that, the warnings and the running times.",
    "Rounding before the noise is added, by which one unit can move the sum a little more than the clip "
    "norm.",
)
_WHAT_IFS = (
    "Any choice, such as that of ε, made from the runs on this data that are not private (`mixmin compare`, "
    "for example). There have been such runs."
)
_IN_MEMORY = (
    "What the starting model had learned, beyond the starts that are stated. It was a module in memory, "
    "which has no lineage file, and was taken as public."
)
_OWN_LOOP = (
    "What the caller's own code took from the private data: a Dataset whose item reads other records, an "
    "optimizer's state from earlier training, and whatever a loss, a hook or a callback kept or printed."
)
RUNNING_TOTAL = (
    "For any limit that is named beforehand, all that is released while the total is within it is private "
    "with that limit, however each run was chosen from earlier results."
)
_GIVEN_UP = (
    " Where a first run with sampled batches might have been given up halfway for another, that holds at "
    "twice δ, unless privacy.lifetime_epsilon was set."
)
_UPDATE = (
    "This is an update. Its mechanisms read only units for which the ledger knew of no earlier charge. The "
    "others reach it through the last release alone, with ε = {:g} and δ = {:g}."
)
_FAILURE = (
    "`column_ranges` names a category only if its noisy count passes a threshold. The chance that it names "
    "one unit's own is at most {:g}, which is a part of δ, and which μ leaves out."
)
_FPR = 0.01
_PARTITIONS = (
    "Units are placed in partitions by a keyed hash of their id, or are in a fixed test set that was "
    "checked to share none with the rest. `weights`, `finetune` and `test` share no unit; `train` is the "
    "first two together and `all` is every unit. A unit pays only for the mechanisms that read its "
    "partition. `learn_weights` is listed as one step, and takes several smaller ones of exactly that "
    "total."
)
_SELECTION = (
    "The model is the best of {} candidates. Which one was published depends on all of them, so this ε "
    "covers the mechanisms of every candidate and `select`, which compared them on the `validation` "
    "partition. That shares no unit with `train` or `test`."
)


@dataclass(frozen=True)
class Inherited:
    """The guarantee for one data set that the starting model, or one that wrote public text, owes to."""

    private: bool
    epsilon: float | None
    delta: float
    unit: str
    same_data: bool

    def in_words(self, escape: Callable[[str], str]) -> str:
        if not self.private:
            return (
                "It starts from a model that was trained without privacy. Nothing protects that model's data."
            )
        unit = escape(self.unit)
        start = (
            f"It starts from the weights or the texts of a model with ε = {self.epsilon:g} and δ = "
            f"{self.delta:g} for each {unit}"
        )
        if self.same_data:
            return f"{start}, from the same data. That is added into the figures above."
        return (
            f"{start} of its own private data. That guarantee still holds, and for someone who is in both "
            "sets of data, the two ε add up, as do the two δ."
        )


@dataclass(frozen=True)
class Statement:
    """What is promised of everything in a release. It holds public values only."""

    epsilon: float
    delta: float
    unit: str | None
    """A column's name, or None where each record is a unit."""
    queries: tuple[Query, ...]
    all_runs: Total | None = None
    not_private_because: str | None = None
    inherited: tuple[Inherited, ...] = ()
    num_candidates: int = 1
    """Among how many models a mechanism chose this one. `queries` are those of them all."""
    after_what_ifs: bool = False
    """Whether the ledger lists training on this data outside the total."""
    starts_in_memory: bool = False
    in_own_loop: bool = False
    earlier_units: tuple[float, float] | None = None
    """Of an update: the ε and δ that it owes to the units that it left out."""

    @property
    def not_covered(self) -> tuple[str, ...]:
        further = (_OWN_LOOP,) * self.in_own_loop + (_IN_MEMORY,) * self.starts_in_memory
        return (_WHAT_IFS,) * self.after_what_ifs + NOT_COVERED + further

    days: tuple[str, ...] = ()
    """On which the mechanisms were charged."""

    def neighbours(self, escape: Callable[[str], str] = str) -> str:
        if self.unit is None:
            return "adding or removing one record"
        return f"adding or removing all records with one value of {escape(self.unit)}"

    @property
    def starts(self) -> list[tuple[float, float]]:
        """The ε and δ of the starting models that were trained on the same data."""
        again = (start for start in self.inherited if start.same_data)
        return [(math.inf if start.epsilon is None else start.epsilon, start.delta) for start in again]

    @property
    def whole(self) -> tuple[float, float]:
        """The ε and δ of the release: this run's plus those of `starts`, or else the earlier units'."""
        epsilons, deltas = zip((self.epsilon, self.delta), *self.starts, strict=True)
        earlier = self.earlier_units or (0.0, 0.0)
        return max(sum(epsilons), earlier[0]), max(sum(deltas), earlier[1])

    @property
    def total(self) -> tuple[float, float] | None:
        """The ε and δ of all runs. Under a warm start the ledger's bound can be tighter than the sum in
        `whole`, and a statement does not give less for all runs than for one of them."""
        if self.all_runs is None:
            return None
        epsilon, delta = self.whole if self.whole[0] > self.epsilon else (0.0, 0.0)
        return max(self.all_runs.epsilon, epsilon), max(self.all_runs.delta, delta)

    @property
    def trade_off(self) -> TradeOff:
        if not (self.earlier_units and self.all_runs):
            return trade_off(self.queries, self.starts)
        if self.all_runs.is_exact and self.all_runs.mu and self.all_runs.epsilon <= self.whole[0]:
            return worst_trade_off([[full_batch(self.all_runs.mu, 1)]])
        return trade_off((), [self.whole])

    @property
    def exact_mu(self) -> float | None:
        """Of all runs, where they are exactly Gaussian DP."""
        return self.all_runs.mu if self.all_runs and self.all_runs.is_exact else None

    def as_json(self) -> dict[str, Any]:
        """Enough to recompute ε with another accountant. JSON has no infinity, so no guarantee is null."""
        spent = run_epsilon(self.queries, self.delta)
        total, (epsilon, delta) = self.total, self.whole
        curve = None if self.not_private_because else self.trade_off
        return {
            "format": 1,
            "private": self.not_private_because is None,
            "epsilon": epsilon if math.isfinite(epsilon) else None,
            "delta": delta,
            "attack": curve and {"accuracy": curve.accuracy, "tpr_at_1pct_fpr": curve.tpr(_FPR)},
            "this_run": {
                "epsilon": self.epsilon if math.isfinite(self.epsilon) else None,
                "delta": self.delta,
            },
            "epsilon_spent": spent if math.isfinite(spent) else None,
            "unit": self.unit or RECORD,
            "neighbours": self.neighbours(),
            "accountant": ACCOUNTANT,
            "mechanisms": [
                {"name": query.name, "partition": query.partition} | asdict(query.mechanism)
                for query in self.queries
            ],
            "num_candidates": self.num_candidates,
            "all_runs": total and {"epsilon": total[0], "delta": total[1], "mu": self.exact_mu},
            "earlier_units": self.earlier_units
            and dict(zip(("epsilon", "delta"), self.earlier_units, strict=True)),
            "starts_from": [asdict(earlier) for earlier in self.inherited],
            "not_private_because": self.not_private_because,
            "not_covered": list(self.not_covered),
        }

    def headline(self, escape: Callable[[str], str] = str) -> str:
        if self.not_private_because:
            return f"NOT PRIVATE: {self.not_private_because}. Do not publish this."
        epsilon, delta = self.whole
        if epsilon == 0 and self.inherited:
            return "made with no private data (ε = 0) beyond what its starting model was trained on."
        if epsilon == 0:
            return "made from public data alone (ε = 0)."
        return f"(ε = {epsilon:g}, δ = {delta:g})-differentially private for {self.neighbours(escape)}."

    def as_markdown(self, escape: Callable[[str], str] = str) -> str:
        """`escape` keeps the names of users' columns from being read as markup."""
        table = [
            "| Mechanism | Partition | Noise multiplier | Poisson sample rate | Steps |",
            "| --- | --- | --- | --- | --- |",
            *(
                f"| {query.name} | {query.partition} | {query.mechanism.noise_multiplier:.4g} "
                f"| {query.mechanism.sample_rate:.4g} | {query.mechanism.steps} |"
                for query in self.queries
            ),
        ]
        if failure := sum(query.mechanism.failure for query in self.queries):
            table += ["", _FAILURE.format(round_up(failure))]
        mechanisms = "\n".join(table) if self.queries else "No mechanism has read private data."
        if self.not_private_because:
            return f"**{self.headline()}**\n\n{mechanisms}"
        paragraphs = [f"Everything in this folder, taken together, is **{self.headline(escape)}**"]
        if self.num_candidates > 1:
            paragraphs.append(_SELECTION.format(self.num_candidates))
        if total := self.total:
            mu = f", and μ = {round_up(self.exact_mu):g} in Gaussian DP" if self.exact_mu else ""
            paragraphs.append(
                "The running total of all released runs on the same private data, up to and including this "
                f"one, is ε = {round_up(total[0]):g} at δ = {total[1]:g}{mu}. {RUNNING_TOTAL}"
                + _GIVEN_UP
                * (not self.exact_mu)
            )
        if self.earlier_units:
            paragraphs.append(_UPDATE.format(*self.earlier_units))
        paragraphs += [earlier.in_words(escape) for earlier in self.inherited]
        if self.starts:
            paragraphs.append(
                f"The mechanisms below are this run's own, and have ε = {self.epsilon:g} and δ = "
                f"{self.delta:g}. The start's statement lists the others."
            )
        return "\n\n".join(
            [
                *paragraphs,
                membership_risk(self.trade_off),
                mechanisms,
                f"{_PARTITIONS} Accountant: {ACCOUNTANT}. `privacy.json` has the exact values.",
                "The guarantee does not cover:",
                "\n".join(f"- {limit}" for limit in self.not_covered),
            ]
        )


def membership_risk(curve: TradeOff) -> str:
    """What the best possible membership attack can do, in words."""
    return (
        "An attacker who knows all the other data and asks whether one unit was in it, at even odds, is "
        f"right at most {round_up(100 * curve.accuracy):g}% of the time. One who wrongly accuses "
        f"{_FPR:.0%} of outsiders finds at most {round_up(100 * curve.tpr(_FPR)):g}% of members."
    )


def round_up(bound: float) -> float:
    """Three significant digits, never below `bound`."""
    if not 0 < bound < math.inf:
        return bound
    scale = 10.0 ** (2 - math.floor(math.log10(bound)))
    return math.ceil(round(bound * scale, 9)) / scale
