"""A run folder's entries in the ledger."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from mixmin.config.schema import Config
from mixmin.errors import PrivacyRefusal
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.ledger import RECORD, Charge, DataSet, Ledger
from mixmin.privacy.plan import FINETUNE, LEARN_WEIGHTS
from mixmin.privacy.statement import Inherited
from mixmin.runs.folder import BACKBONE, STATEMENT, RunFolder, ledger_path, open_ledger
from mixmin.runs.lineage import (
    LINEAGE,
    Origin,
    inherited_guarantees,
    keyed_id,
    non_private_id,
    stated_lineage,
)
from mixmin.storage import read_json, write_json

LOOP = "own_loop"
"""The stage under which the ledger lists a caller's own loop."""


class Account:
    """Only the leading rank has one. It writes nothing before the first charge or split."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder, self._file = config, folder, folder.state
        privacy, private = config.privacy, config.private
        self.is_private = config.not_private_because is None
        is_new = not self._file.exists()
        new = {"format": 2, "id": secrets.token_hex(8)}
        self._state = new if is_new else read_json(self._file, newest_format=2)
        self.data_set = DataSet(
            private.name,
            private.unit,
            config.test_share,
            privacy.delta,
            privacy.lifetime_epsilon,
            privacy.lifetime_delta,
            self.run_id if folder.previous.exists() else "",
        )
        self.may_have_lost_its_id = is_new and (folder.release / BACKBONE).exists()

    @property
    def run_id(self) -> str:
        return f"{self._state['id']}/{self._folder.release.name}"

    @cached_property
    def ledger(self) -> Ledger:
        """Refused if it is not the one that this folder was charged to, or is an older copy of that."""
        ledger, name, state = open_ledger(ledger_path(self._config)), self.data_set.name, self._state
        if self._config.privacy.insecure_seed is not None or "split_key_check" not in state:
            return ledger
        if name not in ledger.data_sets() or _check(ledger.split_key(name)) != state["split_key_check"]:
            raise PrivacyRefusal(
                f"{self._folder.root} was run on {state['data_set']!r} with a split key that the ledger "
                f"{ledger.path} does not hold for {name!r}. With another key the partitions would overlap, "
                "and earlier spending would be forgotten; restore the ledger, privacy.ledger or private.name"
            )
        if state["last_charge"] not in [_name(charge) for charge in ledger.charges(name)]:
            raise PrivacyRefusal(
                f"the ledger {ledger.path} lacks a charge that {self._folder.root} was given, so it is an "
                "older copy and its total is too low; restore the newest one"
            )
        return ledger

    @cached_property
    def split_key(self) -> SecretKey:
        return self.ledger.split_key(self.data_set.name)

    def charges(self, stage: str) -> list[Charge]:
        """This data set's charges for a stage, from all runs that are as private as this. Oldest first."""
        charges = self.ledger.charges(self.data_set.name)
        return [charge for charge in charges if charge.stage == stage and charge.released == self.is_private]

    def remember(self, charge: Charge | None = None) -> None:
        """Store the folder's id and, from its first charge on, what ties it to this ledger."""
        if charge is not None:
            self._state["id"] = charge.run.partition("/")[0]
        if charge is not None and self.is_private:
            ties = {"data_set": self.data_set.name, "split_key_check": _check(self.split_key)}
            self._state |= ties | {"last_charge": _name(charge)}
        write_json(self._file, self._state)

    def origin(self, charge: Charge, epsilon: float, starts: Iterable[Origin] = ()) -> Origin:
        """This run's entry in the lineage of what `charge` paid for, which has these `starts`."""
        data_set = self.data_set
        origin = origin_of(
            charge, self.ledger, data_set.name, epsilon, data_set.delta, data_set.unit or RECORD
        )
        if not (charge.cohort and charge.released):
            return origin
        charges = self.ledger.charges(data_set.name)
        apart = self.known_before(min(one.id for one in charges if one.cohort == charge.cohort))
        excludes = [one.charge for one in starts if not one.cohort and one.charge in apart]
        earlier = (one for one in charges if one.cohort not in ("", charge.cohort) and one.id < charge.id)
        excludes += [keyed_id(self.split_key, _name(one)) for one in earlier if one.released]
        cohort = keyed_id(self.split_key, "cohort", charge.cohort)
        return replace(origin, cohort=cohort, excludes=tuple(dict.fromkeys(excludes)))

    def known_before(self, began: float = math.inf) -> set[str]:
        """The entries of a lineage whose units an update leaves out, if its first charge has the id `began`.

        A model's entry covers its run's earlier charges, and weights that may have been learned in any
        folder.
        """
        charges = self.ledger.charges(self.data_set.name)
        unknown = [one for one in charges if one.queries and not (one.known_since or math.inf) < began]
        return {
            keyed_id(self.split_key, _name(own))
            for own in charges
            if not any(
                one.id <= own.id and (one.run == own.run or (one.released and one.stage == LEARN_WEIGHTS))
                for one in unknown
            )
        }

    def require_known(self) -> None:
        """An update leaves out those whom its ledger knows, so that must be the last release's ledger."""
        if not self.data_set.cohort:
            return
        statement = self._folder.previous / STATEMENT
        last = stated_lineage(self._folder.previous / LINEAGE, statement, may_be_empty=True)
        makers = last if statement.exists() and read_json(statement).get("merged") else last[:1]
        ours = own_ids(self.ledger, self.data_set.name)
        if any(one.epsilon for one in last) and not any(one.data_set in ours for one in makers):
            raise PrivacyRefusal(
                f"the ledger {self.ledger.path} does not know the last release under {self.data_set.name!r}, "
                "so it cannot tell who is new; restore privacy.ledger or private.name. Another site's "
                "release belongs in public.NAME.model, with another output"
            )

    def inherited(self, lineage: Iterable[Origin]) -> tuple[Inherited, ...]:
        """The guarantees in `lineage`, among which the ledger knows those for this data set."""
        return inherited_guarantees(lineage, own_ids(self.ledger, self.data_set.name))


