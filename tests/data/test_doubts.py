"""What could be read in two ways is refused, whichever reader meets it."""

import json

import numpy as np
import pandas as pd
import pytest
from tokenizers import Tokenizer, models

import mixmin
from mixmin.config.data import Private, Public
from mixmin.data.documents import read_documents
from mixmin.data.documents.labelled import read_labelled_texts
from mixmin.data.documents.tokens import list_documents
from mixmin.data.labels import LabelReader
from mixmin.data.private import read_private
from mixmin.data.tables.header import read_header
from mixmin.data.tables.inputs import read_table
from mixmin.data.tables.values import columns_named
from mixmin.data.units import lookalike_doubts, names_a_person
from mixmin.errors import InputError
from tests.data.samples import dicom, message, picture, private_images, saved, write, write_pictures
from tests.tables.wards import write_run
from tests.tiny import configure

FORMATS = ["csv", "parquet", "xlsx", "jsonl", "frame"]
STAYS = {"patient": ["p1", "p2", "007"], "age": [40, 50, 60], "died": [1, 0, 0]}


def stored(folder, kind, columns, name="stays"):
    frame, path = pd.DataFrame(columns), folder / f"{name}.{kind}"
    if kind == "frame":
        return frame
    if kind == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, "to_excel" if kind == "xlsx" else f"to_{kind}")(path, index=False)
    return str(path)


def table(path, **keys):
    def read(spec, keep):
        return read_table(
            spec, [{"name": "age", "ramps": 1}], None, labels=LabelReader(spec, spec.classes), keep=keep
        )

    spec = Private(name="a", path=path, **{"labels": "died", "classes": ["died"]} | keys)
    return read_private(spec, read).records


def texts(path, **keys):
    spec = Private(name="a", path=str(path), **keys)
    return read_private(spec, lambda spec, _: list_documents(read_documents(spec, None), spec, ())).records


@pytest.mark.parametrize("kind", FORMATS[:-1])
def test_a_table_of_withdrawals_is_read_by_the_units_column(tmp_path, kind):
    listed = stored(tmp_path, kind, {"date": ["2026-01-01"] * 2, "Patient": ["p1", "007"]}, "out")
    path = stored(tmp_path, "csv", STAYS | {"text": ["a", "b", "c"]})
    for read in (table, texts):
        assert read(path, unit="patient", exclude=listed).ids.tolist() == ["p2"]


@pytest.mark.parametrize("kind", FORMATS[:-1])
def test_a_table_of_withdrawals_without_the_units_column_is_refused(tmp_path, kind):
    listed = stored(tmp_path, kind, {"who": ["p1"], "date": ["2026-01-01"]}, "out")
    with pytest.raises(InputError, match=r"private\.exclude.*'patient'"):
        table(stored(tmp_path, "csv", STAYS), unit="patient", exclude=listed)


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        *((f"p2\n{unit}", "would stay in") for unit in ("7", "7.0", "7.000", "P1", "p-01", "p1,")),
        *((line, "more than an id") for line in ("p1,2026-01-01", "p9;moved", "p2\np1 # in May")),
        ("form2\n2026-01-01\n2026-01-02", "none of its ids"),
        ("mrn\n123", "headed 'mrn'"),
        ("ann@example.com", "none of its ids"),
    ],
)
def test_a_list_that_evidently_misses_is_refused(tmp_path, listed, cause):
    path = stored(tmp_path, "csv", STAYS | {"text": ["a", "b", "c"]})
    for read in (table, texts):
        with pytest.raises(InputError, match=cause):
            read(path, unit="patient", exclude=write(tmp_path / "out.txt", listed))


@pytest.mark.parametrize("listed", ["p9", "", "patient,date\n", "patient,date\np9,2026-01-01"])
def test_those_who_withdrew_may_have_no_rows(tmp_path, listed):
    file = write(tmp_path / "out.csv", listed)
    assert len(table(stored(tmp_path, "csv", STAYS), unit="patient", exclude=file)) == 3


def test_an_id_may_hold_a_comma(tmp_path):
    path = stored(tmp_path, "csv", STAYS | {"patient": ["Lee, Ann", "Lee, Bo", "Ng, Cy"]})
    file = write(tmp_path / "out.txt", 'Lee, Ann\n"Ng, Cy"\nWu, Di')
    assert table(path, unit="patient", exclude=file).ids.tolist() == ["Lee, Bo"]


