"""Text that a model of ours wrote owes to private data all that the model does."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from mixmin.config.data import Public
from mixmin.config.in_memory import InMemory
from mixmin.config.schema import Config
from mixmin.data.files import files_at, is_hub_id
from mixmin.errors import PrivacyRefusal, explained
from mixmin.runs.folder import STATEMENT
from mixmin.runs.lineage import LINEAGE, Lineage, is_private, stated_lineage
from mixmin.storage import read_json


def beside(texts: Path, name: str) -> Path:
    return texts.with_name(f"{texts.name}.{name}")


def lineage_of_public(config: Config) -> Lineage:
    """Guarantee: in a private run it holds no training without privacy."""
    found: Lineage = ()
    for name, spec in config.public.items():
        for texts in _generated(spec):
            statement, listed = beside(texts, STATEMENT), beside(texts, LINEAGE)
            with explained(f"public.{name}: {statement} is damaged"):
                is_stated_private = not statement.exists() or read_json(statement)["private"]
            lineage = stated_lineage(listed, statement) if listed.exists() else ()
            if config.not_private_because is None and not (is_stated_private and is_private(lineage)):
                raise PrivacyRefusal(
                    f"public.{name}: {texts} was written by a model that was trained without privacy, so "
                    "nothing that learns from it can be released; take it out of the public sets"
                )
            if not lineage:
                raise PrivacyRefusal(
                    f"public.{name}: a model wrote {texts}, and without {listed.name} nothing says what data "
                    "it had seen. Restore that file, or write the texts again with `mixmin generate`"
                )
            found += lineage
    return found


def _generated(spec: Public) -> Iterator[Path]:
    """The set's files that have one of ours beside them, under the names that they were written with."""
    if isinstance(spec.path, InMemory) or is_hub_id(spec.path):
        return
    marked = cache(_marked_in)
    for file in files_at(Path(spec.path)):
        for path in (file, file.resolve()) if file.is_symlink() else (file,):
            # The stem is the name of a file that has been compressed since.
            yield from (path.with_name(name) for name in marked(path.parent) & {path.name, path.stem})


def _marked_in(folder: Path) -> set[str]:
    return {
        file.name.removesuffix(f".{name}")
        for name in (STATEMENT, LINEAGE)
        for file in folder.glob(f"*.{name}")
    }
