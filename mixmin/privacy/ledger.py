"""The record of what each data set has spent, and the keeper of its secret keys."""

from __future__ import annotations

import errno
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from mixmin.privacy.errors import PrivacyRefusal
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.lifetime import choose_order, total_epsilon
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.plan import SELECT, Query
from mixmin.privacy.split import Interval

Planned = tuple[str, Sequence[Query]]
"""Queries that were calibrated together, after the name of their plan."""

RECORD = "record"
"""How files name the unit where there is no column for it."""
UNNAMED_UNIT = "unit id"
"""The unit of ids that came without a column's name. They are taken to be those of the pinned column."""
STEPS_TAKEN = "steps taken"
"""In the fingerprint of a charge that keeps no key."""

_FORMAT = 1
_LOCK_WAIT_SECONDS = 120
# Marks a query that was planned for a later stage, and is not part of the charge that it is stored with.
_PLANNED = "planned:"
_SCHEMA = f"""
    CREATE TABLE data_sets (
        name TEXT PRIMARY KEY, split_key BLOB NOT NULL,
        unit TEXT, test_share REAL, renyi_order REAL, lifetime_epsilon REAL, lifetime_delta REAL);
    CREATE TABLE charges (
        id INTEGER PRIMARY KEY AUTOINCREMENT, data_set TEXT NOT NULL REFERENCES data_sets (name),
        run TEXT NOT NULL, stage TEXT NOT NULL, plan TEXT NOT NULL, released INTEGER NOT NULL,
        inputs TEXT NOT NULL, charged_at TEXT NOT NULL, key BLOB, output TEXT);
    CREATE TABLE queries (
        charge INTEGER NOT NULL REFERENCES charges (id),
        name TEXT NOT NULL, partition_name TEXT NOT NULL, low REAL NOT NULL, high REAL NOT NULL,
        noise_multiplier REAL NOT NULL, sample_rate REAL NOT NULL, steps INTEGER NOT NULL);
    CREATE INDEX queries_by_charge ON queries (charge);
    PRAGMA user_version = {_FORMAT};
"""
# Made on first use. Earlier versions pass over it, so the format stays.
_MODELS = "CREATE TABLE IF NOT EXISTS models (digests TEXT NOT NULL, lineage TEXT NOT NULL)"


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
    key: SecretKey | None
    output: str | None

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


