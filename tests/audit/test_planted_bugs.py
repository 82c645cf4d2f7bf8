"""The table of bug against verdict, seeded and at a small size."""

from dataclasses import replace

import pytest

from audit.options import Options
from audit.session import run_audit
from experiments.harness.planted_bugs import BUGS, planted
from mixmin.config.data import Public

pytestmark = pytest.mark.slow

SIZES = {
    "weights": Options(runs=100, each_step=True, background=8),
    "finetune": Options(gradient_canaries=20_000, input_canaries=0, background=8),
    "pipeline": Options(runs=70),
}
# Whole sets are judged by likelihoods, in several steps. Among equal sources no gradient would be much longer
# than the clip norm, and clipping would hardly matter.
WHOLE_SETS = {
    "right": {"aliases": {"north": "alpha", "south": "beta"}},
    "wrong": {"aliases": {"east": "alpha", "west": "beta"}},
}
ONE_NOISE = "the same noise in every step"
BOTH_PARTITIONS = "a unit in both partitions"
TABLE = [(bug, game) for bug in BUGS if bug != BOTH_PARTITIONS for game in ("weights", "finetune")]
TABLE.remove((ONE_NOISE, "weights"))  # The sum over the positives is one step.
TABLE.remove(("noise in floating point", "weights"))  # Both draw theirs in one place.


@pytest.mark.parametrize(("bug", "game"), [*TABLE, ("none", "pipeline"), (BOTH_PARTITIONS, "pipeline")])
def test_a_bug_is_caught_and_the_product_passes(image_file, configure, bug, game):
    # A head's sum is in double precision, as is one of many units, and the attack looks for no holes there.
    sizes = replace(SIZES[game], gradient_canaries=6000) if "floating" in bug else SIZES[game]
    single = {"finetune__method": "full", "finetune__sample_rate": 1, "finetune__steps": 1}
    single |= {"privacy__epsilon": 0.5, "finetune__clip_norm": 0.8}  # A deviation near 2ⁿ leaves few holes.
    with planted(bug):
        results, _ = run_audit(
            game,
            configure(image_file, **(single if "floating" in bug else {"finetune__steps": 3})),
            sizes,
        )
    assert results["verdict"] == ("pass" if bug == "none" else "violation")
    assert all(row["control_is_caught"] for row in results["rows"])
    if game == "pipeline":
        caught = [row["canary"] for row in results["rows"] if row["verdict"] == "violation"]
        assert caught == ([] if bug == "none" else ["read by learn_weights and finetune"])
        assert max(row["gaussian_dp"] for row in results["rows"]) > 2


@pytest.mark.parametrize("bug", ["none", "no clipping", ONE_NOISE])
def test_the_same_for_the_descent_on_likelihoods(image_file, configure, bug):
    public = {
        name: own | {"path": str(image_file.parent / "public.parquet")} for name, own in WHOLE_SETS.items()
    }
    config = configure(image_file, mixture__prior={"right": 1})
    config = config.model_copy(update={"public": {name: Public(**own) for name, own in public.items()}})
    with planted(bug):
        results, _ = run_audit("weights", config, SIZES["weights"])
    assert results["verdict"] == ("pass" if bug == "none" else "violation")


@pytest.mark.parametrize("game", ["weights", "finetune"])
@pytest.mark.parametrize("bug", ["none", "no clipping"])
def test_the_same_under_sequential_composition(image_file, configure, bug, game):
    config = configure(image_file, privacy__composition="sequential", split__weights="auto")
    with planted(bug):
        results, _ = run_audit(game, config, SIZES[game])
    assert results["verdict"] == ("pass" if bug == "none" else "violation")
    assert results["accounted_epsilon"] < results["claimed_epsilon"]


@pytest.mark.parametrize("rule", ["adaptive", "tokens"])
@pytest.mark.parametrize("bug", ["none", "clipping per record"])
def test_a_text_canary_is_a_whole_user(text_file, configure, bug, rule):
    with planted(bug):
        results, _ = run_audit("weights", configure(text_file, mixture__rule=rule), SIZES["weights"])
    assert results["verdict"] == ("pass" if bug == "none" else "violation")
