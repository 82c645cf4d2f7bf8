"""Whether a data set may be charged: the unit and the test share that are pinned, and the lifetime cap."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from dataclasses import replace

from mixmin.privacy.errors import PrivacyRefusal
from mixmin.privacy.ledger.entries import (
    RECORD,
    UNNAMED_UNIT,
    DataSet,
    Planned,
    Total,
    read_charges,
    register,
    spendings,
)
from mixmin.privacy.lifetime import Spending, total_spent
from mixmin.privacy.plan import SELECT, Query
from mixmin.privacy.split import FIXED_TEST


def admit(database: sqlite3.Connection, data_set: DataSet, runs: Sequence[Planned]) -> Total:
    """Hold `runs` against the pins and the cap, and store both."""
    pinned = register(database, data_set.name)
    units = _pinned_units(database, pinned)
    if data_set.unit == UNNAMED_UNIT:
        data_set = replace(data_set, unit=next(filter(None, units), UNNAMED_UNIT))
    if data_set.test_share is None:
        data_set = replace(data_set, test_share=pinned["test_share"])
    for unit in units:
        if unit == UNNAMED_UNIT and data_set.unit is not None:
            continue
        if (unit or "").casefold() != (data_set.unit or "").casefold():
            raise PrivacyRefusal(
                f"the ledger protects {data_set.name!r} by {_in_words(unit)}, and this run's private.unit "
                f"(or `units`) means {_in_words(data_set.unit)}; guarantees for different units cannot be "
                "added up. If these are other people, give them another private.name"
            )
    if pinned["test_share"] not in (None, data_set.test_share):
        raise PrivacyRefusal(
            f"the ledger pins split.test of {data_set.name!r} at {pinned['test_share']:g}, and this run has "
            f"{data_set.test_share:g} (private.test counts as 0); units would move between training and test"
        )
    # A cap outlives the config that set it, so that a colleague's config without one is held to it too.
    cap = pinned["lifetime_epsilon"] if data_set.lifetime_epsilon is None else data_set.lifetime_epsilon
    delta = data_set.lifetime_delta or pinned["lifetime_delta"] or data_set.delta
    spent = spendings(database, data_set.name)
    new = [Spending(plan, queries, cohort=cohort_of(data_set, queries)) for plan, queries in runs if queries]
    if not (spent or new):
        return Total(0.0, delta, cap)
    held = total_spent([*spent, *new], delta, with_planned=True).epsilon if new and cap is not None else 0.0
    if cap is not None and not held <= cap:
        raise PrivacyRefusal(
            f"this would take {data_set.name!r} from ε = {total_spent(spent, delta).epsilon:.3g} to "
            f"{held:.3g} at δ = {delta:g}, past privacy.lifetime_epsilon = {cap:g}; nothing was charged"
        )
    database.execute(
        "UPDATE data_sets SET unit = ?, test_share = ?, lifetime_epsilon = ?, lifetime_delta = ? WHERE name "
        "= ?",
        (data_set.unit or RECORD, data_set.test_share, cap, delta, data_set.name),
    )
    epsilon, mu, is_exact = total_spent([*spent, *new], delta)
    return Total(epsilon, delta, cap, mu, is_exact)


def cohort_of(data_set: DataSet, queries: Sequence[Query]) -> str:
    """A fixed test set is the user's choice, and may hold anybody."""
    return "" if any(query.interval == FIXED_TEST for query in queries) else data_set.cohort


def _pinned_units(database: sqlite3.Connection, pinned: sqlite3.Row) -> set[str | None]:
    """A column may be called `record` too. The settings that were charged tell which was meant."""
    if pinned["unit"] != RECORD:
        return set() if pinned["unit"] is None else {pinned["unit"]}
    spent = (one for one in read_charges(database, pinned["name"]) if one.released and one.queries)
    return {RECORD if "private.unit" in one.fingerprint else None for one in spent if one.stage != SELECT}


def _in_words(unit: str | None) -> str:
    return {None: "the single record", UNNAMED_UNIT: "an id a record"}.get(unit, f"the column {unit!r}")
