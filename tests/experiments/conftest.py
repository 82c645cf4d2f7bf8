import importlib
import json

import pytest

from tests.experiments import miniatures


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """One folder with the three X-ray tables and Fashion-MNIST's four files."""
    folder = tmp_path_factory.mktemp("miniatures")
    miniatures.write_xrays(folder)
    miniatures.write_fashion(folder)
    return folder


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("studies")


@pytest.fixture(scope="session")
def quick(data, work):
    """Run a study at its quick size, and read what it wrote."""

    def run(name, *more):
        folders = {"rare": ["--fashion"], "composition": ["--xrays", "--fashion"]}.get(name, ["--xrays"])
        options = ["--quick", "--work", work, "--out", work / "results", *more]
        options += [part for option in folders for part in (option, data)]
        importlib.import_module(f"experiments.studies.{name}").main(list(map(str, options)))
        assert "| --- |" in (work / "results" / f"{name}.md").read_text()
        assert (work / "results" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return json.loads((work / "results" / f"{name}.json").read_text())

    return run
