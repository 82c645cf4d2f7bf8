"""The ledger's SQLite file: its format, its lock, and what a change leaves on the disk."""

from __future__ import annotations

import errno
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock

from mixmin.privacy.errors import PrivacyRefusal

_FORMAT = 2
_LOCK_WAIT_SECONDS = 120
_REMOTE = ("nfs", "cifs", "smb", "afs", "9p", "fuse.", "vboxsf", "davfs", "webdav", "lustre")
UNITS_TABLE = """CREATE TABLE units (
    data_set TEXT NOT NULL, released INTEGER NOT NULL, cohort TEXT NOT NULL, hashes BLOB NOT NULL)"""
_SCHEMA = f"""
    CREATE TABLE data_sets (
        name TEXT PRIMARY KEY, split_key BLOB NOT NULL,
        unit TEXT, test_share REAL, lifetime_epsilon REAL, lifetime_delta REAL);
    CREATE TABLE charges (
        id INTEGER PRIMARY KEY AUTOINCREMENT, data_set TEXT NOT NULL REFERENCES data_sets (name),
        run TEXT NOT NULL, stage TEXT NOT NULL, plan TEXT NOT NULL, released INTEGER NOT NULL,
        inputs TEXT NOT NULL, charged_at TEXT NOT NULL, key BLOB, output TEXT,
        folder BLOB NOT NULL, token TEXT NOT NULL, cohort TEXT NOT NULL, known_since INTEGER);
    CREATE TABLE queries (
        charge INTEGER NOT NULL REFERENCES charges (id),
        name TEXT NOT NULL, partition_name TEXT NOT NULL, low REAL NOT NULL, high REAL NOT NULL,
        noise_multiplier REAL NOT NULL, sample_rate REAL NOT NULL, steps INTEGER NOT NULL,
        failure REAL NOT NULL, planned INTEGER NOT NULL);
    CREATE TABLE models (digests TEXT NOT NULL, lineage TEXT NOT NULL);
    {UNITS_TABLE};
    CREATE INDEX queries_by_charge ON queries (charge);
    PRAGMA user_version = {_FORMAT};
"""


@contextmanager
def transaction(path: Path, *, create: bool = False) -> Iterator[sqlite3.Connection]:
    """Open the file. A ledger that does not exist yet reads as empty, and only `create` makes it."""
    with locked(path, create=create) as database:
        _require_format(path, database)
        yield database


@contextmanager
def locked(path: Path, *, create: bool = False) -> Iterator[sqlite3.Connection]:
    """A transaction on a file of whatever format."""
    try:
        if create and not path.exists():
            _create(path)
        exists = path.exists()
        with closing(
            sqlite3.connect(path if exists else ":memory:", _LOCK_WAIT_SECONDS, isolation_level=None)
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
            try:
                yield database
            except PrivacyRefusal:
                database.rollback()
                _wipe_journal(path)
                raise
            database.commit()
            _wipe_journal(path)
    except (sqlite3.Error, json.JSONDecodeError) as error:
        if getattr(error, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_WRITE"):
            raise OSError(errno.ENOSPC, f"cannot write the ledger ({error})", str(path)) from error
        raise PrivacyRefusal(
            f"the ledger {path} cannot be used ({error}). It has not been changed or reset; if "
            "it is damaged, restore it from a backup"
        ) from error


def _create(path: Path) -> None:
    """The file appears whole, so that an empty one is a damaged ledger and is never taken for a new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    new = path.with_name(f".{path.name}.new")
    with FileLock(new.with_suffix(".lock")):
        if not path.exists():
            new.unlink(missing_ok=True)
            new.touch(mode=0o600)
            with closing(sqlite3.connect(new)) as database:
                database.executescript(_SCHEMA)
            new.rename(path)


def _wipe_journal(path: Path) -> None:
    """It holds the changed pages as they were, keys and all, and deleting it leaves those on the disk."""
    journal = Path(f"{path.resolve()}-journal")
    if journal.exists():
        with journal.open("r+b", buffering=0) as file:
            file.write(bytes(journal.stat().st_size))
            os.fsync(file.fileno())


def _require_format(path: Path, database: sqlite3.Connection) -> None:
    version = database.execute("PRAGMA user_version").fetchone()[0]
    if version == 0:
        raise sqlite3.DatabaseError("it is empty, or not a ledger")
    if version != _FORMAT:
        raise PrivacyRefusal(f"the ledger {path} has format {version}, and this mixmin reads {_FORMAT}")


def untrusted_file_system(path: Path) -> str | None:
    """The kind of the file system that holds `path`, if it is one whose locks may not reach other
    machines."""
    import psutil

    mounts = (
        one for one in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(one.mountpoint)
    )
    mount = max(mounts, key=lambda one: len(one.mountpoint), default=None)
    is_remote = mount and (mount.fstype.lower().startswith(_REMOTE) or "remote" in mount.opts.split(","))
    return str(mount.fstype) if mount and is_remote else None
