import gzip
import json
from itertools import islice

import pyarrow
import pyarrow.parquet
import pytest

from mixmin.config.data import Data
from mixmin.data.documents import Document, read_documents
from mixmin.errors import InputError
from tests.data.samples import documents, texts_and_units, write

ROWS = [{"text": 'Dear Zoë,\n\nsay "7.0"', "user": "007"}, {"text": "7.0", "user": "7"}]
MEANT = [(row["text"], row["user"]) for row in ROWS]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'Text,User\n"Dear Zoë,\n\nsay ""7.0""",007\n7.0,7\n'
FILES = {
    "a.jsonl": JSON_LINES,
    "a.json.gz": gzip.compress(JSON_LINES.encode()),
    "a.csv": CSV,
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "content.jsonl": JSON_LINES.replace("text", "content"),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_table(tmp_path, name):
    assert texts_and_units(write(tmp_path / name, FILES[name]), unit="user") == MEANT


def test_parquet_with_a_filter_and_kept_columns(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert documents(tmp_path, where={"user": "7"}, keep=["user"]) == [Document("7.0", None, {"user": "7"})]


def test_a_folder_of_text_files(tmp_path):
    write(tmp_path / "ann/2025/a.txt", "Café\r\nau lait".encode("utf-16"))
    write(tmp_path / "ann/b.md", "Café".encode("cp1252"))
    write(tmp_path / "bob/c.txt.gz", gzip.compress("Café".encode("utf-8-sig")))
    write(tmp_path / "README.md", "About these files")
    assert texts_and_units(tmp_path, unit="owner") == [
        ("Café\nau lait", "ann"),
        ("Café", "ann"),
        ("Café", "bob"),
    ]


def test_files_beside_a_table_are_not_left_out_silently(tmp_path, caplog):
    write(tmp_path / "a.jsonl", JSON_LINES)
    write(tmp_path / "license_terms.txt", "Words")
    assert len(documents(tmp_path)) == 2
    assert "license_terms.txt" in caplog.text


def test_no_more_is_read_than_is_taken(tmp_path, cache):
    file = write(tmp_path / "a.jsonl", JSON_LINES + "damaged")
    assert len(list(islice(read_documents(Data(path=str(file)), cache), 2))) == 2
    with pytest.raises(InputError, match="line 3"):
        documents(file)


def test_empty_documents_are_counted(tmp_path, caplog):
    file = write(tmp_path / "a.jsonl", JSON_LINES + '{"text": null}\n{"text": " "}')
    assert len(documents(file)) == 2
    assert "left out 2 documents" in caplog.text


def test_half_a_surrogate_pair_is_replaced(tmp_path):
    assert (
        documents(write(tmp_path / "a.jsonl", r'{"text": "a\ud83d"}'))[0].text == "a\N{REPLACEMENT CHARACTER}"
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "a", "user": null}', "line 1, column 'user': the unit id is missing"),
        ('{"text": "a", "users": 1}', "did you mean 'users'"),
        ('{"texts": "a", "user": 1}', "did you mean 'texts'"),
        ('{"text": ["a"], "user": 1}', "expected text"),
        ('{"text": "", "user": 1}', "every document is empty"),
    ],
)
def test_faults(tmp_path, line, cause):
    with pytest.raises(InputError, match=cause):
        documents(write(tmp_path / "a.jsonl", line), unit="user")
