"""A run's dealings with the ledger: its plan, its partitions, and which charges its results came from."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from mixmin.config.schema import Config
from mixmin.data.records import Records
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.ledger import Charge, Ledger, Terms
from mixmin.privacy.plan import FINETUNE, LEARN_WEIGHTS, TEST_METRICS, Plan, plan_run, with_test_metrics
from mixmin.privacy.split import Partition
from mixmin.privacy.statement import RECORD, Inherited
from mixmin.runs.folder import METRICS, MODEL, WEIGHTS, ledger_path
from mixmin.runs.lineage import Origin, exposed_mark, inherited_guarantees, mark
from mixmin.runs.run import Run
from mixmin.runs.weights import learned_digest, were_learned
from mixmin.storage import digest, digest_files, read_json, write_json


@dataclass(frozen=True)
class Product:
    """The file or folder that a stage pays for, and the digest by which the ledger knows it."""

    name: str
    digest: Callable[[Path], str] = digest_files

    def is_in(self, folder: Path) -> bool:
        """Weights that were not learned go by the same name, and nobody paid for them."""
        path = folder / self.name
        return were_learned(path) if self.name == WEIGHTS else path.exists()

    def digest_in(self, folder: Path) -> str | None:
        try:
            return self.digest(folder / self.name) if self.is_in(folder) else None
        except InputError:
            return None


PRODUCTS = {
    LEARN_WEIGHTS: Product(WEIGHTS, learned_digest),
    FINETUNE: Product(MODEL),
    TEST_METRICS: Product(METRICS),
}


def plan_of(config: Config) -> Plan:
    try:
        plan = plan_run(**config.plan_arguments)
    except ValueError as error:
        raise InputError(f"privacy: {error}") from error
    # It changes no other query, so it is no part of the plan's name, and may be asked for later.
    releases, privacy = config.evaluation.release, config.privacy
    return with_test_metrics(plan, privacy.full_batch_epsilon, privacy.delta) if releases else plan


def plan_name(config: Config) -> str:
    """Equal for configs that have the same plan."""
    return digest(config.plan_arguments)


def terms_of(config: Config) -> Terms:
    privacy, private = config.privacy, config.private
    return Terms(
        private.name,
        private.unit or RECORD,
        config.test_share,
        privacy.delta,
        privacy.lifetime_epsilon,
        privacy.lifetime_delta,
    )


def inherited_by(run: Run, lineage: Iterable[Origin]) -> tuple[Inherited, ...]:
    """The guarantees in `lineage`, among which the ledger knows those for the run's own data set."""
    ledger, name = Ledger(ledger_path(run.config)), run.config.private.name
    known = run.ranks.from_leader(
        lambda: {mark(ledger.split_key(name))} if name in ledger.data_sets() else set()
    )
    return inherited_guarantees(lineage, {*known, exposed_mark(run.config)})


