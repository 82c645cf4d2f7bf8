"""Two hospitals have the same labels, and pictures of their own. Only the pictures say who resembles whom."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mixmin.learn_weights import learn_weights
from mixmin.mixture import exact_optimum
from mixmin.runs.run import open_run
from mixmin.tasks.supervised.input_shift import DomainSample
from tests import tiny

SHARE_OF_DIM = 0.75


def visits(hospitals, seed):
    """The label is a coin's toss, so that no proxy knows it better than another."""
    rng = np.random.default_rng(seed)
    images = [rng.integers(0, 80, (8, 8)) + 150 * (name == "bright") for name in hospitals]
    labels = rng.choice(["alpha", "healthy"], len(images)).tolist()
    return pa.table({"image": list(map(tiny.png, images)), "labels": labels, "hospital": list(hospitals)})


@pytest.fixture
def hospitals(tmp_path, write_run):
    private = {"name": "tiny", "path": "private.parquet", "classes": ["alpha"], "num_units": 600}
    public = {"both": {"path": "public.parquet", "split_by": "hospital"}}
    config = write_run(tmp_path, task="binary", private=private, public=public)
    pq.write_table(visits(["dim"] * 450 + ["bright"] * 150, 1), tmp_path / "private.parquet")
    pq.write_table(visits(["dim"] * 60 + ["bright"] * 400, 2), tmp_path / "public.parquet")
    return config


def scores(config, **changes):
    with open_run(tiny.configure(config, **changes)) as run:
        return run.task.score(run.private_data.records)[:]


# A network is calibrated on a fifth of the images, and from 12 dim ones Platt's method never gets certain.
@pytest.mark.parametrize(("kind", "error"), [("probe", 0.03), ("network", 0.08)])
def test_the_optimum_is_the_true_share_although_the_domains_differ_in_size(hospitals, kind, error):
    proxies = {"kind": kind} | ({"steps": 15, "args": {"width": 2}} if kind == "network" else {})
    alone, both = (scores(hospitals, mixture__input_shift=on, proxies=proxies) for on in (False, True))
    np.testing.assert_allclose(np.exp(both - alone).sum(axis=2), 1)
    assert exact_optimum(both)[0, 1] == pytest.approx(SHARE_OF_DIM, abs=error)


def test_the_private_learner_finds_it_too(hospitals):
    changes = {"privacy__composition": "sequential", "split": {"weights": 0.5}, "privacy__insecure_seed": 0}
    weights = learn_weights(tiny.configure(hospitals, mixture__input_shift=True, **changes))
    assert weights["alpha"]["both/dim"] == pytest.approx(SHARE_OF_DIM, abs=0.1)


def test_domains_that_look_alike_are_equally_likely_whatever_their_sizes(hospitals):
    table = visits(["dim"] * 460, 2).set_column(2, "hospital", pa.array(["small"] * 60 + ["large"] * 400))
    pq.write_table(table, hospitals.parent / "public.parquet")
    alone, both = (scores(hospitals, mixture__input_shift=on)[:450] for on in (False, True))
    assert np.exp(both - alone)[:, 0, 0].mean() == pytest.approx(0.5, abs=0.05)


def test_with_one_domain_it_changes_nothing(config):
    np.testing.assert_array_equal(*(scores(config, mixture__input_shift=on) for on in (False, True)))


def test_a_sample_gives_its_rows_in_the_order_asked_for():
    sample = DomainSample(
        [np.arange(5), 10 + np.arange(5)], np.array([0, 0, 1, 1]), np.array([4, 1, 0, 3]), None
    )
    assert sample[np.array([3, 0, 2, 1, 0])].tolist() == [13, 4, 10, 1, 4]
