"""The audits of `DPSGD` and `PrivateTrainer` pass the product and catch planted bugs, seeded and small."""

import pytest

from audit.cli import main
from audit.options import Options
from audit.own_loop import play
from experiments.harness.planted_bugs import planted
from mixmin.privacy.keys import SecretKey

pytestmark = pytest.mark.slow

BUDGET = {"epsilon": 4, "delta": 1e-5, "steps": 2, "sample_rate": 1}
STARK = ["none", "no clipping", "clipping per record", "the same noise in every step"]


@pytest.fixture(autouse=True)
def _fixed_key(monkeypatch):
    monkeypatch.setattr(SecretKey, "generate", lambda: SecretKey.insecure(0))


@pytest.mark.parametrize(
    ("game", "bug", "canaries"),
    [
        *[("loop", bug, 20_000) for bug in (*STARK, "half the noise")],
        *[("trainer", bug, 1000) for bug in STARK],
    ],
)
def test_a_bug_is_caught_and_the_product_passes(game, bug, canaries):
    with planted(bug):
        results = play(game, BUDGET, Options(gradient_canaries=canaries), seed=0)
    assert results["verdict"] == ("pass" if bug == "none" else "violation")
    assert results["rows"][0]["control_is_caught"]


def test_the_command_needs_no_config_and_leaves_the_ledger_alone(tmp_path, capsys):
    arguments = ["loop", "--gradient-canaries", "500", "--sample-rate", "1", "--steps", "2"]
    with planted("no clipping"):
        assert main(arguments) == 3
    assert "VIOLATION" in capsys.readouterr().out
    assert not (tmp_path / "ledger.sqlite").exists()
    assert main([*arguments, "--epsilon", "inf"]) == main([*arguments, "--gradient-canaries", "0"]) == 2
