"""The table of bug against verdict, seeded and at a small size."""

import pytest

from audit.options import Options
from audit.session import run_audit
from experiments.harness.planted_bugs import BUGS, planted

SIZES = {
    "weights": Options(runs=100, each_step=True, background=8),
    "finetune": Options(gradient_canaries=20_000, input_canaries=0, background=8),
    "pipeline": Options(runs=70),
}
# Among four equal sources no gradient is much longer than the clip norm, so clipping would hardly matter.
UNEVEN = {"corners/north": 1, "corners/south": 1}
BOTH_PARTITIONS = "a unit in both partitions"
TABLE = [(bug, game) for bug in BUGS if bug != BOTH_PARTITIONS for game in ("weights", "finetune")]


@pytest.mark.parametrize(("bug", "game"), [*TABLE, ("none", "pipeline"), (BOTH_PARTITIONS, "pipeline")])
def test_a_bug_is_caught_and_the_product_passes(image_file, configure, bug, game):
    with planted(bug):
        results, _ = run_audit(game, configure(image_file, mixture__prior=UNEVEN), SIZES[game])
    assert results["verdict"] == ("pass" if bug == "none" else "violation")
    assert all(row["control_is_caught"] for row in results["rows"])
    if game == "pipeline":
        caught = [row["canary"] for row in results["rows"] if row["verdict"] == "violation"]
        assert caught == ([] if bug == "none" else ["read by learn_weights and finetune"])
        assert max(row["gaussian_dp"] for row in results["rows"]) > 2


@pytest.mark.parametrize("bug", ["none", "clipping per record"])
def test_a_text_canary_is_a_whole_user(text_file, configure, bug):
    with planted(bug):
        results, _ = run_audit("weights", configure(text_file), SIZES["weights"])
    assert results["verdict"] == ("pass" if bug == "none" else "violation")
