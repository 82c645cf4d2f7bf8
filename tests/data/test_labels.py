from pathlib import Path

import pytest

from mixmin.config.data import Private, Public
from mixmin.data.images.records import read_images
from mixmin.data.labels import LabelReader
from mixmin.data.scores import read_scores
from mixmin.data.tables.row import Row
from mixmin.errors import InputError
from mixmin.tasks.supervised import sources as sources_module
from mixmin.tasks.supervised.sources import label_sources
from tests.data.samples import GREY, write, write_pictures

CLASSES = ("Mass", "Pleural_Thickening")


def reader(cells, classes=CLASSES, exclusive=False, **keys):
    labels = LabelReader(Private(name="test", path="table", classes=classes, **keys), classes, exclusive)
    for number, cell in enumerate(cells, start=1):
        labels.add(Row(cell if isinstance(cell, dict) else {"labels": cell}, f"row {number}", Path()))
    return labels


@pytest.mark.parametrize(
    ("cell", "meant"),
    [
        ("Mass|Pleural_Thickening", [1, 1]),
        (" MASS | pleural thickening", [1, 1]),
        ("Mass, Pleural_Thickening", [1, 1]),
        ("Ｍａｓｓ.", [1, 0]),
        ("Mass;Hernia", [1, 0]),
        ("['Mass', 'Pleural_Thickening']", [1, 1]),
        (["Pleural_Thickening"], [0, 1]),
        ("No Finding", [0, 0]),
        ([], [0, 0]),
        (None, [-1, -1]),
        ("N/A", [-1, -1]),
        ("unknown", [-1, -1]),
        ("Tumour/Solid/Mass", [1, 0]),
        ("Mass + Pleural_Thickening", [1, 1]),
        ("Hernia|Mass/Pleural_Thickening", [1, 1]),
        ("Mass|unknown", [1, -1]),
        ("Mass?", [-1, 0]),
    ],
)
def test_names_in_a_cell(cell, meant):
    assert reader([cell]).matrix(CLASSES).tolist() == [meant]


def test_a_slash_inside_a_declared_name_stays():
    classes = ("Nodule/Mass", "Mass")
    assert reader(["Nodule/Mass"], classes).matrix(classes).tolist() == [[1, 0]]


UNKNOWNS = [
    "<NA>",
    "\\N",
    "NULL",
    "#N/A",
    "NaT",
    ".",
    ".a",
    "None",
    "-",
    "??",
    "UNK",
    "Not Reported",
    "pending",
]


@pytest.mark.parametrize("cell", [*UNKNOWNS, "-1", -1.0, "-999", [None], "['unknown']"])
def test_no_spelling_of_unknown_is_a_negative(cell):
    assert reader([cell]).matrix(CLASSES).tolist() == [[-1, -1]]


@pytest.mark.parametrize("cell", ["<NA>", "\\N", "None", "Unknown", "not assessed"])
def test_nor_is_it_in_a_column_of_flags(cell):
    assert reader([{"Mass": cell}], labels=["Mass"]).matrix(("Mass",)).tolist() == [[-1]]
    assert reader([cell], ("Mass",)).matrix(("Mass",)).tolist() == [[-1]]


def doubts(cells, classes=CLASSES, **keys):
    return "\n".join(reader(cells, classes, **keys).doubts(classes))


def test_none_may_be_declared_to_mean_no_finding():
    assert "the label is missing" in doubts([*CLASSES, "None"])
    assert not doubts([*CLASSES, "None"], aliases={"None": "Normal"})
    assert reader(["None"], aliases={"None": "Normal"}).matrix(CLASSES).tolist() == [[0, 0]]


@pytest.mark.parametrize("cell", [1, "2.0", "3|7", [0, 1], "TRUE", "yes"])
def test_a_code_among_names_is_refused(cell):
    with pytest.raises(InputError, match=r"row 1.*is a code.*aliases"):
        reader([cell])


def test_aliases_give_codes_their_meaning():
    assert reader([1, 0], aliases={"1": "Mass"}).matrix(CLASSES).tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize(("ours", "other"), [("negative", "positive"), ("no", "yes"), ("false", "true")])
def test_the_class_to_predict_may_be_the_negative_word(ours, other):
    assert reader([ours, other], (ours,)).matrix((ours,)).tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("keys", "meant"),
    [
        ({}, [-1, -1, -1]),
        ({"uncertain": "positive"}, [1, -1, -1]),
        ({"uncertain": "negative", "blank": "negative"}, [0, 0, -1]),
    ],
)
def test_policies_for_uncertain_and_blank(keys, meant):
    labels = reader([{"Mass": "-1.0"}, {"Mass": ""}, {"Mass": "?"}], labels=["Mass"], **keys)
    assert labels.matrix(("Mass",))[:, 0].tolist() == meant


def test_a_binary_task_takes_a_column_of_flags_by_any_name():
    assert reader([1, "0", "TRUE", "no", "mass"], ("Mass",)).matrix(("Mass",))[:, 0].tolist() == [
        1,
        0,
        1,
        0,
        1,
    ]
    with pytest.raises(InputError, match=r"row 2.*'2' is not 0, 1"):
        reader([1, 2], ("Mass",))
    assert reader([1, 3, 0], ("3",)).matrix(("3",))[:, 0].tolist() == [0, 1, 0]


