"""A unit that is added leaves the others as they were read, or else the data is refused."""

import openpyxl
import pytest

from mixmin.data.scores import read_scores
from mixmin.errors import InputError
from tests.data.samples import (
    dicom,
    documents,
    message,
    picture,
    private_images,
    private_texts,
    saved,
    seeds_of,
    write,
    write_pictures,
)

NOTES = [("One", "ann"), ("Two", "bob")]


@pytest.fixture
def notes(tmp_path):
    for text, owner in NOTES:
        write(tmp_path / owner / "a.txt", text)
    return tmp_path


@pytest.mark.parametrize("name", ["eve/a.csv", "eve.csv", "state.json"])
@pytest.mark.parametrize("unit", ["owner", None])
def test_a_table_does_not_hide_the_notes(notes, name, unit):
    write(notes / name, "owner,text\neve,Three")
    with pytest.raises(InputError, match=f"both tables, such as .*{name}, and text files"):
        private_texts(notes, unit=unit)
    assert private_texts(notes / "**/*.txt", unit="owner") == NOTES


@pytest.mark.parametrize("name", ["Mass/eve/a.csv", "eve.csv"])
def test_a_table_does_not_hide_the_images(tmp_path, cache, name):
    write_pictures(tmp_path, ["Mass/ann/a.png", "Mass/eve/a.png"])
    write(tmp_path / name, f"image,label,folder\n{tmp_path}/Mass/eve/a.png,Mass,eve")
    with pytest.raises(InputError, match=f"both tables, such as .*{name}, and images"):
        private_images(tmp_path, cache, classes=["Mass"], unit="folder")


def test_a_column_that_only_a_table_has_settles_the_layout(notes):
    write(notes / "a.csv", "user,text\neve,Three")
    assert private_texts(notes, unit="user") == [("Three", "eve")]


def test_a_file_named_like_the_glob_does_not_hide_its_matches(notes):
    write(notes / "*/a.txt", "Three")
    with pytest.raises(InputError, match="as a pattern it matches other names"):
        private_texts(notes / "*/a.txt")


def test_owners_named_like_the_folders_of_a_maildir_hide_nobody(tmp_path):
    for owner in ("cur", "new", "tmp"):
        write(tmp_path / owner / "a.txt", "Hello")
    assert [unit for _, unit in private_texts(tmp_path, unit="owner")] == ["cur", "new", "tmp"]


def test_a_maildir_is_read_without_its_indexes_and_half_delivered_mail(tmp_path):
    for name in ("cur/1767607200.M1P1.host", "tmp/1767607201.M1P1.host", "dovecot-uidlist", "subscriptions"):
        write(tmp_path / "ann" / name, message())
    assert private_texts(tmp_path / "*", unit="mailbox") == [("Hello.", "ann")]


@pytest.mark.parametrize("mark", ",;\t|")
def test_a_row_does_not_become_the_header_of_one_column(tmp_path, mark):
    with pytest.raises(InputError, match="row 1 or row 3 could be the header"):
        documents(write(tmp_path / "a.csv", f"text\nOne\ntext{mark}me\nTwo{mark}three"))


def test_a_row_does_not_become_the_header_by_naming_a_dicom_tag(tmp_path, cache):
    for seed, name in enumerate(["a.dcm", "b.dcm", "image"]):
        write(tmp_path / name, saved(dicom(picture(seed), PatientID=name)))
    table = write(tmp_path / "a.csv", "image,label,note\na.dcm,x,\nimage,label,PatientID\nb.dcm,x,b")
    assert seeds_of(private_images(table, cache, classes=["x"], unit="PatientID")) == [0, 2, 1]


def test_a_wider_sheet_does_not_replace_the_table(tmp_path):
    book = openpyxl.Workbook()
    for sheet, rows in ((book.active, [["text"], ["One"]]), (book.create_sheet(), [["text", "x"], ["Two"]])):
        for row in rows:
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="all have the columns"):
        documents(tmp_path / "a.xlsx")


@pytest.mark.parametrize("mark", "\t|")
def test_a_quote_does_not_take_in_the_rows_below(tmp_path, mark):
    table = 'user,text\nann,"To be\nbob,Hello\neve,a screen of 15"\n'.replace(",", mark)
    with pytest.raises(InputError, match="lines 2 to 4: these are one row if"):
        private_texts(write(tmp_path / "a.tsv", table), unit="user")
    quoted = write(tmp_path / "a.tsv", f'user{mark}text\nann{mark}"To be\nor not"\n')
    assert private_texts(quoted, unit="user") == [("To be\nor not", "ann")]


def test_a_folder_named_like_a_part_of_a_moved_path_hides_no_image(tmp_path, cache):
    write_pictures(tmp_path, ["ann/a.png", "export/b.png"])
    table = write(tmp_path / "a.csv", "image,label\nD:/export/ann/a.png,x\nD:/export/export/b.png,x")
    assert seeds_of(private_images(table, cache, classes=["x"], skip_unreadable=True)) == [0, 1]


def test_the_first_unit_does_not_set_the_order_of_the_sources(tmp_path, cache):
    table = write(tmp_path / "a.jsonl", '{"id": 1, "b": -1, "a": -2}\n{"id": 2, "a": -1, "b": -2}')
    with pytest.raises(InputError, match="line 2: every row needs the same columns in one order"):
        read_scores(table, "id", cache)
