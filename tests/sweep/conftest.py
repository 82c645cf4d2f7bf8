import pytest

from mixmin.cli import main
from tests import tiny


@pytest.fixture(scope="session")
def write_run():
    """Only the head is trained, on a network so small that a candidate takes a fraction of a second."""

    def write(folder, **sections):
        quick = {
            "split": {"weights": 0.2, "validation": 0.25, "test": 0.1},
            "proxies": {"kind": "probe"},
            "pretrain": {"method": "head", "steps": 2, "batch_size": 16},
            "finetune": {"steps": 3, "sample_rate": 1, "learning_rate": 0.01},
        }
        private = {
            "name": "tiny",
            "path": "private.parquet",
            "classes": list(tiny.MEANING),
            "unit": "patient",
        }
        quick["private"] = private | {"num_units": 60}
        config = tiny.write_run(folder, **tiny.IN_PARALLEL | quick | sections)
        tiny.write_private(folder / "private.parquet", num_units=60)
        return config

    return write


@pytest.fixture
def config(tmp_path, write_run):
    return write_run(tmp_path)


@pytest.fixture
def sweep(config):
    return lambda *arguments: main(["sweep", "--config", str(config), *arguments])
