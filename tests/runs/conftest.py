import shutil

import pytest

import mixmin
from mixmin.privacy.ledger import Ledger
from tests.tiny import IN_PARALLEL, write_run


@pytest.fixture
def _sections(request):
    return IN_PARALLEL if request.node.get_closest_marker("in_parallel") else {}


@pytest.fixture(scope="session")
def _finished():
    return {}


@pytest.fixture
def finished(_finished, _sections, tmp_path, tmp_path_factory):
    """The config of a finished private run, moved with its data and its ledger."""
    if (kind := bool(_sections)) not in _finished:
        mixmin.run(write_run(folder := tmp_path_factory.mktemp("finished"), **_sections))
        _finished[kind] = folder
    shutil.copytree(_finished[kind], tmp_path, dirs_exist_ok=True)
    return tmp_path / "run.yaml"


@pytest.fixture
def fresh(_sections, tmp_path):
    return write_run(tmp_path, **_sections)


@pytest.fixture
def charges(tmp_path):
    return lambda: Ledger(tmp_path / "ledger.sqlite").charges("tiny")