def test_an_empty_cell_is_not_silently_negative(caplog):
    assert reader([""], exclusive=True).matrix(CLASSES).tolist() == [[-1, -1]]
    assert not doubts([*CLASSES, ""], blank="negative")
    assert not doubts([*CLASSES, ""], exclusive=True)
    assert not doubts([*CLASSES, [], "[]", "pending"])
    assert "empty label cell" not in caplog.text
    assert not doubts([*CLASSES, ""])
    assert "empty label cell is read as negative" in caplog.text
    assert "row 3: the label is missing" in doubts([*CLASSES, None])
    assert "row 2: the label is missing" in doubts(["Mass", ""], ("Mass",))


def test_a_class_beside_an_unknown_separator_is_a_doubt():
    found = doubts([*CLASSES, "Hernia:Mass", "Massive"])
    assert "'Hernia:Mass' is not read as 'Mass'" in found
    assert "Massive" not in found


def test_a_spreadsheets_error_is_no_label():
    with pytest.raises(InputError, match=r"row 1.*#REF!"):
        reader(["#REF!"])


def test_aliases_may_join_columns():
    rows = [{"a": 1, "b": 0}, {"a": 0, "b": ""}, {"a": 0, "b": 0}]
    labels = reader(rows, labels=["a", "b"], aliases={"a": "Mass", "b": "Mass"})
    assert labels.matrix(("Mass",))[:, 0].tolist() == [1, -1, 0]


def test_an_absent_class_and_a_near_miss_are_doubts_until_an_alias_settles_them():
    cells = ["Mass", "Pleural_Thikening"]
    assert "no row has the class 'Pleural_Thickening'" in doubts(cells)
    assert "'Pleural_Thikening' is not read as 'Pleural_Thickening'" in doubts(cells)
    assert "'Mass'" not in doubts(cells)
    assert not doubts(cells, aliases={cells[1]: CLASSES[1]})
    assert not doubts(cells, aliases={cells[1]: cells[1], CLASSES[1]: CLASSES[1]})


@pytest.mark.parametrize(
    ("cells", "classes", "keys"),
    [
        (["Mass"], CLASSES, {}),
        ([0, 0], ("Mass",), {}),
        (["Mass", "No Finding"], ("Mass", "Hernia"), {"preset": "nih", "labels": "labels"}),
    ],
)
def test_a_class_that_is_only_rare_is_warned_of(cells, classes, keys, caplog):
    assert not doubts(cells, classes, **keys)
    assert "no row has the class" in caplog.text


@pytest.mark.parametrize("cells", [("abnormal", "normal"), ("septic", "not septic"), ("stage 1", "stage 2")])
def test_a_class_and_its_opposite_are_no_near_miss(cells):
    assert not doubts(cells, cells[:1])


@pytest.mark.parametrize(
    ("cell", "cause"), [("Mas", "did you mean 'Mass'"), ("Mass|Pleural_Thickening", "one class")]
)
def test_a_multiclass_row_has_one_declared_class(cell, cause):
    with pytest.raises(InputError, match=f"row 1.*{cause}"):
        reader([cell], exclusive=True)


@pytest.fixture
def sources(tmp_path, cache):
    write_pictures(tmp_path, ["a.png", "b.png", "c.png"])
    table = write(
        tmp_path / "a.csv", "image,labels,site\na.png,Mass,north\nb.png,Hernia,North\nc.png,Mass,south"
    )

    def sources(split_by):
        spec = Public(path=str(table), split_by=split_by)
        records = read_images(spec, GREY, cache, labels=LabelReader(spec, ("Mass",)), keep=["site"])
        return label_sources({"set": (spec, records)}, ("Mass",), exclusive=False).sources

    return sources


@pytest.mark.parametrize(
    ("split_by", "names", "sizes"),
    [
        (None, ("set",), [3]),
        ("labels", ("set/Hernia", "set/Mass"), [3]),
        ("site", ("set/north", "set/south"), [2, 1]),
    ],
)
def test_sources_are_a_set_its_labels_or_a_column(sources, split_by, names, sizes):
    found = sources(split_by)
    assert (found.names, found.domain_sizes.tolist()) == (names, sizes)


def test_the_limit_on_sources(sources, monkeypatch):
    monkeypatch.setattr(sources_module, "MAX_SOURCES", 1)
    with pytest.raises(InputError, match="more than 1 sources"):
        sources("site")


def test_scores_with_decimal_commas(tmp_path, cache):
    records, sources = read_scores(
        write(tmp_path / "a.csv", "Scores\nuser;web;law\n007;-1,5;-2\n7;-3;-inf"), "user", cache
    )
    assert (records.ids.tolist(), sources.names) == (["007", "7"], ("web", "law"))
    assert records.store[:, 0].tolist() == [[-1.5, -2], [-3, float("-inf")]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a,-1,", "some scores are empty"),
        ("a,-1,low", "not a number"),
        ("Total,-1,-2", "row of totals"),
        ("a,-1,inf", "cannot be"),
    ],
)
def test_faulty_scores(tmp_path, cache, row, cause):
    with pytest.raises(InputError, match=cause):
        read_scores(write(tmp_path / "a.csv", f"user,web,law\n{row}"), "user", cache)
