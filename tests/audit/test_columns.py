import pytest

from audit import columns
from audit.options import Options
from experiments.harness.planted_bugs import COLUMNS_BY_RECORD, NO_THRESHOLD, planted


@pytest.mark.parametrize(
    ("bug", "caught"),
    [("none", []), (NO_THRESHOLD, ["a category of its own"]), (COLUMNS_BY_RECORD, ["a common category"])],
)
def test_the_columns_mechanism_passes_and_its_bugs_are_caught(bug, caught):
    with planted(bug):
        results = columns.play({"epsilon": 2, "delta": 1e-5, "steps": 2}, Options(runs=100), seed=0)
    assert [row["canary"] for row in results["rows"] if row["verdict"] == "violation"] == caught
