"""A private stage's life: charged before it computes, resumed for nothing, and reused once it has ended."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import mixmin
from mixmin.errors import Outdated, PrivacyRefusal
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.ledger import Charge, Request
from mixmin.privacy.mechanism import noisy_count
from mixmin.privacy.plan import COUNT, SELECT, Query, run_epsilon
from mixmin.privacy.statement import round_up
from mixmin.progress import log
from mixmin.runs.account import Account
from mixmin.runs.inputs import VERSION, Inputs, changes, listed
from mixmin.storage import flush, remove


@dataclass(frozen=True)
class Paid:
    """What a stage may use now that it has been charged."""

    charge: Charge
    secret: SecretKey
    num_units: int | None
    output: Path
    """Where the stage writes its result."""
    checkpoints: Path

    def query(self, name: str) -> Query:
        """As the ledger has it, so that a resumed stage runs exactly what was charged."""
        return next(query for query in self.charge.queries if query.name == name)

    def key(self, name: str) -> SecretKey:
        return self.secret.derive(name)

    def expected_units(self, exact: int) -> float:
        """The partition's size: from the declared count, or else from a noisy one that was part of the
        charge."""
        stage = self.charge.stage
        if self.num_units is not None:
            return self.num_units * self.query(stage).interval.share
        return noisy_count(exact, self.query(COUNT[stage]).mechanism, self.key(COUNT[stage]))


class PrivateStage:
    """Decides, before any work, whether a stage is done, resumes, is charged, or is refused.

    Guarantee: a key is used for one set of `inputs` only, and each key has its own charge in the ledger.
    `upstream` are the queries behind the rest of the release; with this stage's they must fit the run's ε.
    """

    def __init__(
        self, account: Account, name: str, inputs: Inputs, *, rerun: bool, upstream: Sequence[Query] = ()
    ) -> None:
        self._account, self._name, self._upstream = account, name, upstream
        self._inputs = inputs | {VERSION: mixmin.__version__}
        self._product, self._folder, self._ranks = (
            account.products[name],
            account.run.folder,
            account.run.ranks,
        )
        # All ranks take part in planning, so the leader must not be the first to ask when it works alone.
        self._plan = account.plan
        if name != SELECT:
            self._folder.require_no_winner()
        if differing := [
            key for other in self._ranks.gather(self._inputs) for key in changes(other, self._inputs)
        ]:
            raise PrivacyRefusal(
                f"the ranks must read the same, and they differ in {listed(sorted(set(differing)))}"
            )
        if account.is_private:
            self._ranks.from_leader(lambda: account.ledger.set_cap(account.terms))
        self._published = account.paid_for(name, self._changes)
        own = [charge for charge in account.charges(name) if charge.run == account.run_id]
        self._unfinished = [charge for charge in own if charge.key is not None]
        kept = self._ranks.from_leader(
            lambda: [charge for charge in own if not self._changes(charge) and self._is_kept(charge)]
        )
        if self._published and not self._changes(self._published):
            kept.append(self._published)
        self._charge: Charge | None = None
        if resumable := [charge for charge in self._unfinished if not self._changes(charge)]:
            self._charge = resumable[-1]
        elif kept and not rerun:
            self._charge = max(kept, key=lambda charge: charge.id)
        elif not rerun:
            self._refuse_to_spend_again(own[-1] if own else self._published)
        if self._charge is None:
            self._require_room()

    @property
    def is_done(self) -> bool:
        return self._charge is not None and self._charge.output is not None

    @property
    def is_charged(self) -> bool:
        return self._charge is not None

    @contextmanager
    def charged(self) -> Iterator[Paid]:
        """Charge, or take up the open charge.

        When the block ends, the result is recorded and the key erased.
        """
        account, config = self._account, self._account.run.config
        if self._charge is None:
            self._charge = self._ranks.from_leader(self._open_charge)
        else:
            log.info("Resuming %s, at no further cost.", self._name)
        charge, seed = self._charge, config.privacy.insecure_seed
        secret = charge.key if seed is None else SecretKey.insecure(seed).derive(self._name)
        assert secret is not None
        output, checkpoints = self._folder.output_of(charge), self._folder.checkpoints_of(charge)

        def begin() -> None:
            account.remember(charge)
            # A copy of this folder shares its id, and may still need the keys of what was begun there.
            for other in self._unfinished:
                if other != charge and self._folder.checkpoints_of(other).exists():
                    account.ledger.abandon(other)
            remove(output)
            output.mkdir(parents=True)
            checkpoints.mkdir(parents=True, exist_ok=True)

        self._ranks.from_leader(begin)
        yield Paid(charge, secret, config.private.num_units, output / self._product.name, checkpoints)
        self._ranks.from_leader(lambda: self._finish(charge))
        self._charge = next(ended for ended in account.charges(self._name) if ended.id == charge.id)

    @property
    def charge(self) -> Charge:
        assert self._charge is not None
        return self._charge

    @property
    def is_published(self) -> bool:
        return self._published is not None and self._published.output == self.charge.output

    def publish(self) -> None:
        """Put the result in the release. The caller has written a statement that covers it."""
        if not self.is_published:
            source = self._folder.output_of(self.charge) / self._product.name
            self._ranks.from_leader(lambda: self._folder.publish(self._product.name, source))

    def _open_charge(self) -> Charge:
        account = self._account
        queries = self._plan.stages[self._name]
        request = Request(
            account.run_id, self._name, account.plan_name, account.is_private, self._inputs, queries
        )
        return account.ledger.charge(account.terms, request, self._plan.after(self._name))

    def _finish(self, charge: Charge) -> None:
        output = self._folder.output_of(charge)
        flush(output)
        self._account.ledger.finish(charge, self._product.digest(output / self._product.name))
        remove(self._folder.checkpoints / self._name)

    def _changes(self, charge: Charge) -> list[str]:
        """Another version may draw the same noise for other gradients, which matters only while a key
        lives."""
        changed = [key for key in changes(charge.inputs, self._inputs) if key != VERSION or not charge.output]
        charged, planned = (
            {query.interval for query in own} for own in (charge.queries, self._plan.stages[self._name])
        )
        return changed or ([] if charged == planned else ["the partition"])

    def _is_kept(self, charge: Charge) -> bool:
        return (
            charge.output is not None
            and self._product.digest_in(self._folder.output_of(charge)) == charge.output
        )

    def _refuse_to_spend_again(self, earlier: Charge | None) -> None:
        path = self._folder.release / self._product.name
        if earlier is not None and (changed := self._changes(earlier)):
            when = "ran" if earlier.output else "began"
            cause = f"since {self._name} {when}, this has changed: {listed(changed)}. Put it back"
        elif earlier is not None:
            cause = f"{self._name} has been charged, and its result {path} is missing or altered. Restore it"
        elif self._ranks.from_leader(lambda: self._product.is_in(self._folder.release)):
            cause = f"the ledger {self._account.ledger.path} has no charge for {path}. Restore the ledger"
        else:
            return
        raise Outdated(f"{cause}, or add --rerun to run {self._name} again with new noise. {self._price()}")

    def _price(self) -> str:
        account = self._account
        if not account.is_private:
            return "This run is not private, so that is outside the total."
        plan, delta = self._plan, account.terms.delta
        queries = [*plan.stages[self._name], *plan.after(self._name)]
        try:
            total = self._ranks.from_leader(
                lambda: account.ledger.quote(account.terms, account.plan_name, queries)
            )
        except PrivacyRefusal as refusal:
            return f"The ledger would refuse that too: {refusal}"
        cost = round_up(run_epsilon(plan.stages[self._name], delta))
        later = ", and the stages after it must then run again too" if plan.after(self._name) else ""
        return (
            f"That is a new charge of ε = {cost:g}{later}; the data set's total would be "
            f"ε = {round_up(total.epsilon):g}."
        )

    def _require_room(self) -> None:
        """Refuse now what the ledger would refuse after the proxies have been fitted."""
        account, epsilon = self._account, self._account.run.config.privacy.epsilon
        own = self._plan.stages[self._name]
        if not (spent := run_epsilon([*self._upstream, *own], account.terms.delta)) <= epsilon:
            raise PrivacyRefusal(
                f"with what is already in the release, {self._name} would make it ε = "
                f"{round_up(spent):g}, past privacy.epsilon = {epsilon:g}; run the earlier stages again "
                "with --rerun, or put the settings back"
            )
        if account.is_private:
            queries = [*own, *self._plan.after(self._name)]
            self._ranks.from_leader(lambda: account.ledger.quote(account.terms, account.plan_name, queries))