def has_what_ifs(ledger: Ledger, name: str) -> bool:
    """Whether weights or a model have been trained on this data outside the total."""
    trainings = (charge for charge in ledger.charges(name) if charge.stage in (LEARN_WEIGHTS, FINETUNE, LOOP))
    return not all(charge.released for charge in trainings)


def require_charged(ledger: Ledger, name: str, lineage: Iterable[Origin]) -> None:
    """The total must hold what a starting model has cost this data set."""
    if name not in ledger.data_sets():
        return
    key = ledger.split_key(name)
    known = {keyed_id(key, _name(charge)) for charge in ledger.charges(name)}
    if any(origin.data_set == keyed_id(key) and origin.charge not in known for origin in lineage):
        raise PrivacyRefusal(
            f"the ledger {ledger.path} lacks a charge on {name!r} that the starting model was given, so it "
            "is an older copy and its total is too low; restore the newest one"
        )


def origin_of(charge: Charge, ledger: Ledger, name: str, epsilon: float, delta: float, unit: str) -> Origin:
    if not charge.released:
        return Origin(non_private_id(name), "", None, delta, unit)
    key = ledger.split_key(name)
    return Origin(keyed_id(key), keyed_id(key, _name(charge)), epsilon, delta if epsilon else 0.0, unit)


def own_ids(ledger: Ledger, name: str) -> set[str]:
    """How a lineage refers to the data set `name`."""
    known = [keyed_id(ledger.split_key(name))] if name in ledger.data_sets() else []
    return {*known, non_private_id(name)}


def _name(charge: Charge) -> str:
    return f"{charge.id} {charge.charged_at}"


def _check(key: SecretKey) -> str:
    return key.derive("check").material.hex()
