"""One release from several, which reads nothing private and spends nothing."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from mixmin.config.data import PublicModel
from mixmin.errors import InputError, PrivacyRefusal, under
from mixmin.mixture.evidence import UNSTATED, best_shares, joined, read_evidence, write_evidence
from mixmin.models.stored import StoredModel
from mixmin.runs.folder import CARD, MODEL, STATEMENT, ledger_path, open_ledger
from mixmin.runs.in_memory import digests_in, note_trained
from mixmin.runs.initial_model import source_lineage
from mixmin.runs.lineage import Lineage, inherited_guarantees, is_private, write_lineage
from mixmin.runs.merged import merged_card, merged_statement
from mixmin.storage import replacing, write_json
from mixmin.tasks.merging import merge_models


def merge(releases: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str]) -> Path:
    """Write a release whose logits are the mean of these, weighted by their stated precision.

    Guarantee: this is post-processing, so each site's guarantee holds for the result. Their code is never
    run.

    Args:
        releases: folders or Hub names.
        out: a new folder.
    """
    folder, ledger = Path(out), open_ledger(ledger_path(None))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"--out: {folder} exists already; give a new folder")
    if isinstance(releases, str | os.PathLike) or len(releases) < 2:
        raise InputError("a merge needs two releases or more")
    stored: dict[str, StoredModel] = {}
    lineage: Lineage = ()
    for name in map(str, releases):
        with under(name):
            stored[name] = _located(name)
            if not is_private(own := source_lineage(stored[name], ledger)):
                raise PrivacyRefusal("it, or a model that it started from, was trained without privacy")
        lineage += own
    stated = [read_evidence(one.folder) or {one.version: UNSTATED} for one in stored.values()]
    shares = best_shares(stated).tolist()
    statement = merged_statement(inherited_guarantees(lineage, set()))
    with replacing(folder) as partial:
        merge_models(stored, shares, partial / MODEL)
        write_evidence(partial / MODEL, joined(zip(shares, stated, strict=True)))
        write_lineage(partial / MODEL, lineage)
        for place in (partial, partial / MODEL):
            write_json(place / STATEMENT, statement)
        (partial / CARD).write_text(merged_card(statement, shares), encoding="utf-8")
        before = [digest for one in stored.values() for digest in digests_in(one.folder)]
        note_trained(ledger, before, digests_in(partial / MODEL), tuple(dict.fromkeys(lineage)))
    return folder


def _located(name: str) -> StoredModel:
    path = Path(name).expanduser()
    if path.exists() or path.is_absolute() or name.count("/") != 1 or path.parent.exists():
        return StoredModel.local(Path(PublicModel(model=str(path.absolute())).model))
    return StoredModel.on_hub(name)
