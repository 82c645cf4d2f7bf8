"""The record of what each data set has spent, and the keeper of its secret keys."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from mixmin.privacy.errors import PrivacyRefusal
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.lifetime import choose_order, total_epsilon
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.plan import Query
from mixmin.privacy.split import Interval

_FORMAT = 1
_LOCK_WAIT_SECONDS = 120
_SCHEMA = (
    """CREATE TABLE data_sets (
        name TEXT PRIMARY KEY, split_key BLOB NOT NULL,
        unit TEXT, test_share REAL, renyi_order REAL, lifetime_epsilon REAL, lifetime_delta REAL)""",
    """CREATE TABLE charges (
        id INTEGER PRIMARY KEY AUTOINCREMENT, data_set TEXT NOT NULL REFERENCES data_sets (name),
        run TEXT NOT NULL, charged_at TEXT NOT NULL, released INTEGER NOT NULL,
        name TEXT NOT NULL, partition_name TEXT NOT NULL, low REAL NOT NULL, high REAL NOT NULL,
        noise_multiplier REAL NOT NULL, sample_rate REAL NOT NULL, steps INTEGER NOT NULL,
        inputs TEXT NOT NULL, key BLOB, output TEXT)""",
    f"PRAGMA user_version = {_FORMAT}",
)


@dataclass(frozen=True)
class Terms:
    """What a run says of its data set. The first released charge pins the unit and the test share."""

    data_set: str
    unit: str
    test_share: float
    delta: float
    lifetime_epsilon: float | None = None
    lifetime_delta: float | None = None


@dataclass(frozen=True)
class Charge:
    """One mechanism in the ledger. It has a key while it runs, and an output's digest once it has ended."""

    id: int
    run: str
    charged_at: str
    released: bool
    query: Query
    inputs: dict[str, str]
    key: SecretKey | None
    output: str | None


@dataclass(frozen=True)
class Total:
    """What all released runs have cost the worst-off unit of a data set, and the cap on that."""

    epsilon: float
    delta: float
    lifetime_epsilon: float | None


class Ledger:
    """A SQLite file. Each change is one exclusive transaction, so runs that share it cannot overspend it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def data_sets(self) -> list[str]:
        with self._transaction() as database:
            return [row["name"] for row in database.execute("SELECT name FROM data_sets ORDER BY name")]

    def split_key(self, data_set: str) -> SecretKey:
        """The key that places this data set's units, drawn the first time that it is asked for."""
        with self._transaction(create=True) as database:
            return SecretKey(_register(database, data_set)["split_key"])

    def charges(self, data_set: str) -> list[Charge]:
        """All charges, oldest first."""
        with self._transaction() as database:
            return _charges(database, data_set)

    def total(self, data_set: str) -> Total | None:
        """The total so far, or None if nothing has been released."""
        with self._transaction() as database:
            row = database.execute("SELECT * FROM data_sets WHERE name = ?", (data_set,)).fetchone()
            if row is None or row["renyi_order"] is None:
                return None
            epsilon = total_epsilon(_released(database, data_set), row["renyi_order"], row["lifetime_delta"])
            return Total(epsilon, row["lifetime_delta"], row["lifetime_epsilon"])

    def quote(self, terms: Terms, run: str, queries: Sequence[Query]) -> Total:
        """The total that `queries` would bring about, or the refusal that they would meet. Records nothing."""
        with self._transaction() as database:
            total = _admit(database, terms, run, queries)
            database.rollback()
            return total

    def charge(
        self,
        terms: Terms,
        run: str,
        query: Query,
        inputs: dict[str, str],
        *,
        released: bool,
        later: Sequence[Query] = (),
    ) -> Charge:
        """Record `query` before it runs, and draw its key.

        It is refused unless the run's `later` queries fit under the cap too, since half a run wastes budget.
        An unreleased query is listed, pins nothing and stays outside the total.
        """
        with self._transaction(create=True) as database:
            _register(database, terms.data_set)
            if released:
                _admit(database, terms, run, [query, *later])
            database.execute(
                "UPDATE charges SET key = NULL WHERE data_set = ? AND run = ? AND name = ?",
                (terms.data_set, run, query.name),
            )
            row = {
                "data_set": terms.data_set,
                "run": run,
                "charged_at": datetime.now(UTC).isoformat(timespec="seconds"),
                "released": released,
                "name": query.name,
                "partition_name": query.partition,
                "low": query.interval.low,
                "high": query.interval.high,
                "noise_multiplier": query.mechanism.noise_multiplier,
                "sample_rate": query.mechanism.sample_rate,
                "steps": query.mechanism.steps,
                "inputs": json.dumps(inputs),
                "key": SecretKey.generate().material,
            }
            marks = ", ".join("?" * len(row))
            database.execute(f"INSERT INTO charges ({', '.join(row)}) VALUES ({marks})", tuple(row.values()))
            return _charges(database, terms.data_set)[-1]

    def finish(self, charge: Charge, output: str) -> None:
        """Erase the key, so that the noise can be neither rebuilt nor used again."""
        with self._transaction(create=True) as database:
            ended = database.execute(
                "UPDATE charges SET key = NULL, output = ? WHERE id = ? AND run = ? AND key IS NOT NULL",
                (output, charge.id, charge.run),
            )
            if ended.rowcount != 1:
                raise PrivacyRefusal(
                    f"the ledger {self.path} no longer has this {charge.query.name} open (was it ended from a "
                    "copy of the run folder?), so this result is not released"
                )

    @contextmanager
    def _transaction(self, *, create: bool = False) -> Iterator[sqlite3.Connection]:
        """Open the file. A ledger that does not exist yet reads as empty, and only `create` makes it."""
        if create and not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
        location = self.path if self.path.exists() else ":memory:"
        try:
            with closing(sqlite3.connect(location, _LOCK_WAIT_SECONDS, isolation_level=None)) as database:
                database.row_factory = sqlite3.Row
                database.execute("PRAGMA secure_delete = ON")
                database.execute("BEGIN IMMEDIATE")
                self._require_format(database)
                yield database
                database.commit()
        except (sqlite3.Error, json.JSONDecodeError) as error:
            raise PrivacyRefusal(
                f"the ledger {self.path} cannot be used ({error}). It has not been changed or reset; if it is "
                "damaged, restore it from a backup"
            ) from error

    def _require_format(self, database: sqlite3.Connection) -> None:
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if version == 0 and database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0] == 0:
            for statement in _SCHEMA:
                database.execute(statement)
        elif version != _FORMAT:
            raise PrivacyRefusal(
                f"{self.path} is not a ledger of format {_FORMAT} (it says {version}); a newer mixmin may read it"
            )


