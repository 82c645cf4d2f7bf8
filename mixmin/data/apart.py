"""Is a public set read from the private data's own files? It takes only the paths to tell."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from mixmin.config.data import Data, Private
from mixmin.config.in_memory import InMemory
from mixmin.config.schema import Config
from mixmin.data.cells import folded
from mixmin.data.files import files_at, is_hub_id
from mixmin.errors import InputError, PrivacyRefusal

Files = dict[tuple[int, int], Path]


def require_public_apart(config: Config) -> None:
    """Public data is released without protection, so too wide a glob would publish private records."""
    for name, shared in zip(config.public, _with_each(config.private, config.public.values()), strict=True):
        if shared:
            raise PrivacyRefusal(
                f"public.{name} reads {shared}, which is private data, and nothing protects a public set. "
                "Narrow its path, or give both `where` filters that exclude each other"
            )


def _files_by_identity(path: Path) -> Files:
    """By device and inode, which see through every kind of link."""
    files: Files = {}
    for file in files_at(path):
        with suppress(FileNotFoundError):  # A link to nothing.
            status = file.stat()
            files.setdefault((status.st_dev, status.st_ino), file)
    return files


def file_in_common(private: Private, *others: Data) -> str | None:
    """A file or Hub set from which `others` may take private rows. What cannot be listed is refused."""
    return next(filter(None, _with_each(private, others)), None)


def _with_each(private: Private, others: Iterable[Data]) -> Iterator[str | None]:
    private_files = cache(_files_by_identity)
    return (_in_common(private, other, private_files) for other in others)


def _in_common(private: Private, other: Data, private_files: Callable[[Path], Files]) -> str | None:
    for column, values in private.where.items():
        theirs = [wanted for name, wanted in other.where.items() if folded(name) == folded(column)]
        if theirs and not set(map(folded, values)) & set(map(folded, theirs[0])):
            return None
    for path in [private.path, *([private.test.path] if private.test and private.test.path else [])]:
        if isinstance(path, InMemory) or isinstance(other.path, InMemory):
            if path == other.path:
                return path
        elif is_hub_id(path) or is_hub_id(other.path):
            if path.casefold() == other.path.casefold() and _share_a_split(private, other):
                return path
        elif path == other.path and (Path(path) / "dataset_dict.json").is_file():
            if _share_a_split(private, other):
                return path
        else:
            try:
                others, ours = _files_by_identity(Path(other.path)), private_files(Path(path))
            except (InputError, OSError) as error:
                raise PrivacyRefusal(
                    f"cannot check that {other.path} holds no private file: {error}"
                ) from error
            if shared := ours.keys() & others.keys():
                return str(min(ours[identity] for identity in shared))
    return None


def _share_a_split(first: Data, second: Data) -> bool:
    """`train[:10%]` and `train+test` count as `train`, and a config that is left out may be any."""
    configs = {first.hub_config, second.hub_config} - {None}
    ours, theirs = (
        {part.partition("[")[0].strip() for part in spec.hub_split.split("+")} for spec in (first, second)
    )
    return len(configs) < 2 and bool(ours & theirs or "all" in ours | theirs)
