"""Each way of saving one table gives the same records, and each fault is named with its row."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import re
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from mixmin.config.data import Private
from mixmin.data import cells, lines
from mixmin.data.private import read_private
from mixmin.data.tables import excel
from mixmin.errors import InputError
from tests.data.samples import encoded, picture, private_images, seeds_of, write, write_pictures

HEADER = ["image", "patient", "Mass", "Œdème"]
ROWS = [["img/a.png", "007", "1", "0"], ["img/b.png", "7", "0", ""], ["img/c.png", "Zoë", "-1", "1"]]
KEYS = {"unit": "patient", "labels": ["Mass", "Œdème"], "classes": ["Mass", "Œdème"]}
CLEAN = "".join(",".join(row) + "\n" for row in [HEADER, *ROWS])
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
JSON_LINES = "\n".join(map(json.dumps, OBJECTS))


@pytest.fixture
def read(tmp_path, cache):
    write_pictures(tmp_path / "img", ["a.png", "b.png", "c.png"])

    def read(content, name="table.csv", **keys):
        path = tmp_path / name if content is None else write(tmp_path / name, content)
        return private_images(path, cache, **KEYS | keys)

    return read


def assert_clean(records):
    assert seeds_of(records) == [0, 1, 2]
    assert records.ids.tolist() == ["007", "7", "Zoë"]
    assert records.labels.tolist() == [[1, 0], [0, -1], [-1, 1]]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


CSV_FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "titles": 'Export of "labels", 2026\n\nBy patient,,,\n' + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "repeated header": CLEAN.replace("img/c", ",".join(HEADER) + "\nimg/c"),
    "header case": CLEAN.replace("patient", " PATIENT ").replace("Mass", "mass"),
    "spaces": CLEAN.replace(",", " , "),
    "quoted": "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in [HEADER, *ROWS]),
    "decimal points": CLEAN.replace(",1", ",1.0").replace("-1", "-1.0").replace(",7", ",7.0"),
    "decimal commas": CLEAN.replace(",", ";").replace(";1", ";1,0").replace(";7", ";7,0"),
    "true": CLEAN.replace(",1,0", ",TRUE,FALSE"),
    "yes": CLEAN.replace(",1,0", ",yes,No"),
    "exponents": CLEAN.replace(",1,0", ",1.000000e+00,0.000"),
    "typographic numbers": CLEAN.replace("-1", "\N{MINUS SIGN}１"),
    "padded with nul": CLEAN.replace("007", "007\0\0"),
    "guarded zeros": CLEAN.replace("007", '="007"'),
    "decomposed accents": CLEAN.replace("ë", "e\N{COMBINING DIAERESIS}"),
    "backslashes": CLEAN.replace("/", "\\"),
    "another machine": CLEAN.replace("img/", "C:\\Users\\ann\\scans\\img\\"),
    "file name case": CLEAN.replace("img/a.png", "IMG/A.PNG"),
    "bare names": CLEAN.replace("img/", ""),
    "no endings": CLEAN.replace("img/", "").replace(".png", ""),
}


@pytest.mark.parametrize("form", CSV_FORMS)
def test_each_form_of_csv(read, form):
    assert_clean(read(CSV_FORMS[form]))


def zipped(*names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, CLEAN)
    return file.getvalue()


OTHER_FILES = {
    "a.csv.zip": zipped("a.csv", "__MACOSX/._a.csv"),
    "a.csv.gz": gzip.compress(CLEAN.encode()),
    "a.csv.bz2": bz2.compress(CLEAN.encode()),
    "a.CSV.xz": lzma.compress(CLEAN.encode()),
    "a.jsonl.zst": pyarrow.compress(JSON_LINES.encode(), "zstd", asbytes=True),
    "a.txt": CSV_FORMS["utf-16"],
    "a.jsonl": JSON_LINES.replace('"7"', "7.0").replace('""', "null"),
    "a.json": json.dumps(OBJECTS, indent=1),
}


@pytest.mark.parametrize("name", OTHER_FILES)
def test_each_kind_of_file(read, name):
    assert_clean(read(OTHER_FILES[name], name))


def test_parquet_with_embedded_images(read, tmp_path):
    rows = [row | {"image": {"bytes": encoded(picture(at)), "path": None}} for at, row in enumerate(OBJECTS)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert_clean(read(None, "a.parquet"))


def test_a_parquet_column_can_fail_only_if_it_is_used(read, tmp_path):
    far_future = pyarrow.array([2**62] * 3, pyarrow.timestamp("us"))
    table = pyarrow.Table.from_pylist(OBJECTS).append_column("valid to", far_future)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert_clean(read(None, "a.parquet"))
    with pytest.raises(InputError, match="row 1, column 'valid to': it cannot be read"):
        read(None, "a.parquet", keep=["valid to"])


@pytest.mark.parametrize("path", ["part-*.csv", "."])
def test_a_glob_or_a_folder_of_tables(read, tmp_path, path):
    for at, row in enumerate(ROWS):
        write(tmp_path / f"part-{at}.csv", f"{','.join(HEADER)}\n{','.join(row)}")
    assert_clean(read(None, path))


def test_excel_reads_as_it_shows(read, tmp_path):
    rows = [["img/a.png", 7, True, 0], [], ["img/b.png", 7.0, 0.0], ["img/c.png", "Zoë", -1, "yes"]]
    book = workbook(tmp_path / "a.xlsx", Notes=[["made by", "Ann"]], Labels=[["Export"], [], HEADER, *rows])
    book["Labels"]["B4"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert_clean(read(None, "a.xlsx"))


def test_a_formula_gives_its_result(read, tmp_path):
    workbook(tmp_path / "raw.xlsx", Labels=[HEADER, *ROWS[:2], [*ROWS[2][:3], "=0+1"]])
    with zipfile.ZipFile(tmp_path / "raw.xlsx") as raw, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as computed:
        for name in raw.namelist():
            computed.writestr(name, re.sub(rb"</f><v ?(/>|></v>)", b"</f><v>1</v>", raw.read(name)))
    assert_clean(read(None, "a.xlsx"))


def test_two_sheets_with_the_columns_need_a_choice(read, tmp_path):
    workbook(tmp_path / "a.xlsx", Old=[HEADER, ROWS[0]], New=[HEADER, *ROWS])
    with pytest.raises(InputError, match="sheets Old, New all have the columns"):
        read(None, "a.xlsx")
    with pytest.raises(InputError, match="did you mean 'New'"):
        read(None, "a.xlsx", sheet="Neww")
    assert_clean(read(None, "a.xlsx", sheet="new"))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["img/a.png", "1", "=1+0", 0], "formula has no result"),
        (["img/a.png", datetime.datetime(2026, 3, 1), 1, 0], "turned into the date"),
        (["img/a.png", "#N/A", 1, 0], "id is missing"),
        (["img/a.png", 1234567890123456, 1, 0], "save the column as text"),
    ],
)
def test_faults_of_a_spreadsheet(read, tmp_path, row, cause):
    workbook(tmp_path / "a.xlsx", Labels=[HEADER, row])
    with pytest.raises(InputError, match=f"sheet Labels, row 2.*{cause}"):
        read(None, "a.xlsx")


FAULTS = {
    "line 3, column 'patient': the unit id is missing": CLEAN.replace(",7,", ",,"),
    "line 3, column 'patient': the unit id 1.2E.15 was rounded": CLEAN.replace(",7,", ",1.2E+15,"),
    "line 2, column 'Mass': 'maybe' is not 0, 1": CLEAN.replace(",1,0", ",maybe,0"),
    "line 2, column 'Mass': '0.5' is not 0, 1": CLEAN.replace(",1,0", ",0.5,0"),
    "line 2: the header has 4 columns and this row has 5": CLEAN.replace("007", "0,07"),
    "line 2: the header has 4 columns and this row has 3": CLEAN.replace("007,", ""),
    "line 3: a quote is misplaced": CLEAN.replace(",7,", ',"7,'),
    "column 'Mass': 2 columns have this name": CLEAN.replace("Œdème", "Mass"),
    "no column 'patient'; did you mean 'patients'": CLEAN.replace("patient", "patients"),
    "line 4, column 'image': the image .*img/d.png does not exist": CLEAN.replace("c.png", "d.png"),
    "line 2, column 'image': .* is an address": CLEAN.replace("img/a", "s3://bucket/a"),
    "is empty": "\n\n",
    "has no images": ",".join(HEADER),
    "is no text file": b"PK\x03\x04 and so on",
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named_with_its_file_and_row(read, cause):
    with pytest.raises(InputError, match=f"table.csv.*{cause}"):
        read(FAULTS[cause])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", JSON_LINES[:-3], "line 3: each line must be one JSON object"),
        ("a.jsonl", '{"image": 1, "image": 2}', "line 1.*given twice"),
        ("a.json", "[" * 100_000, "one JSON object a line"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "ended before"),
        ("a.csv.zip", zipped("a.csv", "b.csv"), "holds 2 files"),
        ("a.csv.zip", zipped("a.csv")[:-30], "not a zip file"),
        ("a.zip", zipped("a.csv"), "unpack it"),
        ("a.parquet", "PAR1", "as Parquet"),
        ("a.xlsx", CLEAN, "as an Excel workbook"),
        ("a.xls", CLEAN, "a table is one of .*xlsx"),
        ("a.pkl", CLEAN, "a table is one of"),
        ("nowhere.csv", None, "does not exist"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(read, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(content, name)


def test_limits_on_a_row_and_a_workbook(read, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 100)
    monkeypatch.setattr(excel, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(InputError, match="more than 100 characters"):
        read(CLEAN + "x" * 200)
    workbook(tmp_path / "a.xlsx", Labels=[HEADER, *ROWS])
    with pytest.raises(InputError, match="unpacks to more than 100 bytes"):
        read(None, "a.xlsx")


def test_a_name_in_two_folders_is_not_guessed(read, tmp_path):
    write_pictures(tmp_path / "older", ["a.png"])
    with pytest.raises(InputError, match=r"may be img/a\.png or older/a\.png"):
        read(CSV_FORMS["bare names"])
    assert_clean(read(CSV_FORMS["bare names"], image_root=tmp_path / "img"))


def test_a_missing_file_is_not_replaced_by_its_namesake(read, tmp_path):
    write_pictures(tmp_path, ["d.png"])
    for name in ("img/d.png", "C:/scans/img/d.png", "C:/scans/lost/d.png"):
        with pytest.raises(InputError, match="does not exist"):
            read(CLEAN.replace("img/c.png", name))
    assert_clean(read(CLEAN.replace("img/", "D:/export/"), image_root=tmp_path / "img"))


def test_rows_that_are_filtered_out_need_no_image(read):
    assert_clean(read(CLEAN + "lost.png,8,1,1", where={"Patient": ["007", "7", "zoë"]}))
    with pytest.raises(InputError, match="has no images where"):
        read(CLEAN, where={"patient": "9"})
    with pytest.raises(InputError, match="no column 'view'"):
        read(CLEAN, where={"view": "PA"})


@pytest.mark.parametrize(
    ("cell", "meant"),
    [
        ("007", "007"),
        (7.0, "7"),
        ("7.0", "7"),
        ("7.10", "7.10"),
        ("1,000", "1,000"),
        ("Na", "Na"),
        ("Nat", "Nat"),
        ("#12", "#12"),
    ],
)
def test_an_id_is_text(cell, meant):
    assert cells.unit_id(cell) == meant


@pytest.mark.parametrize("word", ["NA", "NULL", "null", "None", "NaT", ".", "#DIV/0!", "#NAME?", "#WERT!"])
def test_a_word_for_no_value_is_no_id(read, word):
    with pytest.raises(InputError, match="line 3, column 'patient': the unit id is missing"):
        read(CLEAN.replace(",7,", f",{word},"))


def private_data(tmp_path, cache, **keys):
    spec = Private(name="test", path=str(tmp_path / "table.csv"), **KEYS | keys)
    return read_private(spec, lambda spec, keep: private_images(spec.path, cache, keep=keep, **KEYS))


def test_ids_that_look_alike_are_a_doubt(read, tmp_path, cache):
    read(CLEAN)
    assert "'007' and '7'" in private_data(tmp_path, cache).records.doubts[-1]


def test_ids_that_look_alike_across_the_test_set_are_a_doubt(read, tmp_path, cache):
    read(CLEAN.replace("img/b.png,7,0,\n", ""))
    test = write(tmp_path / "test.csv", f"{','.join(HEADER)}\n{','.join(ROWS[1])}")
    doubt = private_data(tmp_path, cache, test={"path": str(test)}).records.doubts[-1]
    assert "test.csv: these ids look alike but count as different units: '007' and '7'" in doubt


def test_a_fixed_test_set_shares_no_unit(read, tmp_path, cache):
    read(CLEAN)
    data = private_data(tmp_path, cache, test={"where": {"Mass": "0"}})
    assert (seeds_of(data.records), seeds_of(data.fixed_test)) == ([0, 2], [1])
    read(CLEAN.replace("Zoë", "7"))
    with pytest.raises(InputError, match="the units '7' are in both"):
        private_data(tmp_path, cache, test={"where": {"Mass": "0"}})