def test_a_withdrawn_id_that_the_data_spells_in_two_ways_is_a_doubt(tmp_path):
    path = stored(tmp_path, "csv", STAYS | {"patient": ["p1", "P1", "p2"], "text": ["a", "b", "c"]})
    for read in (table, texts):
        assert "look alike" in read(path, unit="patient", exclude=write(tmp_path / "out", "p1")).doubts[0]
        assert not read(path, unit="patient", exclude=write(tmp_path / "out", "p1\nP1")).doubts


def test_which_ids_look_alike():
    assert not lookalike_doubts(["1-12", "11-2", "j.lee@a.org", "jlee@a.org", "7", "70"], "")
    for pair in (["123-45", "12345"], ["Ann@a.org", "ann@a.org"], ["1-02", "1-2"]):
        assert lookalike_doubts(pair, "")


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", ["patient", "age", "died", "ward"])
def test_a_name_that_fits_two_columns_is_refused_unless_one_is_exact(tmp_path, kind, name):
    columns, keys = STAYS | {"ward": ["a", "a", "b"]}, {"unit": "patient", "where": {"ward": "a"}}
    meant = table(stored(tmp_path, kind, columns), **keys).digest()
    columns = {name.upper(): [1, 1, 1]} | columns
    assert table(stored(tmp_path, kind, columns), **keys).digest() == meant
    columns[name.title()] = columns.pop(name)
    with pytest.raises(InputError, match=f"'{name}' could be the column '{name.upper()}' or"):
        table(stored(tmp_path, kind, columns), **keys)


def test_so_it_is_for_images_and_text(tmp_path, cache):
    write_pictures(tmp_path, ["a.png"])
    path = write(tmp_path / "a.csv", "image,text,label,User_ID,User ID\na.png,Hello,x,1,2")
    for read in (texts, lambda path, **keys: private_images(path, cache, **keys)):
        assert read(path, unit="User ID").ids.tolist() == ["2"]
        with pytest.raises(InputError, match="could be the column"):
            read(path, unit="user id")


def test_two_files_may_each_spell_a_name_in_their_own_way(tmp_path):
    write(tmp_path / "a.csv", "Age,died\n1,1")
    write(tmp_path / "b.csv", "AGE,died\n2,0")
    assert len(table(str(tmp_path))) == 2


def test_an_alias_names_its_column_exactly(tmp_path):
    path = stored(tmp_path, "csv", {"in years": [1], "In_Years": [2]})
    records = read_table(
        Public(path=path, aliases={"In_Years": "age"}), [{"name": "age", "ramps": 1}], None, labels=None
    )
    assert records.store[records.rows].tolist() == [[2]]


def test_the_shipped_code_finds_columns_as_the_readers_do():
    assert columns_named(["pulse", "age"], ["Pulse", " pulse", "AGE"]) == [" pulse", "AGE"]
    with pytest.raises(ValueError, match="could be the column"):
        columns_named(["pulse"], ["Pulse", "PULSE"])


@pytest.mark.parametrize("version", [114, 118])
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_stata_file_is_named_and_not_read_as_csv(tmp_path, name, version):
    pd.DataFrame(STAYS).to_stata(tmp_path / name, version=version)
    for read in (read_header, lambda path: table(str(path))):
        with pytest.raises(InputError, match="Stata"):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.dat", "patient,age,died\n"),
        ("a.csv", b"\x80\x05\x95,SECRET,\x01\n"),
        ("a.csv", "SECRET,40,0\nb,50,1\n"),
        ("a.csv", "SECRET,MICU,no\nb,CCU,yes\nc,MICU,yes\n"),
        ("a.csv", "SECRET1,MICU,no\nSECRET22,CCU,yes\n"),
        ("a.csv", "Patient:,SECRET,by\nday,age,ward,died\n"),
        ("a.json", json.dumps({"SECRET": {"age": 40}, "b": {"age": 50}})),
    ],
)
def test_no_rows_cells_pass_for_a_header(tmp_path, name, content):
    with pytest.raises(InputError) as refusal:
        read_header(write(tmp_path / name, content))
    assert "SECRET" not in str(refusal.value)


def test_columns_may_be_numbered(tmp_path):
    assert read_header(write(tmp_path / "a.csv", ",0,1,2,y\n0,0,1,2,1\n")) == ["0", "1", "2", "y"]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("column", ["died", "outcome"])
