"""Documents as tokens, in a memory-mapped cache. Each document is tokenized by itself."""

from __future__ import annotations

import hashlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from mixmin.config.data import Data, Public
from mixmin.config.in_memory import InMemory
from mixmin.data.disk_array import Indices, damaged_cache
from mixmin.data.documents import Document, read_documents
from mixmin.data.documents.chats import PLAIN_TEMPLATE, ChatTemplate, Turns
from mixmin.data.files import is_hub_id, named_files
from mixmin.data.records import Records, string_array
from mixmin.data.tables.in_memory import contents_digest
from mixmin.data.withdrawn import withdrawn_ids
from mixmin.errors import InputError
from mixmin.storage import cached, digest, read_json, write_json
from proxies.text import PAD, Windows

# Raise it when a file would give other documents or tokens than before.
_CACHE_FORMAT = 2
_CHARACTERS_AT_ONCE = _TOKENS_AT_ONCE = 2**18
_UP_TO_THE_LAST_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, with the tokens that open and close a document."""

    tokenizer: Tokenizer
    first: int
    last: int
    own_template: ChatTemplate | None = None

    @classmethod
    def of(cls, serialised: str, first: int, last: int, template: ChatTemplate | None = None) -> Vocabulary:
        tokenizer = Tokenizer.from_str(serialised)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        # A text that spells out the closing token is still one text.
        tokenizer.encode_special_tokens = True
        return cls(tokenizer, first, last, template)

    @cached_property
    def size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1

    @cached_property
    def digest(self) -> str:
        return digest(self.tokenizer.to_str(), self.first, self.last)

    @cached_property
    def template(self) -> ChatTemplate:
        first, last = (self.tokenizer.id_to_token(token) or "" for token in (self.first, self.last))
        return self.own_template or ChatTemplate(PLAIN_TEMPLATE, {"bos_token": first, "eos_token": last})

    def digest_for(self, spec: Data) -> str:
        """All that a set's tokens depend on, beside its text."""
        return digest(self.digest, self.template.source) if spec.holds_chats else self.digest

    def encode_chat(self, turns: Turns) -> tuple[list[int], NDArray[np.bool_]]:
        """The tokens up to the end of the last answer, and which of them are part of an answer."""
        text, answers = self.template.render(turns)
        encoding = self._with_marks.encode(
            text[: answers[-1][1]] if answers else text, add_special_tokens=False
        )
        starts, stops = np.array(encoding.offsets).T
        in_answer = np.zeros(len(starts), dtype=np.bool_)
        for start, stop in answers:
            in_answer |= (stops > start) & (starts < stop)
        in_answer[0] = False
        if encoding.ids[-1] == self.last:
            return encoding.ids, in_answer
        return [*encoding.ids, self.last], np.append(in_answer, values=True)

    def encode_question(self, turns: Turns) -> list[int]:
        text, _ = self.template.render(turns, ask=True)
        ids: list[int] = self._with_marks.encode(text, add_special_tokens=False).ids
        return ids

    @cached_property
    def _with_marks(self) -> Tokenizer:
        """A template spells its special tokens out."""
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
        tokenizer.encode_special_tokens = False
        return tokenizer

    def encode(
        self, documents: Iterable[Document], max_tokens: int = sys.maxsize
    ) -> Iterator[tuple[Document, list[int]]]:
        """A long document may end early, once it has `max_tokens`."""
        for batch in in_batches(documents):
            pieces = [_pieces(document.text) for document in batch]
            starts = self._ids([next(piece) for piece in pieces])
            for document, start, rest in zip(batch, starts, pieces, strict=True):
                tokens = [self.first, *start]
                while len(tokens) < max_tokens and (piece := next(rest, None)):
                    # Some tokenizers mark the start of a text, which only the first piece has.
                    lead, led = self._ids(["a", f"a{piece}"]) if piece[0] == " " else self._ids(["", piece])
                    tokens += led[len(lead) :]
                tokens.append(self.last)
                yield document, tokens

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [one.ids for one in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


class TokenStore:
    """Documents end to end. Where one token both closes and opens, neighbours share it."""

    def __init__(self, folder: Path) -> None:
        header = read_json(folder / "header.json")
        try:
            self.tokens = np.memmap(folder / "tokens.bin", header["dtype"], "r", shape=(header["length"],))
            self.bounds: Indices = np.load(folder / "bounds.npy")
            """[documents, 2]: where each starts, and where it stops."""
            self.answers: Indices | None = np.load(folder / "answers.npy") if header.get("chats") else None
            """Of chats: where each answer starts and where it stops, in turn."""
        except (OSError, ValueError, EOFError) as error:
            raise damaged_cache(folder) from error
        self.digest: str = header["digest"]
        self.groups: dict[str, list[int]] = header["groups"]
        """The documents with each value of the column that the set is split by."""

    def read(self, starts: Indices, stops: Indices, length: int) -> Windows:
        """The tokens from each start to its stop, padded to `length`."""
        positions = starts[:, None] + np.arange(length)
        found = self.tokens[np.minimum(positions, len(self.tokens) - 1)].astype(np.int64)
        return np.where(positions < stops[:, None], found, PAD)

    def documents(self, rows: Iterable[int], vocabulary: Vocabulary) -> Iterator[str]:
        for start, stop in (self.bounds[row] for row in rows):
            firsts = range(start, stop, _TOKENS_AT_ONCE)
            parts = (self.tokens[first : min(first + _TOKENS_AT_ONCE, stop)].tolist() for first in firsts)
            yield "".join(map(vocabulary.tokenizer.decode, parts))


Texts = Records[TokenStore]


def read_texts(spec: Data, vocabulary: Vocabulary, cache: Path, *, keep: Sequence[str] = ()) -> Texts:
    """Read and check every document, and tokenize them unless `cache` has them."""
    listed = list_documents(read_documents(spec, cache, keep=keep), spec, keep)

    def build(folder: Path) -> None:
        _write(folder, unchanged(read_documents(spec, cache), listed, spec), vocabulary, spec)

    name = digest(_CACHE_FORMAT, vocabulary.digest_for(spec), listed.contents.tolist())
    return replace(listed, store=TokenStore(cached(cache / "tokens" / name, build)))


def list_documents(
    documents: Iterable[Document],
    spec: Data,
    keep: Sequence[str],
    note: Callable[[Document], None] = lambda _: None,
) -> Records[Any]:
    """Records that have no store yet, and no labels. `note` sees each document that becomes one."""
    contents, ids = [], []
    attributes: dict[str, list[str]] = {column: [] for column in keep}
    withdrawn, passed_over = withdrawn_ids(spec), set()
    doubts: tuple[str, ...] = ()
    for document in documents:
        doubts = document.doubts
        if document.unit and document.unit in withdrawn:
            passed_over.add(document.unit)
            continue
        note(document)
        contents.append(content_of(document))
        ids.append(document.unit or "")
        for column, values in attributes.items():
            values.append(document.attributes[column])
    return Records(
        store=None,
        rows=np.arange(len(contents)),
        contents=string_array(contents),
        ids=string_array(ids) if spec.unit else None,
        labels=np.empty((len(contents), 0), dtype=np.int8),
        attributes={column: string_array(values) for column, values in attributes.items()},
        passed_over=frozenset(passed_over),
        doubts=doubts,
    )


def unchanged(again: Iterator[Document], listed: Records[Any], spec: Data) -> Iterator[Document]:
    """A file that changed between two readings would put one unit's text under another's id."""
    again = (document for document in again if document.unit not in listed.passed_over)
    for content in listed.contents:
        if (document := next(again, None)) is None or content_of(document) != content:
            raise InputError(f"{spec.path} changed while it was being read")
        yield document


def read_public_tokens(
    spec: Public, vocabulary: Vocabulary, cache: Path, without: frozenset[str] = frozenset()
) -> TokenStore:
    """No more is read than `max_tokens` needs, and nothing while the cache holds it.

    `without` has the units, or the contents, of documents to leave out.
    """

    def build(folder: Path) -> None:
        documents = read_documents(spec, cache, keep=[spec.split_by] if spec.split_by else [])
        if without:
            documents = (one for one in documents if without.isdisjoint((one.unit, content_of(one))))
        _write(folder, documents, vocabulary, spec)

    name = digest(vocabulary.digest_for(spec), public_version(spec), *sorted(without))
    return TokenStore(cached(cache / "tokens" / name, build))


def public_version(spec: Public) -> str:
    """A cache key for the set that takes no reading of files, and no downloading."""
    if isinstance(spec.path, InMemory):
        spec = spec.model_copy(update={"path": contents_digest(spec.path)})
        return digest(_CACHE_FORMAT, spec.model_dump(mode="json", exclude_defaults=True))
    path, files = Path(spec.path), []
    if not is_hub_id(spec.path):
        for file in named_files(path):
            status = file.stat()
            files.append([str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return digest(_CACHE_FORMAT, spec.model_dump(mode="json", exclude_defaults=True), files)


def _write(folder: Path, documents: Iterable[Document], vocabulary: Vocabulary, spec: Data) -> None:
    max_tokens, group_by = (spec.max_tokens, spec.split_by) if isinstance(spec, Public) else (None, None)
    max_tokens = max_tokens or sys.maxsize
    answers: list[int] = []

    def chats() -> Iterator[tuple[Document, list[int]]]:
        for document in documents:
            if document.turns:
                tokens, in_answer = vocabulary.encode_chat(document.turns)
            else:
                [(_, tokens)] = vocabulary.encode([document], max_tokens)
                in_answer = np.arange(len(tokens)) > 0
            answers.extend(length + np.flatnonzero(np.diff(in_answer, prepend=False, append=False)))
            yield document, tokens

    encoded = chats() if spec.holds_chats else vocabulary.encode(documents, max_tokens)
    dtype = np.dtype("<u2" if vocabulary.size <= 2**16 else "<u4")
    hasher, length, bounds = hashlib.sha256(), 0, []
    groups: dict[str, list[int]] = {}
    with (folder / "tokens.bin").open("wb") as file:
        for row, (document, tokens) in enumerate(encoded):
            shared = int(length > 0 and vocabulary.first == vocabulary.last and not spec.holds_chats)
            new = np.array(tokens[shared:][: max_tokens - length], dtype)
            file.write(new.tobytes())
            hasher.update(new.tobytes())
            bounds += [length - shared, length := length + len(new)]
            if group_by:
                groups.setdefault(document.attributes[group_by], []).append(row)
            if length >= max_tokens:
                break
    np.save(folder / "bounds.npy", np.array(bounds, dtype=np.int64).reshape(-1, 2))
    header = {"format": 1, "dtype": dtype.str, "length": length, "groups": groups, "chats": spec.holds_chats}
    if spec.holds_chats:
        np.save(folder / "answers.npy", np.array(answers, dtype=np.int64))
    write_json(folder / "header.json", header | {"digest": digest(hasher.digest(), groups)})


def in_batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch, characters = [], 0
    for document in documents:
        batch.append(document)
        characters += len(document.text)
        if characters >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    yield batch


def _pieces(text: str) -> Iterator[str]:
    """A tokenizer takes over 100 bytes for each character. It cuts before a space, so this does too."""
    start = 0
    while len(text) - start > _CHARACTERS_AT_ONCE:
        words = _UP_TO_THE_LAST_SPACE.match(text, start, start + _CHARACTERS_AT_ONCE)
        yield text[start : (start := words.end() if words else start + _CHARACTERS_AT_ONCE)]
    yield text[start:]


def content_of(document: Document) -> str:
    return hashlib.sha256(document.text.encode()).hexdigest()[:32]
