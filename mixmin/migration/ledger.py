"""A ledger, in one transaction."""

from __future__ import annotations

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from mixmin.migration.settings import CALIBRATED_WITH_THE_WEIGHTS, COVERED, converted
from mixmin.progress import log
from mixmin.storage import digest, replacing

_PLANNED = "planned:"
_CHANGES = (
    "CREATE TABLE IF NOT EXISTS models (digests TEXT NOT NULL, lineage TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS folders (charge INTEGER PRIMARY KEY, path BLOB)",
    "ALTER TABLE charges ADD COLUMN folder BLOB NOT NULL DEFAULT x''",
    "ALTER TABLE charges ADD COLUMN token TEXT NOT NULL DEFAULT ''",
    "UPDATE charges SET folder = coalesce((SELECT path FROM folders WHERE charge = charges.id), x'')",
    "DROP TABLE folders",
    "ALTER TABLE queries ADD COLUMN failure REAL NOT NULL DEFAULT 0",
    "ALTER TABLE queries ADD COLUMN planned INTEGER NOT NULL DEFAULT 0",
    f"UPDATE queries SET planned = 1, name = substr(name, {len(_PLANNED) + 1}) WHERE name LIKE '{_PLANNED}%'",
    "ALTER TABLE charges ADD COLUMN cohort TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE charges ADD COLUMN known_since INTEGER",
    "ALTER TABLE data_sets DROP COLUMN renyi_order",
    "PRAGMA user_version = 2",
)


def migrate_ledger(path: Path) -> None:
    """Guarantee: every key, charge, pin and cap stays, and a kill leaves the ledger in one format or the
    other. The backup is whole before anything changes."""
    from mixmin.privacy.ledger.file import UNITS_TABLE, locked

    if not path.exists():
        return
    with locked(path) as database:
        if database.execute("PRAGMA user_version").fetchone()[0] != 1:
            return
        backup = _back_up(path, database)
        for statement in (UNITS_TABLE, *_CHANGES):
            database.execute(statement)
        for charge in database.execute("SELECT * FROM charges ORDER BY id").fetchall():
            _convert(database, charge)
    log.info("The ledger %s now has format 2. Its backup %s holds secret keys too.", path, backup.name)


def _back_up(path: Path, database: sqlite3.Connection) -> Path:
    """An earlier backup stays, since the ledger may have been put back from an older one still."""
    content, ledger = database.serialize(), path.resolve()
    backup = ledger.with_name(f"{ledger.name}.format-1-{digest(content)[:8]}")
    with replacing(backup) as partial:
        partial.touch(mode=0o600)
        partial.write_bytes(content)
    return backup


def _convert(database: sqlite3.Connection, charge: sqlite3.Row) -> None:
    before = json.loads(charge["inputs"])
    with_finetuning = charge["stage"] == "learn_weights" and "privacy.composition" in before
    inputs = converted(
        before, (*COVERED.get(charge["stage"], ()), *CALIBRATED_WITH_THE_WEIGHTS * with_finetuning)
    )
    # The names of the folders with its output and its checkpoints end in this.
    token = digest(charge["run"], charge["charged_at"], charge["plan"], before)[:12]
    database.execute(
        "UPDATE charges SET inputs = ?, token = ? WHERE id = ?", (json.dumps(inputs), token, charge["id"])
    )
    if with_finetuning:
        database.execute(
            "UPDATE charges SET plan = ? WHERE plan = ?", (_plan(database, charge, inputs), charge["plan"])
        )


def _plan(database: sqlite3.Connection, charge: sqlite3.Row, inputs: dict[str, str]) -> str:
    """Today's name of a plan under sequential composition, which its finetuning may yet be charged under."""
    with closing(
        database.execute("SELECT name, high FROM queries WHERE charge = ?", (charge["id"],))
    ) as rows:
        ends = dict(rows.fetchall())
    value = {
        key: json.loads(text)
        for key, text in inputs.items()
        if key.startswith(("privacy.", "split.", "finetune."))
    }
    refit_share = value.get("finetune.refit_share")
    # A fixed test set is not in the fingerprint, and leaves no test partition.
    has_test_partition = ends["learn_weights"] != 1 - value["split.validation"]
    return digest(
        {
            "epsilon": value.get("privacy.epsilon"),
            "attack_accuracy": value.get("privacy.attack_accuracy"),
            "delta": value["privacy.delta"],
            "composition": "sequential",
            "weights_share": float(inputs.get("automatic.share") or value["split.weights"]),
            "validation_share": value["split.validation"],
            "test_share": value["split.test"] if has_test_partition else 0.0,
            "needs_count": "private.num_units" not in inputs,
            "needs_ranges": "column_ranges" in ends,
            "sample_rate": value["finetune.sample_rate"],
            "steps": value["finetune.steps"],
            "refit": refit_share and (refit_share, value["finetune.refit_steps"]),
        }
    )
