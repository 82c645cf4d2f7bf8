import pytest

from audit import update
from audit.options import Options
from experiments.harness.planted_bugs import TRAINED_TWICE, planted


@pytest.mark.slow
@pytest.mark.parametrize("bug", ["none", TRAINED_TWICE])
def test_canaries_that_come_back_are_found_only_if_they_are_trained_on_again(bug):
    with planted(bug):
        results = update.play(
            {"epsilon": 1, "delta": 1e-5, "steps": 2}, Options(gradient_canaries=3000), seed=0
        )
    assert results["claimed_epsilon"] <= 1
    assert results["verdict"] == ("pass" if bug == "none" else "violation")
