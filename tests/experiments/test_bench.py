import math

import numpy as np
import pytest
from scipy import stats

from experiments.harness.bench import Bench, model_of, seeded, varied
from experiments.harness.mixtures.methods import Mixtures
from experiments.harness.paired import difference
from mixmin.privacy.accounting import gaussian_epsilon
from tests.tiny import configure, write_private, write_run


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path / "studies")


@pytest.fixture
def config(tmp_path):
    quick = {"proxies": {"kind": "probe"}, "finetune.sample_rate": 1}
    return varied(configure(write_run(tmp_path)), quick, seeded(0))


def judge(run):
    return {"score": run.task.apply(model_of(run), run.test_records()).mean()}


def test_a_run_that_failed_goes_on_and_one_on_other_data_starts_again(bench, config, tmp_path):
    calls = []

    def measure(run):
        calls.append(len(run.account.charges("finetune")))
        if len(calls) == 1:
            raise KeyboardInterrupt
        return judge(run)

    with pytest.raises(KeyboardInterrupt):
        bench.run(config, measure)
    first = bench.run(config, measure)
    assert (bench.run(config, measure), calls) == (first, [1, 1])
    write_private(tmp_path / "private.parquet", seed=2)
    assert Bench(bench.folder).run(config, measure)["score"] != first["score"]


@pytest.mark.parametrize(("method", "share"), [("uniform", 0.8), ("not_private", 0.8), ("search", 0.6)])
def test_a_baseline_finetunes_with_all_of_epsilon_on_the_units_that_it_has_not_spent(
    bench, config, method, share
):
    config = Mixtures(bench, num_candidates=2).configured(varied(config, {"split.weights": 0.2}), method)
    with bench.open(config) as run:
        (query,) = run.plan.queries
    mu = math.sqrt(query.mechanism.steps) / query.mechanism.noise_multiplier
    assert (query.interval.share, gaussian_epsilon(mu, 1e-5)) == pytest.approx((share, 1), abs=2e-3)


def test_a_paired_interval_is_that_of_the_t_test_and_skips_undefined_seeds():
    ours, theirs = np.random.default_rng(0).random((2, 6)).tolist()
    found = difference([*ours, None], [*theirs, 0.5])
    expected = stats.ttest_rel(ours, theirs).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected), abs=1e-4)
