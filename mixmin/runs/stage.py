"""A stage's life: checked, charged before it computes, resumed for nothing, published, and then reused."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from mixmin.data.records import Records
from mixmin.errors import Outdated, PrivacyRefusal
from mixmin.privacy.budget import Budget
from mixmin.privacy.keys import SecretKey, UnitTags, tag_units
from mixmin.privacy.ledger import Charge, Request, Total, cohort_of
from mixmin.privacy.plan import FINETUNE, SELECT, Query, run_epsilon
from mixmin.privacy.statement import Statement, round_up
from mixmin.progress import log
from mixmin.runs import release
from mixmin.runs.account import require_charged
from mixmin.runs.checks import check_before_stage
from mixmin.runs.fingerprint import ANY_ORDER, has_same_records
from mixmin.runs.lineage import Lineage
from mixmin.runs.names import set_cap
from mixmin.runs.planning import stated_epsilon
from mixmin.runs.run import Run
from mixmin.runs.stages import StageSpec
from mixmin.runs.status import Status, status
from mixmin.runs.upstream import changes_to_weights
from mixmin.storage import digest, remove, replacing, write_json
from mixmin.training.checkpoint import Checkpoint


@contextmanager
def open_stage(
    run: Run, spec: StageSpec, *, rerun: bool = False, publish: Callable[[Stage], None] | None = None
) -> Iterator[Stage]:
    """All ranks enter. If the stage is `pending`, the block computes its result and saves it.

    Afterwards the result is in the release, under a statement that covers it, unless `publish` sees to that.
    """
    if spec.records and run.config.not_private_because is None:
        run.ranks.from_leader(lambda: set_cap(run.account.ledger, run.account.data_set))
    stage = Stage(run, spec, status(run, spec), rerun)
    stage.status = run.ranks.from_leader(stage.admit)
    if stage.pending:
        is_charged = spec.records is not None and not stage.status.is_paid
        check_before_stage(run, is_charged=is_charged, scores=spec.scores)
        spec.trial(run)
        with run.timed(spec.name):
            yield stage
    else:
        log.info(spec.already)
        yield stage
    run.ranks.from_leader(lambda: stage.publish(publish))


def was_interrupted(run: Run, found: Status) -> bool:
    """A stage's checkpoints go last, so with them there, its command has not ended."""
    return found.charge is not None and run.folder.checkpoints_of(found.charge).exists()


