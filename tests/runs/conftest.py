import shutil

import pytest

import mixmin
from mixmin.privacy.ledger import Ledger
from tests.tiny import write_run


@pytest.fixture(scope="session")
def _finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    mixmin.run(write_run(folder))
    return folder


@pytest.fixture
def finished(_finished, tmp_path):
    """The config of a finished private run, moved with its data and its ledger."""
    shutil.copytree(_finished, tmp_path, dirs_exist_ok=True)
    return tmp_path / "run.yaml"


@pytest.fixture
def fresh(tmp_path):
    return write_run(tmp_path)


@pytest.fixture
def charges(tmp_path):
    return lambda: Ledger(tmp_path / "ledger.sqlite").charges("tiny")
