import math

import numpy as np
import pytest
from scipy import linalg, stats

import mixmin
from experiments.harness.bench import Bench, judge, model_of, seeded, varied
from experiments.harness.bench_tasks import FrozenTask, ReadOnceTask
from experiments.harness.datasets.xrays import TINY_MODEL, random_start
from experiments.harness.mixtures.gradient_subspace import subspace_distance
from experiments.harness.mixtures.methods import Mixtures
from experiments.harness.paired import difference
from mixmin.privacy.accounting import gaussian_epsilon
from mixmin.runs.run import open_run
from tests.tiny import configure, write_private, write_run


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path / "studies")


@pytest.fixture
def frozen(tmp_path, bench):
    config = configure(write_run(tmp_path), pretrain__method="head", finetune__sample_rate=1)
    return varied(config, random_start(bench, config, TINY_MODEL), {"proxies": {"kind": "probe"}}, seeded(0))


def outputs(run):
    return {"outputs": run.task.apply(model_of(run), run.test_records()).tolist()}


@pytest.mark.parametrize(("pretraining", "task"), [("head", FrozenTask), ("full", ReadOnceTask)])
def test_the_bench_gives_what_a_plain_run_gives(bench, frozen, pretraining, task):
    config = varied(frozen, {"pretrain.method": pretraining})
    with bench.open(config) as run:
        assert type(run.task) is task
    with open_run(config) as run:
        mixmin.run(config)
        plain = outputs(run)["outputs"]
    assert np.std(plain) > 1e-3
    np.testing.assert_allclose(bench.run(config, outputs)["outputs"], plain, atol=1e-5)


def test_a_run_that_failed_goes_on_and_one_on_other_data_starts_again(bench, frozen, tmp_path):
    calls = []

    def measure(run):
        calls.append(len(run.account.charges("finetune")))
        if len(calls) == 1:
            raise KeyboardInterrupt
        return judge(run)

    with pytest.raises(KeyboardInterrupt):
        bench.run(frozen, measure)
    first = bench.run(frozen, measure)
    assert (bench.run(frozen, measure), calls) == (first, [1, 1])
    write_private(tmp_path / "private.parquet", seed=2)
    assert Bench(bench.folder).run(frozen, measure)["score"] != first["score"]


@pytest.mark.parametrize(("method", "share"), [("uniform", 0.8), ("not_private", 0.8), ("search", 0.6)])
def test_a_baseline_finetunes_with_all_of_epsilon_on_the_units_that_it_has_not_spent(
    bench, frozen, method, share
):
    config = Mixtures(bench, num_candidates=2).configured(frozen, method)
    with bench.open(config) as run:
        (query,) = run.plan.queries
    mu = math.sqrt(query.mechanism.steps) / query.mechanism.noise_multiplier
    assert (query.interval.share, gaussian_epsilon(mu, 1e-5)) == pytest.approx((share, 1), abs=2e-3)


def test_subspace_distance_is_the_root_mean_square_sine_of_the_principal_angles():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 30, 50))
    tops = [np.linalg.svd(matrix)[2][:16].T for matrix in (ours, theirs)]
    expected = np.sqrt(np.mean(np.sin(linalg.subspace_angles(*tops)) ** 2))
    assert subspace_distance(ours, theirs) == pytest.approx(expected)
    assert subspace_distance(ours, 3 * ours[::-1]) == pytest.approx(0, abs=1e-6)


def test_a_paired_interval_is_that_of_the_t_test_and_skips_undefined_seeds():
    ours, theirs = np.random.default_rng(0).random((2, 6)).tolist()
    found = difference([*ours, None], [*theirs, 0.5])
    expected = stats.ttest_rel(ours, theirs).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected), abs=1e-4)
