"""The guarantee needs that no unit's rows change how another's are read. Damage never crashes a reader."""

import csv
import json
import mailbox
import random
from contextlib import suppress

import openpyxl
import pytest

from mixmin.data.images.decode import decode
from mixmin.data.mail.message import read_message
from mixmin.errors import InputError
from tests.data.samples import (
    GREY,
    documents,
    message,
    pixels_of,
    private_images,
    saved,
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
                box.add(raw)
            box.close()
        else:
            with (folder / "all.csv").open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([["message"], *([raw.decode(errors="replace")] for raw in raws)])
        return documents(folder, unit="sender")

    together = read(raws)
    assert len(together) == len(raws)
    assert together == [found for raw in raws for found in read([raw])]


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 1, 9])] = chance.choice(
            [chance.randbytes(1), b"\n", b'"', b"\0", b";"]
        )
    return bytes(data)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_image_is_read_or_refused():
    chance = random.Random(0)
    originals = [PICTURES["16 bits"], PICTURES["palette"], PICTURES["npy"], *map(saved, DICOMS.values())]
    for original in originals * 10:
        with suppress(InputError):
            assert decode(damaged(original, chance), GREY).shape == GREY


def test_a_damaged_message_is_read_or_refused():
    chance = random.Random(0)
    for original in list(BODIES.values()) * 100:
        with suppress(InputError):
            assert all(isinstance(value, str) for value in read_message(damaged(original, chance)).values())


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx"])
def test_a_damaged_table_is_read_or_refused(tmp_path, suffix):
    chance = random.Random(0)
    table = write_table(tmp_path / f"a{suffix}", [{"text": note[:20], "id": "a"} for note in NOTES], chance)
    original = table.read_bytes()
    for _ in range(100):
        with suppress(InputError):
            assert all(
                document.text and document.unit
                for document in documents(write(table, damaged(original, chance)), unit="id")
            )
