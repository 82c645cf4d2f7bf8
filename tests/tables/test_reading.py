"""Cells, files as people save them, and what one private row may change."""

import json
import math
from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest
from openpyxl.utils.datetime import to_excel

import mixmin
from mixmin import InputError, load_config
from mixmin.cli import main
from mixmin.data.tables.values import read_cell, read_number
from mixmin.runs.run import open_run
from tests.tables.wards import COLUMNS, stays, write_run
from tests.tiny import configure

DAY = to_excel(date(2024, 3, 9))


@pytest.mark.parametrize(
    ("cells", "decimal", "meant"),
    [
        ([1234.5, " 1234.50 ", "1,234.5", "1 234.5", "1.2345E+3", '="1234.5"'], ".", 1234.5),
        ([1234.5, "1234,5", "1.234,5", "1\N{NARROW NO-BREAK SPACE}234,5"], ",", 1234.5),
        ([-3, "\N{MINUS SIGN}3", "-3."], ".", -3),
        ([True, "TRUE", "yes", "1", "1.0"], ".", 1),
        ([False, "False", "NO", "-0"], ".", 0),
        (
            [date(2024, 3, 9), datetime(2024, 3, 9), "2024-03-09", "2024/3/9", "9.3.2024", "09-Mar-2024"],
            ",",
            DAY,
        ),
        (["2024-03-09 6:00", "2024-03-09T07:00:00+01:00", pd.Timestamp("2024-03-09 06:00")], ".", DAY + 0.25),
        ([None, math.nan, "", " ", "NA", "n/a", "?", "#N/A", "NULL", ".", pd.NA, pd.NaT], ".", math.nan),
        (["Med ICU", "med_icu ", "MED  ICU."], ".", "med icu"),
        (["None"], ".", "none"),
        ([math.inf, "inf", "1e999", 10**400], ".", 1e30),
    ],
)
def test_spellings_of_one_value(cells, decimal, meant):
    np.testing.assert_equal([read_cell(cell, decimal) for cell in cells], [meant] * len(cells))


@pytest.mark.parametrize(
    ("cell", "decimal", "complaint"),
    [
        ("1,234", ".", 'decimal: ","'),
        ("1.234", ",", 'decimal: "."'),
        ("03/09/2024", ".", "day or the month"),
        ("<high", ".", "not a number"),
        ("1_0", ".", "not a number"),
        ("2024-02-30", ".", "not a number"),
    ],
)
def test_what_could_mean_two_things_is_refused(cell, decimal, complaint):
    with pytest.raises(ValueError, match=complaint):
        read_number(cell, decimal)


def private_records(config):
    with open_run(config) as run:
        records = run.private_data.records
        model = run.task.initial_model()
    state = {name: values.tolist() for name, values in model.table.state_dict().items()}
    return records, records.store[records.rows], (model.columns, state)


def save_as_in_germany(rows, path):
    text = rows.assign(smoker=np.where(rows.smoker, "yes", "no"), ward=rows.ward.str.lower())
    body = text[text.columns[::-1]].to_csv(
        sep=";", decimal=",", na_rep="?", index=False, lineterminator="\r\n"
    )
    path.write_bytes(f"Aufenthalte März\r\n\r\n{body}".encode("cp1252"))


