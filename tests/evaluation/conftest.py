import shutil

import pytest

import mixmin
from tests import tiny
from tests.evaluation.cohorts import write_patients


@pytest.fixture(scope="package")
def _trained(tmp_path_factory):
    """A finished run with 300 test patients, whose table also has a sex and an age."""
    folder = tmp_path_factory.mktemp("trained")
    private = {"name": "tiny", "path": "private.parquet", "classes": list(tiny.MEANING), "unit": "patient"}
    path = tiny.write_run(
        folder,
        private=private | {"num_units": 600, "blank": "negative"},
        split={"test": 0.5},
        evaluation={"resamples": 200},
    )
    write_patients(folder / "private.parquet", 600)
    mixmin.run(path)
    return folder


@pytest.fixture
def trained(_trained, tmp_path):
    """The config of a copy of it, with its ledger."""
    return shutil.copytree(_trained, tmp_path / "copy") / "run.yaml"
