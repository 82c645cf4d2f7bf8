"""The checks that every interface makes before it charges. All ranks call them."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mixmin.config.in_memory import InMemory
from mixmin.data.apart import require_public_apart
from mixmin.data.files import files_at, is_hub_id
from mixmin.data.records import Records
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.runs.fingerprint import SCORES, Fingerprint, of_private, of_records, source_digest
from mixmin.runs.names import require_one_name
from mixmin.runs.run import Run
from mixmin.runs.scores import private_records_if_any
from mixmin.runs.sizes import require_round, require_sizes
from mixmin.storage import digest, write_text


def check_before_stage(run: Run, *, is_charged: bool, scores: Records[Any] | None = None) -> None:
    """Before a stage computes. `is_charged` says whether it will make a new charge, and `scores` are the
    user's own, where it reads those in place of the private and the public data."""
    config = run.config
    require_public_apart(config)
    if is_charged and config.not_private_because is None:
        run.ranks.from_leader(lambda: run.account.require_known())
    if is_charged and config.privacy.epsilon:
        if scores is not None:
            _check_charge(run, scores, lambda: of_records(SCORES, scores))
        if (
            records := run.private_data.records if scores is None else private_records_if_any(run)
        ) is not None:
            _check_charge(run, records, lambda: of_private(records))
    # Pretraining charges nothing and publishes what it reads, so it is checked wherever the data is at hand.
    if config.not_private_because is None and config.public and scores is None and _is_at_hand(run):
        _require_no_copies(run)


def _check_charge(run: Run, records: Records[Any], digests: Callable[[], Fingerprint]) -> None:
    if records.doubts:
        raise InputError("\n".join(records.doubts))
    privacy, private = run.config.privacy, run.config.private
    if run.config.not_private_because is None:
        require_sizes(
            max(privacy.delta, privacy.lifetime_delta or 0),
            private.num_units,
            num_units=len(records) if records.ids is None else len(set(records.ids)),
            num_records=len(records),
        )
        keys = ("privacy.delta", "privacy.lifetime_delta", "finetune.sample_rate")
        require_round({key: run.config.value_of(key) for key in keys})
        run.ranks.from_leader(lambda: require_one_name(run.account.ledger, private.name, digests))


def _is_at_hand(run: Run) -> bool:
    """Data that is there and cannot be read is an error, or one bad row would switch the search off."""
    path = run.config.private.path
    if isinstance(path, InMemory):
        return True
    if not is_hub_id(path):
        return any(files_at(Path(path)))
    try:
        _ = run.private_data
    except InputError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        return False
    return True


def _require_no_copies(run: Run) -> None:
    """It takes a pass over all the data, so the cache remembers which data has passed."""
    public, data = run.task.public, run.private_data
    parts = [part for part in (data.records, data.fixed_test) if part is not None]
    compared = digest(source_digest(), public.digest, [part.digest() for part in parts])
    passed = run.task.context.private_cache / "no-copies" / compared
    if run.ranks.from_leader(passed.exists):
        return
    if found := [overlap for part in parts for overlap in public.overlaps(part)]:
        raise PrivacyRefusal(
            "\n".join(map(str, found))
            + "\nTake them out of the public set, in its file or with a `where` filter. Records that anyone "
            "may see can leave the private data instead"
        )
    run.ranks.from_leader(lambda: write_text(passed, ""))