SAVERS = {
    "de.csv": save_as_in_germany,
    "r.tsv": lambda rows, path: rows.to_csv(path, sep="\t", na_rep="NA"),
    "book.xlsx": lambda rows, path: rows.to_excel(path, startrow=2, index=False),
    "groups.parquet": lambda rows, path: rows.astype({"ward": "category", "pulse": "float32"}).to_parquet(
        path, row_group_size=17
    ),
    "sparse.jsonl": lambda rows, path: path.write_text(
        "\n".join(json.dumps({k: v for k, v in row.items() if v == v}) for row in rows.to_dict("records"))
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_way_to_save_a_table_reads_alike(tmp_path, name):
    path = write_run(tmp_path, count=60)
    clean, inputs, _ = private_records(configure(path))
    SAVERS[name](stays(60, 0), tmp_path / name)
    decimal, columns = "," if name == "de.csv" else ".", COLUMNS[::-1]
    saved = configure(path, private__path=tmp_path / name, private__decimal=decimal, private__columns=columns)
    records, read, _ = private_records(saved)
    np.testing.assert_array_equal(read, inputs)
    assert records.digest() == clean.digest()


def test_one_row_changes_neither_the_encoding_nor_how_the_others_are_read(tmp_path):
    path = write_run(tmp_path, count=60, private={"unit": None})
    before, inputs, model = private_records(configure(path))
    odd = pd.DataFrame([{"age": 1e300, "pulse": "2024-01-01", "ward": "secret", "smoker": None, "septic": 1}])
    pd.concat([odd, stays(60, 0)]).to_csv(tmp_path / "private.csv", index=False)
    after, read, same = private_records(configure(path))
    assert same == model
    np.testing.assert_array_equal(read[1:], inputs)
    assert after.split_ids[1:].tolist() == before.split_ids.tolist()


def test_neighbouring_long_codes_are_different_data(tmp_path):
    config = configure(write_run(tmp_path, count=60, private={"columns": {"ward": {"kind": "category"}}}))
    digests = set()
    for code in (195967001, 195967002):
        stays(60, 0).assign(ward=code).to_csv(tmp_path / "private.csv")
        digests.add(private_records(config)[0].digest())
    assert len(digests) == 2


def test_a_rare_word_among_yes_and_no_is_a_category(tmp_path):
    path = write_run(tmp_path, count=60, private={"columns": ["age", "drug"]})
    for name, seed in (("private.csv", 0), ("public.csv", 1)):
        stays(60, seed).assign(drug=["Steady"] + ["No"] * 59).to_csv(tmp_path / name)
    _, inputs, _ = private_records(configure(path, public={"other": {"path": tmp_path / "public.csv"}}))
    assert sorted(np.unique(inputs[:, 1], return_counts=True)[1]) == [1, 59]


def test_a_rows_partition_does_not_depend_on_the_public_sets(tmp_path):
    path = write_run(tmp_path, count=60, private={"unit": None})
    before = private_records(configure(path))[0].split_ids.tolist()
    stays(50, 1).assign(site="one", ward="other").to_parquet(tmp_path / "public.parquet")
    assert private_records(configure(path))[0].split_ids.tolist() == before


@pytest.mark.parametrize(
    ("file", "overrides", "complaint"),
    [
        ("private.csv", {}, "private.csv, line 9, column 'pulse': 'high' is not a number"),
        ("public.csv", {}, "public.csv, line 9, column 'pulse': 'high' is not a number.*kind: category"),
        (None, {"public": {}, "private__columns": {"ward": {"kind": "number"}}}, "line 2, column 'ward'"),
        (None, {"private__columns": ["age", "puls"]}, "no column 'puls'; did you mean 'pulse'"),
        (None, {"private__columns": ["age", "septic"]}, "holds the labels"),
        (None, {"private__columns": ["age", "Patient"]}, "is the unit"),
        (None, {"private__columns": ["age", "AGE"]}, "twice"),
        (None, {"private__columns": {"age": {"rang": [0, 1]}}}, "private.columns.age.rang.*'range'"),
        (
            None,
            {"private__columns": {"age": None, "bed": {"kind": "category"}}, "model__name": "mlp"},
            "list them as `categories`",
        ),
        (None, {"public__other__columns": ["Alter"]}, "`aliases` says which"),
        (None, {"model__name": "resnet9"}, "additive, mlp"),
        (None, {"modality": "image", "model__name": "resnet9", "finetune__method": "full"}, "frozen body"),
    ],
)
def test_a_fault_is_named_before_any_charge(tmp_path, file, overrides, complaint):
    path = write_run(tmp_path, count=60, public={"other": {"path": "public.csv"}})
    stays(60, 1).to_csv(tmp_path / "public.csv", index=False)
    if file:
        rows = pd.read_csv(tmp_path / file, dtype=str)
        rows.loc[7, "pulse"] = "high"
        rows.to_csv(tmp_path / file, index=False)
    with pytest.raises(InputError, match=complaint):
        mixmin.run(configure(path, **overrides))
    assert not (tmp_path / "ledger.sqlite").exists()


@pytest.mark.parametrize("rows", ["", "7;a;1,5;secret;b;yes\n", '"broken\n'])
def test_init_writes_the_columns_from_the_header_alone(tmp_path, rows):
    (tmp_path / "stays.csv").write_text(f"Stays\nPatient ID;stay_id;dose: mg #1;null;outcome;No\n{rows}")
    file = tmp_path / "configs" / "run.yaml"
    assert main(["init", str(file), "--data", "table", "--from", str(tmp_path / "stays.csv")]) in (0, None)
    private = load_config(file).private
    assert list(private.columns) == ["dose: mg #1", "null", "No"]
    assert (private.unit, private.labels, private.path) == (
        "Patient ID",
        "outcome",
        str(tmp_path / "stays.csv"),
    )
    assert "secret" not in file.read_text()


def test_init_without_a_file_is_a_valid_example(tmp_path):
    main(["init", str(tmp_path / "run.yaml"), "--data", "table"])
    assert list(load_config(tmp_path / "run.yaml").private.columns) == ["age", "HR", "ward"]