@dataclass
class Stage:
    """Guarantee: a key serves one fingerprint, has its own charge, and is erased with its one result."""

    run: Run
    spec: StageSpec
    status: Status
    rerun: bool

    @property
    def pending(self) -> bool:
        return self.status.result is None

    @cached_property
    def records(self) -> Records[Any]:
        """The private records that the stage may read."""
        assert self.spec.records is not None
        return self.spec.records(self.run)

    @contextmanager
    def charge(self) -> Iterator[Budget]:
        """Charge the ledger, or take up the open charge. The block must end with `save`."""
        if self.status.is_paid:
            log.info("Resuming %s, at no further cost.", self.spec.name)
        charge = self.run.ranks.from_leader(self._open_charge)
        self.status = replace(self.status, charge=charge)
        yield self.budget
        self.run.ranks.from_leader(lambda: self._close_charge(charge))

    @property
    def budget(self) -> Budget:
        """Of the open charge."""
        config, charge = self.run.config, self.status.charge
        assert charge is not None
        seed = config.privacy.insecure_seed
        secret = charge.key if seed is None else SecretKey.insecure(seed).derive(self.spec.name)
        assert secret is not None
        return Budget(charge.queries, secret, config.private.num_units)

    @property
    def checkpoint(self) -> Checkpoint:
        folder, charge = self.run.folder, self.status.charge
        place = folder.checkpoints_of(charge) if charge else folder.checkpoints / self.spec.name
        name = digest(
            {key: own for key, own in self.status.fingerprint.items() if not key.endswith(ANY_ORDER)}
        )
        return Checkpoint(place / f"{name}.safetensors", self.run.ranks.leads)

    def save(self, result: Any, write: Callable[[Stage, Any, Path], None] | None = None) -> None:
        """Write the result under private/, from where it is published. Without `write` it is JSON."""
        folder, charge = self.run.folder, self.status.charge
        assert charge or not self.spec.records, "a private stage saves under its charge"
        path = (
            folder.output_of(charge) if charge else folder.checkpoints / self.spec.name
        ) / self.spec.result

        def write_whole() -> None:
            remove(path)
            with replacing(path) as partial:
                if write:
                    write(self, result, partial)
                else:
                    write_json(partial, result)

        self.run.ranks.from_leader(write_whole)
        self.status = replace(self.status, result=path)

    # The rest is for the leading rank alone.

    def admit(self) -> Status:
        """What is left to do, given `rerun`. It refuses now what the ledger would refuse later."""
        found = self.status
        if found.state == "outdated" and not self.rerun:
            raise Outdated(f"{found.reason}, or add --rerun to run {self.spec.name} again. {self._price()}")
        if self.rerun and found.state == "done" and not was_interrupted(self.run, found):
            is_new_backbone = not self.spec.records and not found.is_published
            found = found if is_new_backbone else replace(found, charge=None, result=None, is_published=False)
        if self.spec.records and not found.is_paid:
            self._require_room()
        return found

    def lineage(self) -> Lineage:
        assert self.status.charge is not None
        epsilon = stated_epsilon(self.run.config, self._with_earlier(self.status.charge.queries))
        return self.run.account.origin(
            self.status.charge, epsilon, starts := self.run.initial.lineage
        ), *starts

    def statement(self) -> Statement:
        """Of the result that is being saved."""
        assert self.status.charge is not None
        return release.statement_of(
            self.run, [*self.status.upstream.values(), self.status.charge], self.lineage()[1:]
        )

    def publish(self, own: Callable[[Stage], None] | None) -> None:
        # Earlier results do not vouch for the keys of the later stages, which may yet be refused.
        if self.status.charge and (self.spec.name == FINETUNE or not self.status.is_published):
            self._store_config(self.status.charge.queries)
        if self.spec.name == FINETUNE:
            self._note_units()
        if own:
            own(self)
        else:
            release.publish(self.run, self.spec, self.status, rerun=self.rerun)
        remove(self.run.folder.checkpoints / self.spec.name)

    def _open_charge(self) -> Charge:
        run, name, account = self.run, self.spec.name, self.run.account
        if (charge := self.status.charge) is None:
            if run.folder.release.exists():
                TemporaryFile(dir=run.folder.release).close()  # What cannot be published is not paid for.
            account.remember()
            queries, fingerprint = run.plan.stages[name], self.status.fingerprint
            terms = (account.run_id, name, run.plan_name, account.is_private, fingerprint, queries)
            request = Request(*terms, folder=str(run.folder.root))
            charge = account.ledger.charge(
                account.data_set, request, run.plan.after(name), units=self._units()
            )
        account.remember(charge)
        self._store_config(charge.queries)
        # A copy of this folder shares its id, and each may still need the keys of what was begun in it.
        for other in account.charges(name):
            began_here = other.folder in ("", str(run.folder.root))
            if other.key and other != charge and began_here and run.folder.checkpoints_of(other).exists():
                account.ledger.abandon(other)
        run.folder.checkpoints_of(charge).mkdir(parents=True, exist_ok=True)
        return charge

    def _units(self) -> UnitTags | None:
        """All that the stage may read or hold out. Records without ids are not told apart from run to run."""
        if (
            not (self.run.config.private.unit and self.run.config.privacy.epsilon)
            or self.spec.scores is not None
        ):
            return None
        data = self.run.private_data
        # An update's fixed test set may hold anybody, and only its metrics read that.
        is_cohort = cohort_of(self.run.account.data_set, self.run.plan.stages.get(self.spec.name, ()))
        parts = (data.records, None if is_cohort else data.fixed_test)
        return tag_units({unit for part in parts if part for unit in part.split_ids})

    def _note_units(self) -> None:
        """A finished run that is shown its data again tells the ledger who was in it, if that did not
        know."""
        unknown = [
            one
            for one in (*self.status.upstream.values(), self.status.charge)
            if one and one.queries and not one.known_since
        ]
        if unknown and (units := self._units()) is not None:
            same = [
                one for one in unknown if has_same_records(one.fingerprint, self.run.private_data.records)
            ]
            self.run.account.ledger.note_units(self.run.config.private.name, same, units)

    def _store_config(self, paid_for: Sequence[Query]) -> None:
        """A sweep's choice is among several configs, and stores what they share."""
        if paid_for and self.spec.name != SELECT:
            self.run.store_config(keeping=changes_to_weights(self.run, self.status.upstream))

    def _close_charge(self, charge: Charge) -> None:
        output = self.status.result and self.spec.digest(self.status.result)
        assert output, "the block saved no result"
        self.run.account.ledger.finish(charge, output)

    def _with_earlier(self, queries: Sequence[Query]) -> list[Query]:
        return [*(query for charge in self.status.upstream.values() for query in charge.queries), *queries]

    def _require_room(self) -> None:
        name, privacy = self.spec.name, self.run.config.privacy
        queries = self._with_earlier(self.run.plan.stages[name])
        spent = run_epsilon(queries, privacy.delta)
        if not spent <= stated_epsilon(self.run.config, queries):
            raise PrivacyRefusal(
                f"with what is already in the release, {name} would make it ε = {round_up(spent):g}, past "
                f"privacy.epsilon = {privacy.epsilon:g}; run the earlier stages again with --rerun, or put "
                "the settings back"
            )
        if self.run.account.is_private:
            require_charged(self.run.account.ledger, self.run.config.private.name, self.run.initial.lineage)
            self._announce(self._quote())

    def _announce(self, total: Total) -> None:
        """People try settings one after another, and each try is a release as far as the ledger knows."""
        ledger, name = self.run.account.ledger, self.run.config.private.name
        others = [one for one in ledger.charges(name) if one not in self.status.upstream.values()]
        before = ledger.total(name) if any(one.released and one.queries for one in others) else None
        if before and round_up(total.epsilon) > round_up(before.epsilon) and not self.run.has_stated_total:
            log.warning(
                "this run takes the total of %r from ε = %g to %g. `mixmin sweep` tries settings on public "
                "data, at no cost",
                name,
                round_up(before.epsilon),
                round_up(total.epsilon),
            )
            self.run.has_stated_total = True

    def _quote(self) -> Total:
        run, name = self.run, self.spec.name
        queries = [*run.plan.stages[name], *run.plan.after(name)]
        return run.account.ledger.quote(run.account.data_set, run.plan_name, queries)

    def _price(self) -> str:
        run, name = self.run, self.spec.name
        if not run.account.is_private:
            return "This run is not private, so that is outside the total."
        if not self.spec.records:
            return release.price_of_another_backbone(run)
        try:
            total = self._quote()
        except PrivacyRefusal as refusal:
            return f"The ledger would refuse that too: {refusal}"
        cost = round_up(run_epsilon(run.plan.stages[name], run.config.privacy.delta))
        later = ", and the stages after it must then run again too" if run.plan.after(name) else ""
        return (
            f"That is a new charge of ε = {cost:g}{later}; the data set's total would be "
            f"ε = {round_up(total.epsilon):g}."
        )


def check_before_run(run: Run, found: Mapping[str, Status]) -> None:
    """Make now the checks of a charge that is still to come, so that nothing is published before a refusal.

    `found` has the statuses of the run's stages.
    """
    if FINETUNE not in found or not found[FINETUNE].is_paid:
        check_before_stage(run, is_charged=True)
