"""The guarantee needs that no unit's rows change how another's are read. Damage never crashes a reader."""

import csv
import json
import mailbox
import random

import openpyxl
import pytest

from mixmin.data.mail.message import read_message
from mixmin.errors import InputError
from tests.data.samples import (
    documents,
    message,
    pixels_of,
    private_images,
    saved,
    seeds_of,
    texts_and_units,
    unlabelled,
    write,
    write_pictures,
)
from tests.data.test_dicom import FORMS as DICOMS
from tests.data.test_images import FORMS as PICTURES
from tests.data.test_mail import BODIES, QUOTES

IDS = ["007", "7", "7.0", "7.5", "Na", "true", "1e3", "a;b;c;d;e", "Zoë", "id", 7, 8.0, 'a"b', "1,5"]
LABELS = ["Mass", "mass|HERNIA", "Mass, Hernia", "other", "Other", "", "[]", "N/A", "a;b", "labels"]
NOTES = ["image;id;labels;note", "image,id,labels,note", "two\nlines", "\t\t\t\t", "1", "€", "x" * 3000]


def write_table(path, rows, chance):
    header = list(rows[0])
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in [header, *(list(row.values()) for row in rows)]:
            book.active.append(row)
        book.save(path)
    else:
        with path.open("w", newline="", encoding=chance.choice(["utf-8", "cp1252", "utf-16"])) as file:
            writer = csv.DictWriter(file, header, delimiter=chance.choice(",;\t"))
            writer.writeheader()
            writer.writerows(rows)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx"])
@pytest.mark.parametrize("seed", range(5))
def test_a_row_reads_the_same_alone_and_among_others(tmp_path, cache, suffix, seed):
    chance = random.Random(seed)
    names = ["0.png", "1.png", "2.png"]
    write_pictures(tmp_path, names)
    choices = {"image": names, "id": IDS, "labels": LABELS, "note": NOTES}
    rows = [{column: chance.choice(cells) for column, cells in choices.items()} for _ in range(8)]

    def read(rows):
        table = write_table(tmp_path / f"table{suffix}", rows, chance)
        records = private_images(table, cache, unit="id", classes=["Mass", "Hernia"], keep=["note"])
        parts = (
            records.ids,
            records.contents,
            records.labels,
            records.attributes["note"],
            pixels_of(records),
        )
        return list(zip(*(part.tolist() for part in parts), strict=True))

    assert read(rows) == [found for row in rows for found in read([row])]


@pytest.mark.parametrize("layout", ["files", "mbox", "csv"])
@pytest.mark.parametrize("seed", range(5))
def test_a_message_reads_the_same_alone_and_among_others(tmp_path_factory, layout, seed):
    chance = random.Random(seed)
    bodies = [
        *QUOTES,
        "From bob@example.com Mon Jan  5 10:00:00 2026\nFrom: bob@example.com",
        "<html><!--",
        '"',
    ]
    raws = [
        message(f"Same.\n\n{chance.choice(bodies)}", f"{chance.choice('abc')}@example.com") for _ in range(5)
    ]
    raws += chance.sample(list(BODIES.values()), 3)
    chance.shuffle(raws)

    def read(raws):
        folder = tmp_path_factory.mktemp("mail")
        if layout == "files":
            for at, raw in enumerate(raws):
                write(folder / f"{at}.", raw)
        elif layout == "mbox":
            box = mailbox.mbox(folder / "all.mbox")
            for raw in raws:
                box.add(b"From MAILER-DAEMON Mon Jan  5 10:00:00 2026\n" + raw)
            box.close()
        else:
            with (folder / "all.csv").open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([["message"], *([raw.decode(errors="replace")] for raw in raws)])
        return documents(folder, unit="sender")

    together = read(raws)
    assert len(together) == len(raws)
    assert together == [found for raw in raws for found in read([raw])]


def damaged(data, chance, marks=(b"\n", b'"', b"\0", b";")):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 1, 9])] = chance.choice(
            [bytes([chance.randrange(128, 256)]), *marks]
        )
    return bytes(data)


def read_or_refusal(path, **keys):
    try:
        return texts_and_units(path, **keys)
    except InputError as error:
        return str(error)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_image_is_read_or_named_and_leaves_the_others_alone(tmp_path, cache, caplog):
    chance = random.Random(0)
    originals = [PICTURES["16 bits"], PICTURES["palette"], PICTURES["npy"], *map(saved, DICOMS.values())]
    write_pictures(tmp_path, ["a.png", "z.png"])
    refused = 0
    for at, original in enumerate(originals * 5):
        caplog.clear()
        write(tmp_path / "m.png", damaged(original, chance))
        records = unlabelled(tmp_path, cache / str(at), skip_unreadable=True)
        assert seeds_of(records.select([0, -1])) == [0, 1]
        assert len(records) == (2 if "m.png" in caplog.text else 3)
        refused += len(records) == 2
    assert 0 < refused < 5 * len(originals)


def test_a_damaged_body_does_not_change_the_sender():
    chance = random.Random(0)
    for name in sorted(BODIES.keys() - {"parts", "boundary in brackets", "no blank line"}):
        head, blank, body = BODIES[name].partition(b"\n\n")
        for _ in range(50):
            assert read_message(head + blank + damaged(body, chance))["sender"] == "ann@example.com"


def test_a_damaged_message_leaves_the_others_alone(tmp_path):
    chance = random.Random(0)
    write(tmp_path / "a.eml", message("First.", "bob@example.com"))
    write(tmp_path / "z.eml", message("Last.", "cat@example.com"))
    for original in list(BODIES.values()) * 30:
        write(tmp_path / "m.eml", damaged(original, chance))
        found = texts_and_units(tmp_path, unit="sender", skip_unreadable=True)
        assert (found[0], found[-1]) == (("First.", "bob@example.com"), ("Last.", "cat@example.com"))


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.csv", [b"text,id", b"First,a", b"A text in the middle,b", b"Last,c"]),
        (
            "a.jsonl",
            [
                b"",
                b'{"text": "First", "id": "a"}',
                b'{"text": "A text in the middle", "id": "b"}',
                b'{"text": "Last", "id": "c"}',
            ],
        ),
    ],
)
def test_a_damaged_row_is_read_or_named_and_leaves_the_others_alone(tmp_path, name, lines):
    chance = random.Random(0)
    tables = [
        b"\n".join([*lines[:2], damaged(lines[2], chance, [b'"', b"\0", b","]), lines[3]]) for _ in range(100)
    ]
    outcomes = [read_or_refusal(write(tmp_path / name, table), unit="id") for table in tables]
    refusals = [outcome for outcome in outcomes if isinstance(outcome, str)]
    assert {refusal.startswith(f"{tmp_path / name}, line 3") for refusal in refusals} == {True}
    assert {(found[0], found[-1]) for found in outcomes if found not in refusals} == {
        (("First", "a"), ("Last", "c"))
    }


def test_a_damaged_workbook_is_read_whole_or_named(tmp_path):
    chance = random.Random(0)
    table = write_table(
        tmp_path / "a.xlsx", [{"text": "First", "id": "a"}, {"text": "Last", "id": "b"}], chance
    )
    original = table.read_bytes()
    for _ in range(100):
        found = read_or_refusal(write(table, damaged(original, chance)), unit="id")
        assert found == [("First", "a"), ("Last", "b")] or str(table) in found
