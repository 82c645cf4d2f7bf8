import pytest

from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism


@pytest.fixture
def fixed_key(monkeypatch):
    monkeypatch.setattr(SecretKey, "generate", lambda: SecretKey.insecure(0))


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(GaussianMechanism, "add_noise", lambda self, total, *_: total)
