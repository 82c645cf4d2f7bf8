import os

import pytest

# Tests run side by side, and their tensors are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The commands set these, which in this process would be after transformers has read them.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@pytest.fixture(autouse=True, scope="session")
def _no_state_outside_the_tests(tmp_path_factory):
    """One public cache for all tests, and never the user's own ledger."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIXMIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MIXMIN_LEDGER", str(tmp_path_factory.mktemp("state") / "ledger.sqlite"))
        yield


@pytest.fixture(autouse=True)
def _own_ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXMIN_LEDGER", str(tmp_path / "ledger.sqlite"))


@pytest.fixture
def same_noise_whatever_the_sum(monkeypatch):
    """So that the difference of two noisy sums is that of the sums, which the grid would round."""
    from mixmin.privacy.mechanism import GaussianMechanism

    add_noise = GaussianMechanism.add_noise
    monkeypatch.setattr(
        GaussianMechanism, "add_noise", lambda self, total, *given: total + add_noise(self, 0 * total, *given)
    )
