"""A hospital's own export, with nothing declared."""

import csv
import json
import math
import runpy
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
import torch
from sklearn.metrics import roc_auc_score

import mixmin
from mixmin.cli import main
from mixmin.config.data import Data, Private
from mixmin.data.tables.dictionary import declared_columns
from mixmin.data.tables.inputs import read_table
from mixmin.data.tables.values import coder, read_number
from mixmin.errors import InputError
from mixmin.models.table_models import TableModel
from mixmin.models.table_predict import predict_rows
from mixmin.runs.fingerprint import changes, of_private
from mixmin.runs.run import open_run
from tests.tables.wards import COLUMNS, stays, write_run

NUMBERS = [{"name": name, "ramps": 1} for name in ("age", "pulse")]


def cells(path, columns=NUMBERS):
    records = read_table(
        Data(path=path if isinstance(path, pd.DataFrame) else str(path)), columns, None, labels=None
    )
    return records.store[records.rows].tolist()


@pytest.mark.parametrize(
    ("cell", "number"),
    [
        *[
            ("> 89", 89.89),
            ("<0.1", 0.099),
            ("≥90", 90),
            ("90+", 90),
            ("83%", 83),
            ("$996.50", 996.5),
            ("-€3", -3),
        ],
        *[
            ("18:00:00", 0.75),
            ("6:00 PM", 0.75),
            ("2024-03-02 12:00:00 UTC", 45353.5),
            ("Mar 02, 2024", 45353),
        ],
        *[("#DIV/0!", math.nan), (".a", math.nan)],
    ],
)
def test_ordinary_cells_are_numbers(cell, number):
    assert read_number(cell) == pytest.approx(number, nan_ok=True)


@pytest.mark.parametrize(
    ("cell", "cause"), [("1,190", "thousands"), ("$1,190", "thousands"), ("04-Mar-24", "century")]
)
def test_an_ambiguous_cell_names_its_cause(cell, cause):
    with pytest.raises(ValueError, match=cause):
        read_number(cell)


def test_a_code_is_text():
    code = coder({"categories": ["0340", "340", "250.10", "250.1", "-", "1"]}, ".")
    assert [*map(code, ["0340", 340, "250.10", 250.1, "-", "1.00", "00340"])] == [0, 1, 2, 3, 4, 5, math.inf]
    assert math.isnan(coder({"categories": ["a"]}, ".")("-"))


@pytest.mark.parametrize(
    "text",
    [
        "age,Complete?,pulse,Complete?\n40,a,80,b\n50,a,90,b\n",
        '"age"\t"pulse"\n"1"\t40\t80\n"2"\t50\t90\n',
        "age,pulse\n---,-----\n40,80\n50,90\n\n(2 rows affected)\n",
    ],
)
def test_files_as_programs_write_them(tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    assert cells(tmp_path / "rows.csv") == [[40, 80], [50, 90]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("age,pulse,age\n1,2,3\n", "2 columns have this name"),
        ("id,age,pulse,ward\n1,40,80,a\nTotal,40,80,\n", "totals"),
        ('"age","pulse"\n"1",40,80\n50,90\n', "a cell more"),
        ("age,pulse\nold,80\n40,fast\n", r"line 2, column 'age'.*\n.*line 3, column 'pulse'"),
    ],
)
def test_what_cannot_be_read_is_named_all_at_once(tmp_path, text, cause):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(mixmin.InputError, match=cause):
        cells(tmp_path / "rows.csv")


@pytest.mark.parametrize(("suffix", "kind"), [("dta", "dta"), ("sav", "sav"), ("xpt", "xport")])
def test_the_files_of_statistical_programs(tmp_path, suffix, kind):
    rows = pd.DataFrame({"age": [40.0, 50], "pulse": [80.0, np.nan], "sex": [1, 2]})
    labels = {} if suffix == "xpt" else {"variable_value_labels": {"sex": {1: "F", 2: "M"}}}
    getattr(pyreadstat, f"write_{kind}")(rows, str(path := tmp_path / f"rows.{suffix}"), **labels)
    sex = {"name": "sex", "categories": ["F", "M"] if labels else ["1", "2"]}
    np.testing.assert_array_equal(cells(path, [*NUMBERS, sex]), [[40, 80, 0], [50, np.nan, 1]])


def test_a_merged_cell_fills_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in (["age", "Vitals"], [None, "pulse"], [40, 80], [None, 90]):
        book.active.append(row)
    for area in ("A1:A2", "A3:A4"):
        book.active.merge_cells(area)
    book.save(tmp_path / "rows.xlsx")
    assert cells(tmp_path / "rows.xlsx") == [[40, 80], [40, 90]]


