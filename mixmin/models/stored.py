"""The one way in for a starting model's files: a local folder, or one commit of a Hub repository."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mixmin.config.names import DESCRIPTION
from mixmin.errors import InputError, PrivacyRefusal, explained
from mixmin.storage import digest_files

SAFETENSORS = "model*.safetensors"

_ALL_BUT_WEIGHTS = ("*.json", "*.txt", "*.model", "*.jinja")


@dataclass(frozen=True)
class StoredModel:
    """Guarantee: all that is read through one of these is of one version of the model, so its weights,
    its tokenizer and its lineage belong together."""

    folder: Path
    version: str
    """The commit, or a digest of a local folder's files."""
    repository: str | None = None

    @classmethod
    def local(cls, folder: Path) -> StoredModel:
        if not folder.is_dir():
            raise InputError(f"model.name: there is no folder {folder}")
        return cls(folder, digest_files(folder))

    @classmethod
    def on_hub(cls, name: str, revision: object = None) -> StoredModel:
        """`name` is `owner/model`, with timm's prefix or `@revision` if any. No weights are fetched yet."""
        repository, _, named = name.rpartition(":")[2].partition("@")
        if named and revision is not None:
            raise InputError("model.args.revision: model.name has a revision already")
        folder = _download(repository, named or str(revision or "main"), _ALL_BUT_WEIGHTS)
        if (folder / "privacy.json").exists() and not (folder / DESCRIPTION).exists():  # A whole release.
            return cls.local(_download(repository, folder.name, ["model/*"], ignored=()) / "model")
        return cls(folder, folder.name, repository)

    @property
    def commit(self) -> str | None:
        return self.version if self.repository else None

    @contextmanager
    def reading(self, *weights: str) -> Iterator[Path]:
        """The folder, with the files of the first pattern in `weights` that the model has."""
        if weights and not any(self._fetch(pattern) for pattern in weights):
            raise InputError(f"model.name: {self.repository or self.folder} has no weights in {weights[0]}")
        yield self.folder
        if not self.repository and StoredModel.local(self.folder) != self:
            raise InputError(f"model.name: {self.folder} was changed while this job ran; run it again")

    def has(self, file: str) -> bool:
        """A file that the Hub's cache lacks may only not have been fetched, so the cache must know."""
        if (found := (self.folder / file).exists()) or not self.repository:
            return found
        from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

        try:
            get_cached_repo_tree(self.repository, revision=self.version)
        except errors.CachedRepoTreeNotFoundError:
            if try_to_load_from_cache(self.repository, file, revision=self.version) is None:
                raise PrivacyRefusal(
                    f"model.name: the Hub cannot be reached, and its cache does not say whether "
                    f"{self.repository} has a {file}; run `mixmin check` once with the network"
                ) from None
        return False

    def settings(self, args: Mapping[str, object]) -> dict[str, object]:
        """`model.args` without the revision, which has been pinned."""
        return {key: value for key, value in args.items() if not (self.repository and key == "revision")}

    def _fetch(self, pattern: str) -> bool:
        if self.repository:
            _download(self.repository, self.version, [pattern])
        return any(self.folder.glob(pattern))


def _download(
    repository: str, revision: str, patterns: Sequence[str], ignored: Sequence[str] = ("*/*",)
) -> Path:
    """Offline it gives the cached commit, and fails if that is known to lack one of the files."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with explained(f"model.name: cannot get {repository} from the Hub"), disable_progress_bars():
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=list(patterns), ignore_patterns=list(ignored)
            )
        )