class Account:
    """Only the leading rank opens the ledger. All ranks call every method."""

    products: ClassVar = PRODUCTS

    def __init__(self, run: Run) -> None:
        self.run, self.terms, self.ledger = run, terms_of(run.config), Ledger(ledger_path(run.config))
        self.is_private = run.config.not_private_because is None
        self.plan_name = plan_name(run.config)
        self.run_id, self._split_key = run.ranks.from_leader(self._enrol)

    @cached_property
    def plan(self) -> Plan:
        return self.run.ranks.from_leader(lambda: plan_of(self.run.config))

    def partition(self, records: Records[Any], name: Partition) -> Records[Any]:
        return records.select(self.plan.split[name].holds(records.split_ids, self._split_key))

    def read_by(self, stage: str, records: Records[Any]) -> Records[Any]:
        """Those of `records` that the plan gives to a private stage."""
        return self.partition(records, self.plan.query(stage).partition)

    def test_records(self, keep: Sequence[str] = ()) -> Records[Any]:
        """The fixed test set, or else the test partition."""
        data = self.run.task.read_private(keep) if keep else self.run.private_data
        return self.partition(data.records, "test") if data.fixed_test is None else data.fixed_test

    def charges(self, stage: str) -> list[Charge]:
        """This data set's charges for a stage, from all runs of this kind, private or not. Oldest first."""
        everything = self.run.ranks.from_leader(lambda: self.ledger.charges(self.terms.data_set))
        return [
            charge for charge in everything if charge.stage == stage and charge.released == self.is_private
        ]

    def origin(self, charge: Charge, epsilon: float) -> Origin:
        """This run's entry in the lineage of what `charge` paid for."""
        delta, unit = self.terms.delta, self.terms.unit
        if not self.is_private:
            return Origin(exposed_mark(self.run.config), "", None, delta, unit)
        return Origin(mark(self._split_key), mark(self._split_key, _name(charge)), epsilon, delta, unit)

    def paid_for(self, stage: str, changes: Callable[[Charge], list[str]] = lambda _: []) -> Charge | None:
        """The charge that the stage's result in the release came from.

        Of several, that with the fewest `changes`.
        """
        found = self.run.ranks.from_leader(lambda: self.products[stage].digest_in(self.run.folder.release))
        matching = [charge for charge in self.charges(stage) if found and charge.output == found]
        # Runs that are not private may repeat exactly, so several charges may have one result.
        ours = (self.run_id, self.run.lender)
        return max(
            matching, key=lambda charge: (charge.run in ours, -len(changes(charge)), charge.id), default=None
        )

    def charges_after(self, stage: str) -> list[Charge]:
        """Those behind the release's results of the later stages."""
        later = list(PRODUCTS)[list(PRODUCTS).index(stage) + 1 :]
        return [charge for name in later if (charge := self.paid_for(name))]

    def _enrol(self) -> tuple[str, SecretKey]:
        """Tie the folder to one data set and one split key, so that a lost ledger is noticed."""
        config, file = self.run.config, self.run.folder.private / "run.json"
        state: dict[str, Any] = (
            read_json(file) if file.exists() else {"format": 1, "id": secrets.token_hex(8)}
        )
        if config.privacy.insecure_seed is not None:
            key = SecretKey.insecure(config.privacy.insecure_seed).derive("split")
        else:
            known = self.terms.data_set in self.ledger.data_sets()
            if "split_key_check" in state and not (
                known and _check(self.ledger.split_key(self.terms.data_set)) == state["split_key_check"]
            ):
                raise PrivacyRefusal(
                    f"{config.output} was run on {state['data_set']!r} with a split key that the ledger "
                    f"{self.ledger.path} does not hold for {self.terms.data_set!r}. With another key the "
                    "partitions would overlap, and earlier spending would be forgotten; restore the "
                    "ledger, privacy.ledger or private.name"
                )
            if "last_charge" in state and state["last_charge"] not in map(
                _name, self.ledger.charges(self.terms.data_set)
            ):
                raise PrivacyRefusal(
                    f"the ledger {self.ledger.path} lacks a charge that {config.output} was given, so it "
                    "is an older copy and its total is too low; restore the newest one"
                )
            key = self.ledger.split_key(self.terms.data_set)
        if not file.exists():
            write_json(file, state)
        return f"{state['id']}/{self.run.folder.release.name}", key

    def remember(self, charge: Charge) -> None:
        """From the first charge on.

        Before it, a folder may still change its ledger or its data set's name.
        """
        file = self.run.folder.private / "run.json"
        if self.is_private:
            ties = {"data_set": self.terms.data_set, "split_key_check": _check(self._split_key)}
            write_json(file, read_json(file) | ties | {"last_charge": _name(charge)})


def _name(charge: Charge) -> str:
    return f"{charge.id} {charge.charged_at}"


def _check(key: SecretKey) -> str:
    return key.derive("check").material.hex()
