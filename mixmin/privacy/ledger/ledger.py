"""Each change to the ledger, and each question to it."""

from __future__ import annotations

import json
import math
import os
import secrets
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mixmin.privacy.accounting import budget_mu, gaussian_epsilon
from mixmin.privacy.errors import PrivacyRefusal
from mixmin.privacy.keys import SecretKey, UnitTags
from mixmin.privacy.ledger.admission import admit, cohort_of
from mixmin.privacy.ledger.entries import (
    Charge,
    DataSet,
    Planned,
    Request,
    Total,
    read_charges,
    register,
    spendings,
)
from mixmin.privacy.ledger.file import transaction
from mixmin.privacy.ledger.units import note_read, were_read
from mixmin.privacy.lifetime import total_spent
from mixmin.privacy.plan import Query


class Ledger:
    """A SQLite file. Each change is one exclusive transaction, so runs that share it cannot overspend it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def data_sets(self) -> list[str]:
        with transaction(self.path) as database:
            return [row["name"] for row in database.execute("SELECT name FROM data_sets ORDER BY name")]

    def split_key(self, name: str) -> SecretKey:
        """The key that places this data set's units, drawn the first time that it is asked for."""
        with transaction(self.path, create=True) as database:
            return SecretKey(register(database, name)["split_key"])

    def charges(self, name: str) -> list[Charge]:
        """All charges, oldest first."""
        with transaction(self.path) as database:
            return read_charges(database, name)

    def capped(self) -> set[str]:
        """The data sets that have a cap."""
        with transaction(self.path) as database:
            rows = database.execute("SELECT name FROM data_sets WHERE lifetime_epsilon IS NOT NULL")
            return {row["name"] for row in rows}

    def total(self, name: str) -> Total | None:
        """The total so far, or None if nothing has been released."""
        with transaction(self.path) as database:
            row = database.execute("SELECT * FROM data_sets WHERE name = ?", (name,)).fetchone()
            if not (spent := spendings(database, name)):
                return None
            epsilon, mu, is_exact = total_spent(spent, row["lifetime_delta"])
            return Total(epsilon, row["lifetime_delta"], row["lifetime_epsilon"], mu, is_exact)

    def allowance(self, name: str, runs: int) -> float | None:
        """The ε that each of so many further runs of full batches on everybody may have, if there is a
        cap."""
        with transaction(self.path) as database:
            row = database.execute("SELECT * FROM data_sets WHERE name = ?", (name,)).fetchone()
            if row is None or row["lifetime_epsilon"] is None or row["lifetime_delta"] is None:
                return None
            delta, spent = row["lifetime_delta"], spendings(database, name)
            left = (
                budget_mu(row["lifetime_epsilon"], delta) ** 2
                - total_spent(spent, delta, with_planned=True).mu ** 2
            )
        return gaussian_epsilon(math.sqrt(max(left, 0) / runs), delta)

    def new_among(self, data_set: DataSet, tags: UnitTags, *, released: bool) -> NDArray[np.bool_]:
        """Whether each unit is one that the update `data_set.cohort` may read."""
        with transaction(self.path) as database:
            found = ~were_read(database, data_set.name, tags, released=released, except_by=data_set.cohort)
            database.rollback()
            return found

    def note_units(self, name: str, charges: Sequence[Charge], tags: UnitTags) -> None:
        """These charges, whose units the ledger has not known, read no others."""
        with transaction(self.path) as database:
            for charge in charges:
                note_read(database, name, tags, released=charge.released, cohort="")
                database.execute(
                    "UPDATE charges SET known_since = (SELECT max(id) FROM charges) WHERE id = ? AND "
                    "known_since IS NULL",
                    (charge.id,),
                )

    def quote(self, data_set: DataSet, plan: str, queries: Sequence[Query]) -> Total:
        """The total that `queries` would bring about, or the refusal that they would meet.

        Records nothing.
        """
        return self.quote_in_turn(data_set, [(plan, queries)])

    def quote_in_turn(self, data_set: DataSet, runs: Sequence[Planned]) -> Total:
        """The same for several runs, which will be charged in this order."""
        with transaction(self.path) as database:
            total = admit(database, data_set, runs)
            database.rollback()
            return total

    def charge(
        self,
        data_set: DataSet,
        request: Request,
        later: Sequence[Query] = (),
        *,
        keeps_key: bool = True,
        units: UnitTags | None = None,
    ) -> Charge:
        """Record `request` before it runs, and draw its key, unless the caller has one that is never stored.

        It is refused unless the run's `later` queries fit under the cap too, since half a run wastes budget.
        An unreleased request is listed, pins nothing and stays outside the total. `units` are all that it may
        read.
        """
        with transaction(self.path, create=True) as database:
            register(database, data_set.name)
            if request.released:
                admit(database, data_set, [(request.plan, [*request.queries, *later])])
            cohort = cohort_of(data_set, request.queries)
            if cohort and (
                units is None
                or were_read(
                    database, data_set.name, units, released=request.released, except_by=cohort
                ).any()
            ):
                raise PrivacyRefusal(
                    "another run has just been charged for some of this update's new units, and nothing was "
                    "charged here. Run it again, and they are left out"
                )
            place = (data_set.name, request.run, request.stage)
            now = datetime.now(UTC).isoformat(timespec="seconds")
            key = SecretKey.generate().material if keeps_key else None
            terms = (request.plan, request.released, json.dumps(request.fingerprint), now, key)
            charge = database.execute(
                "INSERT INTO charges VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, NULL, ?, ?, ?, NULL)",
                (*place, *terms, os.fsencode(request.folder), secrets.token_hex(6), cohort),
            ).lastrowid
            if units is not None and request.queries:
                note_read(database, data_set.name, units, released=request.released, cohort=cohort)
                database.execute("UPDATE charges SET known_since = id WHERE id = ?", (charge,))
            database.executemany(
                "INSERT INTO queries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    (
                        charge,
                        one.name,
                        one.partition,
                        *astuple(one.interval),
                        *astuple(one.mechanism),
                        planned,
                    )
                    for planned, queries in ((False, request.queries), (True, later))
                    for one in queries
                ),
            )
            return read_charges(database, data_set.name)[-1]

    def set_cap(self, data_set: DataSet) -> None:
        """Remember the cap that `data_set` names, even if the run is then refused or has nothing to do."""
        if data_set.lifetime_epsilon is not None:
            with transaction(self.path, create=True) as database:
                register(database, data_set.name)
                database.execute(
                    "UPDATE data_sets SET lifetime_epsilon = ?, lifetime_delta = coalesce(?, lifetime_delta) "
                    "WHERE name = ?",
                    (data_set.lifetime_epsilon, data_set.lifetime_delta, data_set.name),
                )

    def swap(self, old: Charge, fingerprint: dict[str, str], digests: Sequence[str], lineage: str) -> bool:
        """Replace the fingerprint of `old`, if the ledger still has it. Of several callers with the same
        `old` only one succeeds, so a count that is kept this way never gives a step out twice.
        The same transaction does what `note_model` does."""
        with transaction(self.path) as database:
            _note_model(database, digests, lineage)
            swapped = database.execute(
                "UPDATE charges SET inputs = ? WHERE id = ? AND run = ? AND inputs = ?",
                (json.dumps(fingerprint), old.id, old.run, json.dumps(old.fingerprint)),
            )
            return swapped.rowcount == 1

    def note_model(self, digests: Sequence[str], lineage: str) -> None:
        """Keep the digests of trained tensors, with what they owe to private data."""
        with transaction(self.path) as database:
            _note_model(database, digests, lineage)

    def restate_models(self, digests: Iterable[str], larger: str) -> None:
        """The noted models that have one of these tensors now owe `larger`, which covers what they did."""
        with transaction(self.path) as database:
            rows = [(larger, digest) for digest in digests]
            database.executemany("UPDATE models SET lineage = ? WHERE instr(digests, ?)", rows)

    def knows_models_of(self, origin: str) -> bool:
        """Whether any noted tensor has this id in its lineage."""
        with transaction(self.path) as database:
            return bool(
                database.execute("SELECT 1 FROM models WHERE instr(lineage, ?)", (origin,)).fetchone()
            )

    def lineages_of(self, digests: Iterable[str]) -> list[str]:
        """Of the noted models that have one of these tensors, newest first."""
        wanted = set(digests)
        with transaction(self.path) as database:
            models = database.execute("SELECT * FROM models ORDER BY rowid DESC").fetchall()
        return [row["lineage"] for row in models if not wanted.isdisjoint(row["digests"].split())]

    def abandon(self, charge: Charge) -> None:
        """Erase the key of a charge that will not be finished. It stays in the total."""
        with transaction(self.path) as database:
            database.execute(
                "UPDATE charges SET key = NULL WHERE id = ? AND run = ?", (charge.id, charge.run)
            )

    def finish(self, charge: Charge, output: str) -> None:
        """Erase the key, so that the noise can be neither rebuilt nor used again."""
        with transaction(self.path, create=True) as database:
            ended = database.execute(
                "UPDATE charges SET key = NULL, output = ? WHERE id = ? AND run = ? AND key IS NOT NULL",
                (output, charge.id, charge.run),
            )
            if ended.rowcount != 1:
                raise PrivacyRefusal(
                    f"the ledger {self.path} no longer has this {charge.stage} open (was it ended from a "
                    "copy of the run folder?), so this result is not released"
                )


def _note_model(database: sqlite3.Connection, digests: Sequence[str], lineage: str) -> None:
    """A loop notes a few at every step, so they join the last row until that fills a page."""
    if digests:
        values = " " + " ".join(sorted(digests)), lineage
        if not database.execute(
            "UPDATE models SET digests = digests || ? WHERE lineage = ? AND length(digests) < 3000 "
            "AND rowid = (SELECT max(rowid) FROM models)",
            values,
        ).rowcount:
            database.execute("INSERT INTO models VALUES (?, ?)", values)
