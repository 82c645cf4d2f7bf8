"""Where a game is played: the run's own plan and split, with keys and charges that are the audit's alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from audit.claim import Claim
from mixmin.data.records import Records, string_array
from mixmin.errors import InputError
from mixmin.privacy.budget import Budget
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.plan import LEARN_WEIGHTS
from mixmin.runs.run import Run

_RECORDS_OF_A_USER = 3
_MOST_IDS_TRIED = 2**22


@dataclass(frozen=True)
class Setting:
    run: Run
    key: SecretKey

    @classmethod
    def of(cls, run: Run) -> Setting:
        seed = run.config.privacy.insecure_seed
        key = SecretKey.generate() if seed is None else SecretKey.insecure(seed)
        run.split_key = key.derive("split")  # The ledger's key is for releases, and an audit never reads it.
        return cls(run, key.derive("audit"))

    @property
    def records_per_canary(self) -> int:
        """Several where the claim is for a whole unit, since clipping each by itself would not keep it."""
        return 1 if self.run.config.private.unit is None else _RECORDS_OF_A_USER

    def claim(self, stages: Sequence[str]) -> Claim:
        """It follows the config's word on composition, and not the plan's intervals, which are on trial."""
        privacy = self.run.config.privacy
        each = [[query.mechanism for query in self.run.plan.stages[stage]] for stage in stages]
        together = [[mechanism for mechanisms in each for mechanism in mechanisms]]
        return Claim(privacy.epsilon, privacy.delta, each if privacy.composition == "parallel" else together)

    def budget(self, stage: str, *labels: str | int, noisy: bool) -> Budget:
        """What a stage is handed once it has been charged, with the key that `labels` name.

        The learner plans its steps from its query's noise, so `run_learner` removes that noise afterwards.
        """
        queries = tuple(
            query
            if noisy or query.name == LEARN_WEIGHTS
            else replace(query, mechanism=replace(query.mechanism, noise_multiplier=0.0))
            for query in self.run.plan.stages[stage]
        )
        return Budget(queries, self.key.derive(stage, *labels), self.run.config.private.num_units)

    def coins(self, count: int, *labels: str | int) -> NDArray[np.bool_]:
        return self.key.generator("coins", *labels).random(count) < 0.5

    def reads(self, stage: str, ids: Sequence[str]) -> NDArray[np.bool_]:
        """Whether the stage would be given the units with these ids."""
        read = np.zeros(len(ids), dtype=np.bool_)
        read[self.run.read_by(stage, made_up_records(None, ids)).rows] = True
        return read

    def ids_in(self, stage: str, count: int) -> list[str]:
        """Ids for canaries, which the split gives to the stage."""
        tried = 2 * count + 64
        while tried < _MOST_IDS_TRIED + 2 * count:
            ids = self.new_ids(tried)
            if len(found := np.flatnonzero(self.reads(stage, ids))) >= count:
                return [ids[index] for index in found[:count]]
            tried *= 4
        raise InputError(f"split: the share of {stage} is too small to find {count:,} ids in it")

    def new_ids(self, count: int) -> list[str]:
        prefix = self.key.derive("ids").material[:8].hex()
        return [f"canary-{prefix}-{number}" for number in range(count)]

    def divide(self, stage: str, most: int) -> tuple[Records[Any], Records[Any], int]:
        """At most `most` of the stage's units, all other records, and how many of its units were left out."""
        records = self.run.private_data.records
        own = self.run.read_by(stage, records)
        if not len(own):
            raise InputError(
                f"the split gives {stage} none of the data's units, so there is nothing to audit"
            )
        background = self.some_units(own, most)
        others = records.select(~np.isin(records.rows, background.rows))
        return background, others, len(own.units()[0]) - len(background.units()[0])

    def some_units(self, records: Records[Any], most: int) -> Records[Any]:
        units, owners = records.units()
        return records.select(self.key.generator("units").permutation(len(units))[owners] < most)


def made_up_records(store: Any, ids: Sequence[str]) -> Records[Any]:
    """The rows of `store`, which belong to the units `ids`."""
    names = string_array(list(ids))
    return Records(store, np.arange(len(ids)), names, names, np.empty((len(ids), 0), dtype=np.int8))
