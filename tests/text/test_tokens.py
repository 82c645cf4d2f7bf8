import numpy as np
import pytest
from tokenizers import normalizers

from mixmin.config.data import Data, Private, Public
from mixmin.data.documents import Document, tokens
from mixmin.data.documents.labelled import read_labelled_texts
from mixmin.data.documents.tokens import Vocabulary, read_public_tokens, read_texts
from mixmin.data.documents.windows import RecordWindows
from mixmin.data.labels import LabelReader
from mixmin.errors import InputError
from mixmin.tasks.modalities.text.tokenizer import train_vocabulary
from proxies.text import PAD
from tests.text.tiny import mail, write_lines


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_lines(folder / "public.jsonl", mail(40))
    return train_vocabulary({"set": Public(path=str(folder / "public.jsonl"))}, 300, folder)


def read(folder, rows, vocabulary):
    write_lines(folder / "mail.jsonl", rows)
    return read_texts(Data(path=str(folder / "mail.jsonl"), unit="user"), vocabulary, folder / "cache")


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("length", [2, 3, 16, 500])
def test_windows_predict_each_token_of_one_record_once(tmp_path, vocabulary, length, first):
    vocabulary, rows = Vocabulary(vocabulary.tokenizer, first, 0), mail(20)
    windows = RecordWindows.of(read(tmp_path, rows, vocabulary).select(np.arange(1, 30, 2)), length)
    for record, row in enumerate(rows[1::2]):
        whole = [first, *vocabulary.tokenizer.encode(row["text"]).ids, 0]
        own = windows[np.flatnonzero(windows.records == record)]
        predicted = own[:, 1:] != PAD
        assert own[:, 1:][predicted].tolist() == whole[1:]
        assert own[:, :-1][predicted].tolist() == whole[:-1]


def test_the_scored_window_is_as_full_as_its_record_allows(tmp_path, vocabulary):
    records = read(tmp_path, mail(60), vocabulary)
    (starts, stops), windows = records.store.bounds.T, RecordWindows.one_of_each(records, 40)
    assert np.array_equal(windows.stops - windows.starts, np.minimum(stops - starts, 40))
    assert (starts <= windows.starts).all()
    assert (starts < windows.starts).any()
    assert (windows.stops <= stops).all()


def test_a_record_is_read_the_same_whatever_the_others_hold(tmp_path, vocabulary):
    rows = mail(6)
    odd = {"user": "odd", "text": "a<|endoftext|>b \x00 日本 " * 50}
    alone = read(tmp_path / "alone", rows, vocabulary)
    beside = read(tmp_path / "beside", [odd, *rows], vocabulary)
    assert beside.contents[1:].tolist() == alone.contents.tolist()
    for cut in (RecordWindows.of, RecordWindows.one_of_each):
        first, second = (cut(one, 8) for one in (alone, beside.select(beside.ids != "odd")))
        assert np.array_equal(first[np.arange(len(first))], second[np.arange(len(second))])
    assert next(beside.store.documents([0], vocabulary)) == odd["text"].strip()


def test_a_changed_file_is_tokenized_again(tmp_path, vocabulary):
    for text in ("price market", "anchor tide"):
        records = read(tmp_path, [{"user": "a", "text": text}], vocabulary)
        public = read_public_tokens(Public(path=str(tmp_path / "mail.jsonl")), vocabulary, tmp_path)
        assert [*records.store.documents([0], vocabulary), *public.documents([0], vocabulary)] == [text] * 2


def test_a_file_that_changes_between_the_two_passes_is_refused(tmp_path, vocabulary, monkeypatch):
    cached = tokens.cached

    def change_first(folder, build):
        write_lines(tmp_path / "mail.jsonl", mail(6)[::-1])
        return cached(folder, build)

    monkeypatch.setattr(tokens, "cached", change_first)
    with pytest.raises(InputError, match="changed while it was being read"):
        read(tmp_path, mail(6), vocabulary)


def test_max_tokens_stops_the_reading(tmp_path, vocabulary):
    file = tmp_path / "public.jsonl"
    write_lines(file, mail(3000))
    file.write_text(file.read_text() + "{not json\n")
    store = read_public_tokens(Public(path=str(file), max_tokens=1000), vocabulary, tmp_path)
    assert len(store.tokens) == store.bounds[-1, 1] == 1000
    assert isinstance(store.tokens, np.memmap)
    with pytest.raises(InputError):
        read_public_tokens(Public(path=str(file)), vocabulary, tmp_path)


def test_a_damaged_cache_is_reported(tmp_path, vocabulary):
    read(tmp_path, mail(6), vocabulary)
    next((tmp_path / "cache").rglob("tokens.bin")).write_bytes(b"12")
    with pytest.raises(InputError, match="is damaged; delete it"):
        read(tmp_path, mail(6), vocabulary)


@pytest.mark.parametrize("marks_its_start", [False, True])
def test_a_long_document_gives_the_same_tokens_in_pieces(vocabulary, marks_its_start, monkeypatch):
    vocabulary = Vocabulary.of(vocabulary.tokenizer.to_str(), 0, 0)
    if marks_its_start:
        vocabulary.tokenizer.normalizer = normalizers.Prepend("^")
    text = " ".join(row["text"] for row in mail(20))
    monkeypatch.setattr(tokens, "_CHARACTERS_AT_ONCE", 100)
    [(_, found)] = vocabulary.encode([Document(text)])
    assert found == [0, *vocabulary.tokenizer.encode(text).ids, 0]
    [(_, start)] = vocabulary.encode([Document(text)], 50)
    assert start[:50] == found[:50]
    assert len(start) < 150 < len(found)


def test_a_withdrawn_writers_text_is_not_cached(tmp_path, vocabulary):
    write_lines(
        tmp_path / "mail.jsonl", [{"user": user, "text": f"from {user}", "label": user} for user in "abac"]
    )
    (withdrawn := tmp_path / "out.txt").write_text("a")
    spec = Private(name="mail", path=str(tmp_path / "mail.jsonl"), unit="user", exclude=withdrawn)
    records = read_texts(spec, vocabulary, tmp_path / "cache")
    assert (records.ids.tolist(), records.passed_over, len(records.store.bounds)) == (["b", "c"], {"a"}, 2)
    labels = LabelReader(spec, ("b", "c"))
    labelled = read_labelled_texts(spec, vocabulary.tokenizer, 8, tmp_path / "cache", labels=labels)
    assert (labelled.ids.tolist(), labelled.labels.tolist()) == (["b", "c"], [[1, 0], [0, 1]])