@pytest.mark.parametrize("dtype", ["float64", "float32", "Float64"])
def test_a_typed_column_is_read_as_its_cells_would_be(dtype):
    rows = pd.DataFrame(
        {"age": [0.1, -0.0, np.nan, 3e35, 2.0**25 + 4], "pulse": [1, 2, 3, 2**40 + 1, 5]}
    ).astype({"age": dtype})
    typed, written = (
        read_table(Data(path=own), NUMBERS, None, labels=None) for own in (rows, rows.astype(str))
    )
    np.testing.assert_array_equal(typed.store[typed.rows], written.store[written.rows])
    assert typed.contents.tolist() == written.contents.tolist()


def test_codebooks(tmp_path):
    redcap = [
        [
            "Variable / Field Name",
            "Field Type",
            "Choices, Calculations, OR Slider Labels",
            "Text Validation Min",
            "Text Validation Max",
        ],
        ["age", "text", "", "0", "110"],
        ["ward", "radio", "1, Medical, general | 2, Surgical", "", ""],
        ["drug", "checkbox", "1, Aspirin | -1, None", "", ""],
        ["bmi", "calc", "[weight]/[height]", "", ""],
    ]
    plain = [
        ["name", "kind", "min", "max", "categories"],
        ["age", "number", 0, 110, ""],
        ["ward", "category", "", "", "1|2"],
    ]
    for rows in (plain, redcap):
        with (tmp_path / "book.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
        names = ["age", "ward", "drug___1", "drug____1", "bmi"]
        found = declared_columns(
            Private(name="a", path="a", columns=names, dictionary=tmp_path / "book.csv"), tmp_path
        )
        assert (found["age"].range, found["ward"].categories) == ((0, 110), ("1", "2"))
    assert (found["drug____1"].categories, found["bmi"].kind) == (("0", "1"), "number")


@pytest.fixture(scope="module")
def by_name(tmp_path_factory):
    folder = tmp_path_factory.mktemp("by_name")
    config = write_run(
        folder,
        public={},
        private={"columns": [*COLUMNS, "note"]},
        privacy={"epsilon": 2, "delta": 1e-5, "ledger": "ledger.sqlite"},
    )
    rows = stays(6000, 0).assign(note=[f"secret {row}" for row in range(6000)])
    rows.loc[rows["patient"] == "p0-1", "ward"] = "Rare Ward"
    rows.to_csv(folder / "private.csv", index=False)
    return config, mixmin.run(config)


def test_names_are_enough_and_no_rare_value_is_released(by_name):
    _, release = by_name
    columns = {one["name"]: one for one in json.loads((release / "model/mixmin.json").read_text())["columns"]}
    assert sorted(columns["ward"]["categories"]) == ["ccu", "micu", "sicu"]
    assert (columns["note"]["ramps"], columns["age"]["ramps"] >= 4) == (0, True)
    assert not any(
        word in file.read_bytes().lower()
        for file in release.rglob("*.*")
        for word in (b"secret ", b"rare ward")
    )
    test = stays(2000, 9).assign(note="other")
    assert roc_auc_score(test["septic"], predict_rows(release / "model", test)[:, 0]) > 0.82
    assert "| ward | " in (release / "README.md").read_text()


def test_evaluate_reads_the_found_categories_as_predict_does(by_name):
    config, release = by_name
    with open_run(config) as run:
        ours = run.task.apply(run.task.load(run.model), run.private_data.records)
    np.testing.assert_allclose(
        ours, predict_rows(release / "model", str(config.with_name("private.csv"))), atol=1e-5
    )


def test_the_model_runs_without_torch_and_says_what_it_does_not_know(by_name, tmp_path):
    _, release = by_name
    rows = pd.DataFrame(
        {
            "age": [50, 5e4],
            "pulse": 80,
            "ward": ["MICU", "moon"],
            "smoker": False,
            "note": "",
            "patient": ["a", "b"],
        }
    )
    with pytest.warns(UserWarning, match="column") as said:
        shipped = runpy.run_path(str(release / "model/table.py"))["load"](release / "model").predict(rows)
    assert ["'age'" in str(said[0].message), "'ward'" in str(said[1].message)] == [True, True]
    rows.to_csv(tmp_path / "new.csv", index=False)
    words = ["predict", "--model", str(release), str(tmp_path / "new.csv"), "--keep", "ward"]
    code = f"import sys, mixmin.cli; mixmin.cli.main({words}); assert 'torch' not in sys.modules"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    found = list(csv.DictReader(printed.splitlines()))
    assert [(row["patient"], row["ward"]) for row in found] == [("a", "MICU"), ("b", "moon")]
    assert [float(row["septic"]) for row in found] == pytest.approx(np.ravel(shipped), abs=1e-5)


@pytest.mark.parametrize("name", ["additive", "mlp"])
def test_numpy_gives_what_torch_gives_with_trees_and_a_column_that_only_private_rows_have(tmp_path, name):
    private = {"columns": [*COLUMNS, *(["course"] if name == "additive" else [])]}
    config = write_run(tmp_path, model={"name": name}, private=private, pretrain={"steps": 5})
    public = stays(6000, 1).drop(columns="course").assign(site="one")
    public.assign(septic=(public["age"] > 55) ^ public["smoker"]).to_parquet(tmp_path / "public.parquet")
    folder = mixmin.run(config) / "model"
    model, rows = TableModel.load(folder, None), stays(300, 5)
    assert any(value.any() for key, value in model.state_dict().items() if key.endswith("num_trees"))
    expected = model(torch.tensor(cells(rows, model.columns))).sigmoid().detach()
    np.testing.assert_allclose(predict_rows(folder, rows), expected, atol=1e-5)


def test_columns_of_noise_are_screened_out(tmp_path, monkeypatch):
    rows, test = (
        own.join(pd.DataFrame(np.random.default_rng(len(own)).random((len(own), 60))).add_prefix("z"))
        for own in (stays(4000, 0), stays(500, 1))
    )
    columns = [*COLUMNS, *(f"z{at}" for at in range(60))]
    release = mixmin.run(
        config := mixmin.load_config(
            write_run(tmp_path, public={}), {"private.path": rows, "private.columns": columns}
        )
    )
    shuffled = test.assign(**{name: test[name].to_numpy()[::-1] for name in columns[4:]})
    first, second = (predict_rows(release / "model", own)[:, 0] for own in (test, shuffled))
    monkeypatch.setattr("mixmin.training.screening._FEWEST_GROUPS", math.inf)
    mixmin.run(config, rerun=True)
    third, fourth = (predict_rows(release / "model", own)[:, 0] for own in (test, shuffled))
    assert np.var(first - second) < 0.7 * np.var(third - fourth)


def test_init_guesses_no_label_that_it_is_unsure_of(tmp_path, capsys):
    stays(200, 0).to_csv(table := tmp_path / "rows.csv", index=False)
    assert main(["init", str(tmp_path / "a.yaml"), "--data", "table", "--from", str(table)]) == 0
    assert "--label" in capsys.readouterr().err
    with pytest.raises(mixmin.InputError, match="classes"):
        mixmin.load_config(tmp_path / "a.yaml")
    assert (
        main(
            [
                "init",
                str(tmp_path / "b.yaml"),
                "--data",
                "table",
                "--from",
                str(table),
                "--label",
                "course",
                "--positive",
                "grave",
            ]
        )
        == 0
    )
    assert mixmin.load_config(tmp_path / "b.yaml").private.classes == ("grave",)


@pytest.mark.parametrize(("unit", "ids"), [(None, "aa"), ("id", "ab"), ("id", "aa")])
def test_a_merged_cell_stays_within_a_private_unit(tmp_path, unit, ids):
    book = openpyxl.Workbook()
    for row in (["id", "age", "pulse", "ward"], [ids[0], 40, 80, "east"], [ids[1], None, 90], ["c", 50, 70]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "rows.xlsx")
    spec = Private(name="a", path=str(tmp_path / "rows.xlsx"), unit=unit)
    if unit and ids == "aa":
        assert len(read_table(spec, NUMBERS, None, labels=None)) == 3
    else:
        with pytest.raises(InputError, match="row 3: a merged cell covers"):
            read_table(spec, NUMBERS, None, labels=None)


@pytest.mark.parametrize("first", ["", '"A7",33,70,\n'])
def test_no_row_decides_whether_the_others_are_numbered(tmp_path, first):
    (tmp_path / "rows.csv").write_text(f'"id","age","pulse"\n{first}"101",40,80,\n"102",50,90,\n')
    with pytest.raises(InputError, match="a cell more than the header"):
        cells(tmp_path / "rows.csv")


def test_a_code_that_gets_its_zero_back_is_other_data():
    columns = [{"name": "icd", "categories": ["340", "0340"]}]
    before, after, reordered = (
        of_private(read_table(Data(path=pd.DataFrame({"icd": codes})), columns, None, labels=None))
        for codes in (["340", "340"], ["0340", "340"], ["340", "0340"])
    )
    assert changes(before, after, finished=True) == ["digest.private_codes"]
    assert not changes(after, reordered, finished=True)
