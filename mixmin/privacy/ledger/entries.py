"""What the ledger holds of a data set, and how that is read from its rows."""

from __future__ import annotations

import json
import math
import os
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass, field

from mixmin.privacy.keys import SecretKey
from mixmin.privacy.lifetime import Spending
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.plan import Query
from mixmin.privacy.split import Interval

Planned = tuple[str, Sequence[Query]]
"""Queries that were calibrated together, after the name of their plan."""

RECORD = "record"
"""How files name the unit where there is no column for it."""
UNNAMED_UNIT = "unit id"
"""The unit of ids that came without a column's name. They are taken to be those of the pinned column."""
STEPS_TAKEN = "steps_taken"
"""In the fingerprint of a charge that keeps no key."""


@dataclass(frozen=True)
class DataSet:
    """What a run says of its data set. The first released charge pins the unit and the test share."""

    name: str
    unit: str | None
    """A column's name, or None where each record is a unit."""
    test_share: float | None
    """None for a run that reads all units, and so depends on no split."""
    delta: float
    lifetime_epsilon: float | None = None
    lifetime_delta: float | None = None
    cohort: str = ""
    """Names an update, which reads only units that no other run is known to have read."""


@dataclass(frozen=True)
class Request:
    """The mechanisms of one stage of one run."""

    run: str
    stage: str
    plan: str
    """Requests with the same value here were calibrated together, before any of them ran."""
    released: bool
    fingerprint: dict[str, str]
    """The settings and digests that the result depends on."""
    queries: tuple[Query, ...]
    folder: str = field(default="", kw_only=True)
    """Where the run was then, for people to read."""


@dataclass(frozen=True)
class Charge(Request):
    """A request in the ledger. It has a key while it runs, and its output's digest once it has ended."""

    id: int
    charged_at: str
    token: str
    """Tells it from a charge with the same id, which a ledger gives out again once it has been restored."""
    key: SecretKey | None
    output: str | None
    cohort: str = ""
    known_since: int | None = None
    """The id of the last charge when the ledger learned which units this one read."""

    @property
    def state(self) -> str:
        if STEPS_TAKEN in self.fingerprint:
            return f"{self.fingerprint[STEPS_TAKEN]} steps taken"
        return "finished" if self.output else "unfinished" if self.key else "abandoned"


@dataclass(frozen=True)
class Total:
    """What all released runs have cost the worst-off unit of a data set, and the cap on that."""

    epsilon: float
    delta: float
    lifetime_epsilon: float | None
    mu: float = 0.0
    is_exact: bool = False
    """Whether that is exactly its μ of Gaussian DP, and not a bound."""


def register(database: sqlite3.Connection, name: str) -> sqlite3.Row:
    database.execute(
        "INSERT OR IGNORE INTO data_sets (name, split_key) VALUES (?, ?)",
        (name, SecretKey.generate().material),
    )
    row: sqlite3.Row = database.execute("SELECT * FROM data_sets WHERE name = ?", (name,)).fetchone()
    return row


def spendings(database: sqlite3.Connection, name: str) -> list[Spending]:
    return [
        Spending(
            one.plan,
            one.queries,
            _queries(database, one.id, planned=True),
            one.cohort,
            one.id,
            one.known_since or math.inf,
        )
        for one in read_charges(database, name)
        if one.released and one.queries
    ]


def read_charges(database: sqlite3.Connection, name: str) -> list[Charge]:
    return [
        Charge(
            id=row["id"],
            run=row["run"],
            stage=row["stage"],
            plan=row["plan"],
            released=bool(row["released"]),
            fingerprint=json.loads(row["inputs"]),
            queries=_queries(database, row["id"], planned=False),
            charged_at=row["charged_at"],
            token=row["token"],
            key=None if row["key"] is None else SecretKey(row["key"]),
            output=row["output"],
            folder=os.fsdecode(row["folder"]),
            cohort=row["cohort"],
            known_since=row["known_since"],
        )
        for row in database.execute("SELECT * FROM charges WHERE data_set = ? ORDER BY id", (name,))
    ]


def _queries(database: sqlite3.Connection, charge: int, *, planned: bool) -> tuple[Query, ...]:
    """Those that are `planned` for a later stage are no part of the charge that they are stored with."""
    return tuple(
        Query(
            row["name"],
            row["partition_name"],
            Interval(row["low"], row["high"]),
            GaussianMechanism(row["noise_multiplier"], row["sample_rate"], row["steps"], row["failure"]),
        )
        for row in database.execute(
            "SELECT * FROM queries WHERE charge = ? AND planned = ? ORDER BY rowid", (charge, planned)
        )
    )
