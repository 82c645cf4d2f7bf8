"""Is a public set read from the private data's own files? It takes only the paths to tell."""

from __future__ import annotations

from pathlib import Path

from mixmin.config.data import Data, Private
from mixmin.config.in_memory import InMemory
from mixmin.config.schema import Config
from mixmin.data.cells import folded
from mixmin.data.files import files_at, is_hub_id
from mixmin.errors import InputError, PrivacyRefusal


def require_public_apart(config: Config) -> None:
    """Public data is released without protection, so too wide a glob would publish private records."""
    for name, public in config.public.items():
        if shared := file_in_common(config.private, public):
            raise PrivacyRefusal(
                f"public.{name} reads {shared}, which is private data, and nothing protects a public set. "
                "Narrow its path, or give both `where` filters that exclude each other"
            )


def file_in_common(private: Private, other: Data) -> str | None:
    """A file, or a Hub set, from which both may take the same rows."""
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
        elif shared := _shared_file(Path(path), Path(other.path)):
            return shared
    return None


def _share_a_split(first: Data, second: Data) -> bool:
    """`train[:10%]` and `train+test` count as `train`, and a config that is left out may be any."""
    configs = {first.hub_config, second.hub_config} - {None}
    ours, theirs = (
        {part.partition("[")[0].strip() for part in spec.hub_split.split("+")} for spec in (first, second)
    )
    return len(configs) < 2 and bool(ours & theirs or "all" in ours | theirs)


def _shared_file(private: Path, other: Path) -> str | None:
    """By device and inode, which see through every kind of link. What cannot be listed is refused."""
    try:
        theirs = {_identity(file) for file in files_at(other)} - {None}
        return next((str(file) for file in files_at(private) if _identity(file) in theirs), None)
    except (InputError, OSError) as error:
        raise PrivacyRefusal(f"cannot check that {other} holds no private file: {error}") from error


def _identity(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except FileNotFoundError:  # A link to nothing.
        return None
    return status.st_dev, status.st_ino
