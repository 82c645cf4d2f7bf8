import pytest

from tests import tiny
from tests.text import tiny as tiny_text

# At a larger ε a bug stands out in fewer runs, and a learner that expects few units takes few steps.
QUICK = {"privacy__epsilon": 4, "privacy__insecure_seed": 0, "private__num_units": 30, "proxies__steps": 5}


@pytest.fixture(scope="session")
def image_file(tmp_path_factory):
    """Under parallel composition each stage has the whole ε."""
    return tiny.write_run(tmp_path_factory.mktemp("images"), **tiny.IN_PARALLEL)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    return tiny_text.write_run(
        tmp_path_factory.mktemp("text"), **tiny.IN_PARALLEL, mixture={"rule": "adaptive"}
    )


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """A config with a run folder and a ledger of its own. Full batches need no numerical accountant."""
    # Drawing takes longer than a small audit. The command's tests look at the plot.
    monkeypatch.setattr("audit.session.draw_roc", lambda results, path: path.touch())

    def configured(path, **overrides):
        own = {"output": tmp_path / "run", "privacy__ledger": tmp_path / "ledger.sqlite"}
        steps = {"finetune__steps": 2, "finetune__sample_rate": 1}
        return tiny.configure(path, **QUICK | own | steps | overrides)

    return configured