def _register(database: sqlite3.Connection, data_set: str) -> sqlite3.Row:
    database.execute(
        "INSERT OR IGNORE INTO data_sets (name, split_key) VALUES (?, ?)",
        (data_set, SecretKey.generate().material),
    )
    row: sqlite3.Row = database.execute("SELECT * FROM data_sets WHERE name = ?", (data_set,)).fetchone()
    return row


def _admit(database: sqlite3.Connection, terms: Terms, run: str, queries: Sequence[Query]) -> Total:
    """Hold `queries` against the pins and the cap, and store both."""
    pinned = _register(database, terms.data_set)
    if pinned["unit"] is not None and pinned["unit"].casefold() != terms.unit.casefold():
        raise PrivacyRefusal(
            f"the ledger protects {terms.data_set!r} by the unit {pinned['unit']!r}, and this run's private.unit "
            f"is {terms.unit!r}; guarantees for different units cannot be added up"
        )
    if pinned["test_share"] not in (None, terms.test_share):
        raise PrivacyRefusal(
            f"the ledger pins split.test of {terms.data_set!r} at {pinned['test_share']:g}, and this run has "
            f"{terms.test_share:g} (private.test counts as 0); units would move between training and test"
        )
    # A cap outlives the config that set it, so that a colleague's config without one is held to it too.
    cap = pinned["lifetime_epsilon"] if terms.lifetime_epsilon is None else terms.lifetime_epsilon
    delta = terms.lifetime_delta or pinned["lifetime_delta"] or terms.delta
    order = pinned["renyi_order"] or choose_order(queries, cap, delta)
    spent = _released(database, terms.data_set)
    epsilon = total_epsilon([*spent, *((run, query) for query in queries)], order, delta)
    if queries and cap is not None and not epsilon <= cap:
        raise PrivacyRefusal(
            f"this would take {terms.data_set!r} from ε = {total_epsilon(spent, order, delta):.3g} to "
            f"{epsilon:.3g} at δ = {delta:g}, past privacy.lifetime_epsilon = {cap:g}; nothing was charged"
        )
    database.execute(
        "UPDATE data_sets SET unit = ?, test_share = ?, renyi_order = ?, lifetime_epsilon = ?, "
        "lifetime_delta = ? WHERE name = ?",
        (terms.unit, terms.test_share, order, cap, delta, terms.data_set),
    )
    return Total(epsilon, delta, cap)


def _released(database: sqlite3.Connection, data_set: str) -> list[tuple[str, Query]]:
    return [(charge.run, charge.query) for charge in _charges(database, data_set) if charge.released]


def _charges(database: sqlite3.Connection, data_set: str) -> list[Charge]:
    return [
        Charge(
            id=row["id"],
            run=row["run"],
            charged_at=row["charged_at"],
            released=bool(row["released"]),
            query=Query(
                row["name"],
                row["partition_name"],
                Interval(row["low"], row["high"]),
                GaussianMechanism(row["noise_multiplier"], row["sample_rate"], row["steps"]),
            ),
            inputs=json.loads(row["inputs"]),
            key=None if row["key"] is None else SecretKey(row["key"]),
            output=row["output"],
        )
        for row in database.execute("SELECT * FROM charges WHERE data_set = ? ORDER BY id", (data_set,))
    ]