@pytest.mark.parametrize(
    "cells", [[1, 0, np.nan], ["yes", "no", None], ["yes", "no", ""], ["1", "0", "NA"], ["1", "0", "None"]]
)
def test_a_missing_outcome_is_a_doubt_until_blank_says_what_it_means(tmp_path, kind, column, cells):
    path = stored(tmp_path, kind, {"age": STAYS["age"], column: cells})
    assert "the label is missing" in table(path, labels=column).doubts[0]
    for blank, meant in (("unknown", -1), ("negative", 0)):
        records = table(path, labels=column, blank=blank)
        assert (records.labels[:, 0].tolist(), records.doubts) == ([1, 0, meant], ())


def test_public_sets_and_a_fixed_test_set_have_doubts_too(tmp_path, cache):
    path = stored(tmp_path, "csv", {"age": [1, 2], "text": ["a", "b"], "died": ["yes", ""]}, "other")
    spec, words = Public(path=path, labels="died"), Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    assert read_table(spec, [{"name": "age", "ramps": 1}], None, labels=LabelReader(spec, ("died",))).doubts
    assert read_labelled_texts(spec, words, 2, cache, labels=LabelReader(spec, ("died",))).doubts
    assert table(stored(tmp_path, "csv", STAYS), unit=None, test={"path": path}).doubts


def test_which_names_say_person():
    people = "patient patient_id PatientID subject_id user MRN sender author customer_id patientunitstayid"
    assert all(map(names_a_person, [*people.split(), "uniquepid", "Patient ID", "patient_nbr", "USUBJID"]))
    others = ["patient_age", "PatientSex", "id", "age", "inpatient", "user_rating", "PT", "authority", "no"]
    assert not any(map(names_a_person, others))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_column_for_the_person_needs_a_word_on_the_unit(tmp_path, kind):
    path = stored(tmp_path, kind, STAYS)
    assert "`unit: patient`, or `unit: null`" in table(path).doubts[0]
    assert table(path, unit=None).doubts == table(path, unit="patient").doubts == ()
    assert table(path).digest() == table(path, unit=None).digest()


@pytest.mark.parametrize(
    ("files", "path", "unit"),
    [
        ({"a.csv": "text,author\nHello,ann"}, "a.csv", "author"),
        ({"ann/a.txt": "Hello"}, "", "owner"),
        ({"ann/inbox/1.eml": message()}, "", "sender"),
        ({"a.jsonl": json.dumps({"text": message().decode()})}, "a.jsonl", "sender"),
    ],
)
def test_so_does_text(tmp_path, files, path, unit):
    for name, content in files.items():
        write(tmp_path / name, content)
    assert f"`unit: {unit}`" in texts(tmp_path / path).doubts[-1]
    assert not texts(tmp_path / path, unit=None, preset=None).doubts


def test_so_do_images(tmp_path, cache):
    write_pictures(tmp_path, ["flat/x/a.png", "deep/x/ann/a.png"])
    write(tmp_path / "a.csv", "image,label,subject_id\nflat/x/a.png,x,1")
    write(tmp_path / "pacs/x/1", saved(dicom(picture(), SOPInstanceUID="1.2", PatientID="7")))
    assert not private_images(tmp_path / "flat", cache).doubts
    for path, unit in (("a.csv", "subject_id"), ("deep", "owner"), ("pacs", "PatientID")):
        assert f"`unit: {unit}`" in private_images(tmp_path / path, cache).doubts[0]
        assert not private_images(tmp_path / path, cache, unit=None).doubts


def test_private_raw_mail_is_not_silently_plain_text(tmp_path):
    path = write(tmp_path / "a.jsonl", json.dumps({"text": message().decode(), "user": "ann"}))
    assert "`preset: null`" in texts(path, unit="user").doubts[0]
    assert not texts(path, unit="user", preset="mail").doubts


def test_a_config_file_can_say_that_each_record_is_a_unit(tmp_path):
    path = write_run(tmp_path, count=60, private={"unit": None})
    said = path.read_text()
    path.write_text(said.replace("  unit: null\n", ""))
    with pytest.raises(InputError, match="`unit: null`"):
        mixmin.run(configure(path))
    path.write_text(said)
    assert mixmin.run(configure(path)).is_dir()
