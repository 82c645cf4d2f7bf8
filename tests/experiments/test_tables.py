import json

import pytest

from experiments.claims import NOT_RUN
from experiments.harness.markdown import interval
from experiments.harness.results import as_json
from experiments.tables import PAGES, filled, read_studies


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_page_holds_what_the_results_files_hold(path):
    page = path.read_text(encoding="utf-8")
    assert filled(page, read_studies()) == page, "run `python -m experiments tables`"


def test_no_reported_figure_is_from_a_quick_run():
    assert not [name for name, results in read_studies().items() if results.get("quick")]


def test_a_figure_without_a_results_file_does_not_stay():
    assert (
        filled("a\n<!-- rare -->\n0.9\n<!-- end -->\nb", {})
        == f"a\n<!-- rare -->\n{NOT_RUN}\n<!-- end -->\nb"
    )


def test_an_interval_never_shows_minus_zero():
    assert interval({"value": -0.0001, "low": -0.0126, "high": 0.012}) == "+0.000 [−0.013, +0.012]"


def test_results_are_json_with_one_row_to_a_line():
    rows = [{"score": 0.5, "over_uniform": {"low": None}, "by_seed": [0.4, 0.6]}, {"score": None}]
    results = {"command": 'say "ε"', "empty": [], "part": {"rows": rows}}
    text = as_json(results)
    assert json.loads(text) == results
    assert [json.loads(line.rstrip(",")) for line in text.splitlines() if "score" in line] == rows
