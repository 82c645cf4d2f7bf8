"""The learner's study at its quick size."""

import json
from pathlib import Path

import pytest

from experiments.harness.datasets.fashion import DEBIAN_FOLDER, choose_sources, read_fashion
from experiments.studies import learner
from mixmin.errors import InputError

DATA = Path(__file__).parents[3] / "shared" / "data"


@pytest.mark.skipif(not DEBIAN_FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_quick_study_writes_its_figures(tmp_path):
    learner.main(
        ["--quick", "--out", str(tmp_path), "--xrays", str(DATA / "cxr"), "--text", str(DATA / "text")]
    )
    figures = json.loads((tmp_path / "learner.json").read_text())
    assert [row["units"] for row in figures["labels"]] == [30, 300, 30, 300]
    assert 0 < figures["labels"][-1]["adaptive"]["leftover"] < 0.5
    assert figures["slope_in_k"].keys() == {"adaptive", "published"}
    if not DATA.is_dir():
        pytest.skip(f"the X-rays and the mail need {DATA}")
    assert 0 < figures["xrays"][0]["adaptive"]["leftover"] < 1
    assert 0 < figures["text"][0]["adaptive"]["leftover"] < 0.5


def test_sources_are_distinct_and_never_a_target():
    sources = choose_sources(512, learner.TARGETS, seed=0)
    assert len(set(sources) - set(learner.TARGETS)) == 512
    assert choose_sources(14, learner.TARGETS, seed=0) == sources[:14]


def test_a_missing_data_set_says_where_to_get_it(tmp_path):
    with pytest.raises(InputError, match="dataset-fashion-mnist"):
        read_fashion("train", tmp_path)
