import pytest

import mixmin
from tests.text.tiny import SECRET, write_run


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """The config of a finished private run. Twenty users, and so some in each partition, share a secret."""
    planted = [{"user": f"user-{user}", "text": f"the code is {SECRET} " * 30} for user in range(20)]
    path = write_run(
        tmp_path_factory.mktemp("text"),
        planted,
        mixture={"clusters": 6},
        split={"weights": 0.5},
        compute={"physical_batch_size": 128, "cache": "public-cache"},
    )
    mixmin.run(path)
    return path


@pytest.fixture
def fresh(tmp_path):
    return write_run(tmp_path)