class Ledger:
    """A SQLite file. Each change is one exclusive transaction, so runs that share it cannot overspend it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def data_sets(self) -> list[str]:
        with self._transaction() as database:
            return [row["name"] for row in database.execute("SELECT name FROM data_sets ORDER BY name")]

    def split_key(self, name: str) -> SecretKey:
        """The key that places this data set's units, drawn the first time that it is asked for."""
        with self._transaction(create=True) as database:
            return SecretKey(_register(database, name)["split_key"])

    def charges(self, name: str) -> list[Charge]:
        """All charges, oldest first."""
        with self._transaction() as database:
            return _charges(database, name)

    def total(self, name: str) -> Total | None:
        """The total so far, or None if nothing has been released."""
        with self._transaction() as database:
            row = database.execute("SELECT * FROM data_sets WHERE name = ?", (name,)).fetchone()
            if row is None or row["renyi_order"] is None:
                return None
            epsilon = total_epsilon(_released(database, name), row["renyi_order"], row["lifetime_delta"])
            return Total(epsilon, row["lifetime_delta"], row["lifetime_epsilon"])

    def quote(self, data_set: DataSet, plan: str, queries: Sequence[Query]) -> Total:
        """The total that `queries` would bring about, or the refusal that they would meet.

        Records nothing.
        """
        return self.quote_in_turn(data_set, [(plan, queries)])

    def quote_in_turn(self, data_set: DataSet, runs: Sequence[Planned]) -> Total:
        """The same for several runs, which will be charged in this order."""
        with self._transaction() as database:
            total = _admit(database, data_set, runs)
            database.rollback()
            return total

    def charge(
        self, data_set: DataSet, request: Request, later: Sequence[Query] = (), *, keeps_key: bool = True
    ) -> Charge:
        """Record `request` before it runs, and draw its key, unless the caller has one that is never stored.

        It is refused unless the run's `later` queries fit under the cap too, since half a run wastes budget.
        An unreleased request is listed, pins nothing and stays outside the total.
        """
        with self._transaction(create=True) as database:
            _register(database, data_set.name)
            if request.released:
                _admit(database, data_set, [(request.plan, [*request.queries, *later])])
            place = (data_set.name, request.run, request.stage)
            now = datetime.now(UTC).isoformat(timespec="seconds")
            key = SecretKey.generate().material if keeps_key else None
            charge = database.execute(
                "INSERT INTO charges VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, NULL)",
                (*place, request.plan, request.released, json.dumps(request.fingerprint), now, key),
            ).lastrowid
            # A table of its own, which a colleague's older mixmin passes over.
            database.execute("CREATE TABLE IF NOT EXISTS folders (charge INTEGER PRIMARY KEY, path BLOB)")
            database.execute("REPLACE INTO folders VALUES (?, ?)", (charge, os.fsencode(request.folder)))
            for query in (*request.queries, *(replace(one, name=_PLANNED + one.name) for one in later)):
                database.execute(
                    "INSERT INTO queries VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                    (
                        charge,
                        query.name,
                        query.partition,
                        *astuple(query.interval),
                        *astuple(query.mechanism),
                    ),
                )
            return _charges(database, data_set.name)[-1]

    def set_cap(self, data_set: DataSet) -> None:
        """Remember the cap that `data_set` names, even if the run is then refused or has nothing to do."""
        if data_set.lifetime_epsilon is not None:
            with self._transaction(create=True) as database:
                _register(database, data_set.name)
                database.execute(
                    "UPDATE data_sets SET lifetime_epsilon = ?, lifetime_delta = coalesce(?, lifetime_delta) "
                    "WHERE name = ?",
                    (data_set.lifetime_epsilon, data_set.lifetime_delta, data_set.name),
                )

    def swap(self, old: Charge, fingerprint: dict[str, str], digests: Sequence[str], lineage: str) -> bool:
        """Replace the fingerprint of `old`, if the ledger still has it. Of several callers with the same
        `old` only one succeeds, so a count that is kept this way never gives a step out twice.
        The same transaction does what `note_model` does."""
        with self._transaction() as database:
            _note_model(database, digests, lineage)
            swapped = database.execute(
                "UPDATE charges SET inputs = ? WHERE id = ? AND run = ? AND inputs = ?",
                (json.dumps(fingerprint), old.id, old.run, json.dumps(old.fingerprint)),
            )
            return swapped.rowcount == 1

    def note_model(self, digests: Sequence[str], lineage: str) -> None:
        """Keep the digests of trained tensors, with what they owe to private data."""
        with self._transaction() as database:
            _note_model(database, digests, lineage)

    def lineages_of(self, digests: Iterable[str]) -> list[str]:
        """Of the noted models that have one of these tensors, newest first."""
        wanted = set(digests)
        with self._transaction() as database:
            database.execute(_MODELS)
            models = database.execute("SELECT * FROM models ORDER BY rowid DESC").fetchall()
            database.rollback()
        return [row["lineage"] for row in models if not wanted.isdisjoint(row["digests"].split())]

    def abandon(self, charge: Charge) -> None:
        """Erase the key of a charge that will not be finished. It stays in the total."""
        with self._transaction() as database:
            database.execute(
                "UPDATE charges SET key = NULL WHERE id = ? AND run = ?", (charge.id, charge.run)
            )

    def finish(self, charge: Charge, output: str) -> None:
        """Erase the key, so that the noise can be neither rebuilt nor used again."""
        with self._transaction(create=True) as database:
            ended = database.execute(
                "UPDATE charges SET key = NULL, output = ? WHERE id = ? AND run = ? AND key IS NOT NULL",
                (output, charge.id, charge.run),
            )
            if ended.rowcount != 1:
                raise PrivacyRefusal(
                    f"the ledger {self.path} no longer has this {charge.stage} open (was it ended from a "
                    "copy of the run folder?), so this result is not released"
                )

    @contextmanager
    def _transaction(self, *, create: bool = False) -> Iterator[sqlite3.Connection]:
        """Open the file. A ledger that does not exist yet reads as empty, and only `create` makes it."""
        try:
            if create and not self.path.exists():
                self._create()
            exists = self.path.exists()
            with closing(
                sqlite3.connect(self.path if exists else ":memory:", _LOCK_WAIT_SECONDS, isolation_level=None)
            ) as database:
                database.row_factory = sqlite3.Row
                if not exists:
                    database.executescript(_SCHEMA)
                database.execute("PRAGMA secure_delete = ON")
                database.execute("PRAGMA journal_mode = DELETE")  # Another program may have chosen WAL.
                database.execute("BEGIN IMMEDIATE")
                # The lock and the journal now outlast the commit, until the connection is closed.
                database.execute("PRAGMA locking_mode = EXCLUSIVE")
                if (state := database.execute("PRAGMA quick_check").fetchone()[0]) != "ok":
                    raise sqlite3.DatabaseError(state)
                self._require_format(database)
                try:
                    yield database
                except PrivacyRefusal:
                    database.rollback()
                    self._wipe_journal()
                    raise
                database.commit()
                self._wipe_journal()
        except (sqlite3.Error, json.JSONDecodeError) as error:
            if getattr(error, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_WRITE"):
                raise OSError(errno.ENOSPC, f"cannot write the ledger ({error})", str(self.path)) from error
            raise PrivacyRefusal(
                f"the ledger {self.path} cannot be used ({error}). It has not been changed or reset; if "
                "it is damaged, restore it from a backup"
            ) from error

    def _create(self) -> None:
        """The file appears whole, so that an empty one is a damaged ledger and is never taken for a new
        one."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        new = self.path.with_name(f".{self.path.name}.new")
        with FileLock(new.with_suffix(".lock")):
            if not self.path.exists():
                new.unlink(missing_ok=True)
                new.touch(mode=0o600)
                with closing(sqlite3.connect(new)) as database:
                    database.executescript(_SCHEMA)
                new.rename(self.path)

    def _wipe_journal(self) -> None:
        """It holds the changed pages as they were, keys and all, and deleting it leaves those on the disk."""
        journal = Path(f"{self.path.resolve()}-journal")
        if journal.exists():
            with journal.open("r+b", buffering=0) as file:
                file.write(bytes(journal.stat().st_size))
                os.fsync(file.fileno())

    def _require_format(self, database: sqlite3.Connection) -> None:
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if version == 0:
            raise sqlite3.DatabaseError("it is empty, or not a ledger")
        if version != _FORMAT:
            raise PrivacyRefusal(f"the ledger {self.path} has format {version}; a newer mixmin may read it")


def _register(database: sqlite3.Connection, name: str) -> sqlite3.Row:
    database.execute(
        "INSERT OR IGNORE INTO data_sets (name, split_key) VALUES (?, ?)",
        (name, SecretKey.generate().material),
    )
    row: sqlite3.Row = database.execute("SELECT * FROM data_sets WHERE name = ?", (name,)).fetchone()
    return row


def _note_model(database: sqlite3.Connection, digests: Sequence[str], lineage: str) -> None:
    """A loop notes a few at every step, so they join the last row until that fills a page."""
    if digests:
        database.execute(_MODELS)
        values = " " + " ".join(sorted(digests)), lineage
        if not database.execute(
            "UPDATE models SET digests = digests || ? WHERE lineage = ? AND length(digests) < 3000 "
            "AND rowid = (SELECT max(rowid) FROM models)",
            values,
        ).rowcount:
            database.execute("INSERT INTO models VALUES (?, ?)", values)


def _admit(database: sqlite3.Connection, data_set: DataSet, runs: Sequence[Planned]) -> Total:
    """Hold `runs` against the pins and the cap, and store both."""
    pinned = _register(database, data_set.name)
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
                "added up"
            )
    if pinned["test_share"] not in (None, data_set.test_share):
        raise PrivacyRefusal(
            f"the ledger pins split.test of {data_set.name!r} at {pinned['test_share']:g}, and this run has "
            f"{data_set.test_share:g} (private.test counts as 0); units would move between training and test"
        )
    # A cap outlives the config that set it, so that a colleague's config without one is held to it too.
    cap = pinned["lifetime_epsilon"] if data_set.lifetime_epsilon is None else data_set.lifetime_epsilon
    delta = data_set.lifetime_delta or pinned["lifetime_delta"] or data_set.delta
    spent = _released(database, data_set.name)
    new = [(plan, query) for plan, queries in runs for query in queries]
    if not (spent or new):
        return Total(0.0, delta, cap)
    order = pinned["renyi_order"] or choose_order(runs[0][1], cap, delta)
    epsilon = total_epsilon([*spent, *new], order, delta)
    planned = _planned(database, data_set.name)
    if new and cap is not None and not (held := total_epsilon([*spent, *new], order, delta, planned)) <= cap:
        raise PrivacyRefusal(
            f"this would take {data_set.name!r} from ε = {total_epsilon(spent, order, delta):.3g} to "
            f"{held:.3g} at δ = {delta:g}, past privacy.lifetime_epsilon = {cap:g}; nothing was charged"
        )
    database.execute(
        "UPDATE data_sets SET unit = ?, test_share = ?, renyi_order = ?, lifetime_epsilon = ?, "
        "lifetime_delta = ? WHERE name = ?",
        (data_set.unit or RECORD, data_set.test_share, order, cap, delta, data_set.name),
    )
    return Total(epsilon, delta, cap)


def _pinned_units(database: sqlite3.Connection, pinned: sqlite3.Row) -> set[str | None]:
    """A column may be called `record` too. The settings that were charged tell which was meant."""
    if pinned["unit"] != RECORD:
        return set() if pinned["unit"] is None else {pinned["unit"]}
    spent = (one for one in _charges(database, pinned["name"]) if one.released and one.queries)
    return {RECORD if "private.unit" in one.fingerprint else None for one in spent if one.stage != SELECT}


def _in_words(unit: str | None) -> str:
    return {None: "the single record", UNNAMED_UNIT: "an id a record"}.get(unit, f"the column {unit!r}")


def _released(database: sqlite3.Connection, name: str) -> list[tuple[str, Query]]:
    released = (charge for charge in _charges(database, name) if charge.released)
    return [(charge.plan, query) for charge in released for query in charge.queries]


def _planned(database: sqlite3.Connection, name: str) -> list[tuple[str, Query]]:
    return [
        (row["plan"], replace(query, name=query.name.removeprefix(_PLANNED)))
        for row in database.execute("SELECT * FROM charges WHERE data_set = ? AND released", (name,))
        for query in _queries(database, row["id"])
        if query.name.startswith(_PLANNED)
    ]


def _charges(database: sqlite3.Connection, name: str) -> list[Charge]:
    has_folders = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'folders'").fetchone()
    folders = dict(database.execute("SELECT * FROM folders") if has_folders else ())
    return [
        Charge(
            id=row["id"],
            run=row["run"],
            stage=row["stage"],
            plan=row["plan"],
            released=bool(row["released"]),
            fingerprint=json.loads(row["inputs"]),
            queries=tuple(one for one in _queries(database, row["id"]) if not one.name.startswith(_PLANNED)),
            charged_at=row["charged_at"],
            key=None if row["key"] is None else SecretKey(row["key"]),
            output=row["output"],
            folder=os.fsdecode(folders.get(row["id"], "")),
        )
        for row in database.execute("SELECT * FROM charges WHERE data_set = ? ORDER BY id", (name,))
    ]


def _queries(database: sqlite3.Connection, charge: int) -> tuple[Query, ...]:
    return tuple(
        Query(
            row["name"],
            row["partition_name"],
            Interval(row["low"], row["high"]),
            GaussianMechanism(row["noise_multiplier"], row["sample_rate"], row["steps"]),
        )
        for row in database.execute("SELECT * FROM queries WHERE charge = ? ORDER BY rowid", (charge,))
    )
