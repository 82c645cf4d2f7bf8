"""The metrics that may be published: the mechanisms, and their place in the ledger and the release."""

import csv
import json
import shutil

import numpy as np
import pytest

import mixmin
from mixmin import InputError, PrivacyRefusal
from mixmin.assessment import score
from mixmin.cli import main
from mixmin.evaluate import evaluate
from mixmin.evaluation.published import from_histograms, from_moments, public_edges
from mixmin.finetune import finetune
from mixmin.migration import read_metrics
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.ledger import Ledger
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.metrics import noisy_histograms, noisy_loss_moments
from tests.evaluation.cohorts import cohort, write_patients
from tests.second_accountant import epsilon_of_statement
from tests.tiny import configure

SILENT, UNIT_NOISE, KEY = GaussianMechanism(0, 1, 1), GaussianMechanism(1, 1, 1), SecretKey.insecure(0)


def releasing(path, **overrides):
    return configure(path, evaluation__release=True, evaluation__geometry=False, **overrides)


def read(path, name):
    return json.loads((path.parent / "run" / "release" / name).read_text())


def ledger_of(path):
    return Ledger(path.parent / "ledger.sqlite")


def stages(path):
    return [charge.stage for charge in ledger_of(path).charges("tiny")]


@pytest.mark.parametrize("num_classes", [1, 3, 14])
@pytest.mark.usefixtures("same_noise_whatever_the_sum")
def test_a_unit_moves_the_histograms_by_at_most_the_noises_unit(num_classes):
    """The distance is in standard deviations of the noise at a multiplier of 1, which is what ε rests on."""
    rng, edges = np.random.default_rng(0), np.tile([0.25, 0.5, 0.75], (num_classes, 1))
    others = cohort(rng, 20, np.ones(num_classes), most_records=3)
    without = noisy_histograms(others.outputs, others.labels, others.owners, edges, UNIT_NOISE, KEY)
    distances = []
    for size in (1, 1, 2, 50, 50) * 8:
        labels = rng.choice([-1, 0, 1], (rng.choice([1, size]), num_classes), p=rng.dirichlet([0.3] * 3))
        scores = rng.choice(
            [0.1, 0.6, 1e300, np.inf, np.nan], (size, num_classes), p=rng.dirichlet([0.2] * 5)
        )
        with_unit = noisy_histograms(
            np.vstack([scores, others.outputs]),
            np.vstack([np.broadcast_to(labels, scores.shape), others.labels]),
            np.concatenate([np.zeros(size, dtype=int), others.owners + 1]),
            edges,
            UNIT_NOISE,
            KEY,
        )
        distances.append(np.linalg.norm((with_unit.values - without.values) / without.deviation))
    assert max(distances) == pytest.approx(1)


@pytest.mark.usefixtures("same_noise_whatever_the_sum")
def test_a_unit_moves_the_moments_by_at_most_the_noises_unit():
    without = noisy_loss_moments(np.array([30.0]), np.array([10.0]), np.array([0]), UNIT_NOISE, KEY)
    distances = []
    for loss, tokens in [(0, 5), (-9, 1), (20, 5), (1e300, 1), (np.inf, 1), (np.nan, 1), (3, 0), (0, 0)]:
        losses, sizes = np.array([30.0, *[loss] * 50]), np.array([10.0, *[tokens] * 50])
        with_unit = noisy_loss_moments(losses, sizes, np.arange(51).clip(0, 1), UNIT_NOISE, KEY)
        distances.append(np.linalg.norm((with_unit.values - without.values) / without.deviation))
    assert np.max(distances) == pytest.approx(1)


def test_no_units_still_get_noise_of_the_stated_scale():
    nothing, edges = np.empty((0, 3)), np.tile(np.linspace(0, 1, 999), (3, 1))
    noisy = noisy_histograms(nothing, nothing, np.empty(0, dtype=int), edges, GaussianMechanism(4, 1, 1), KEY)
    assert noisy.values.std(axis=(0, 2)) == pytest.approx(4 * np.sqrt([5, 5 / 3]), rel=0.05)
    assert noisy.deviation[:, 0] == pytest.approx(4 * np.sqrt([5, 5 / 3]))
    assert from_histograms(noisy, edges, "abc")["macro_auroc"] is None


def test_a_macro_auroc_covers_every_class_and_comes_with_its_interval(tmp_path):
    scored = cohort(np.random.default_rng(0), 2000, (2, 0.5))
    edges = public_edges(scored.outputs[:500], 2000)

    def published(labels):
        noisy = noisy_histograms(scored.outputs, labels, scored.owners, edges, UNIT_NOISE, KEY)
        return from_histograms(noisy, edges, "ab")

    whole, part = published(scored.labels), published(scored.labels * np.array([1, 0], dtype=np.int8))
    assert part["classes"]["a"]["metrics"]["auroc"]["value"] > 0.8
    assert part["macro_auroc"] is part["metrics"]["auroc"]["value"] is part["macro_auroc_interval"] is None
    low, high = whole["macro_auroc_interval"]
    assert low < whole["macro_auroc"] < high < low + 0.1

    of_one_class = part["classes"]["a"]["metrics"]
    old = {"macro_auroc": of_one_class["auroc"]["value"], "metrics": of_one_class}
    old |= {key: part[key] for key in ("noise", "classes")}
    for stored, shown in ((old, part), (whole, whole)):
        (tmp_path / "metrics.json").write_text(json.dumps({"format": 1} | stored))
        assert read_metrics(tmp_path / "metrics.json") == {"format": 1} | shown


def test_a_perplexity_comes_with_its_interval():
    noisy = noisy_loss_moments(np.full(900, 3.0), np.ones(900), np.arange(900), UNIT_NOISE, KEY)
    low, high = from_moments(noisy, "perplexity", np.exp)["perplexity_interval"]
    assert low < np.exp(3) < high < 1.2 * low


def test_thresholds_do_what_they_say():
    scored = cohort(np.random.default_rng(0), 5000, (1.5,))
    edges = public_edges(scored.outputs[:500], 5000)
    noisy = noisy_histograms(scored.outputs, scored.labels, scored.owners, edges, SILENT, KEY)
    points = from_histograms(noisy, edges, "a")["classes"]["a"]["thresholds"]
    for point in points.values():
        flagged = scored.outputs >= point["threshold"]
        assert flagged[scored.labels == 1].mean() == pytest.approx(point["sensitivity"]["value"], abs=1e-3)
        assert (~flagged[scored.labels == 0]).mean() == pytest.approx(point["specificity"]["value"], abs=1e-3)
    assert 0.9 <= points["sensitive"]["sensitivity"]["value"] < 0.95
    assert 0.9 <= points["specific"]["specificity"]["value"] < 0.96
    assert points["balanced"]["threshold"] == pytest.approx(0.3, abs=0.08)


def test_releasing_later_costs_the_run_nothing_and_is_done_once(trained):
    total = ledger_of(trained).total("tiny")
    exact = evaluate(releasing(trained))
    first, stated = read(trained, "metrics.json"), read(trained, "privacy.json")
    assert first["macro_auroc"] == pytest.approx(exact["macro_auroc"], abs=0.35)
    assert [(one["name"], one["partition"]) for one in stated["mechanisms"]][-1] == ("test_metrics", "test")
    assert 0.97 < epsilon_of_statement(stated) <= stated["epsilon"] == 1
    assert ledger_of(trained).total("tiny").epsilon == pytest.approx(total.epsilon, abs=2e-3)
    assert "| AUROC, alpha |" in (trained.parent / "run/release/README.md").read_text()

    for config in (releasing(trained), configure(trained)):
        mixmin.run(config)
        evaluate(config)
    assert (read(trained, "metrics.json"), read(trained, "privacy.json")) == (first, stated)
    assert stages(trained) == ["learn_weights", "finetune", "test_metrics"]

    evaluate(releasing(trained), rerun=True)
    assert read(trained, "metrics.json")["classes"] != first["classes"]
    assert ledger_of(trained).total("tiny").epsilon > 1.4


def test_what_is_released_follows_from_the_noisy_sums_alone(trained, monkeypatch):
    def fixed(self, total, *_):
        return np.full_like(total, 50)

    monkeypatch.setattr(GaussianMechanism, "add_noise", fixed)
    evaluate(releasing(trained))
    first = read(trained, "metrics.json")
    monkeypatch.setattr("mixmin.evaluate.score", lambda *_: cohort(np.random.default_rng(0), 9, (1, 2)))
    evaluate(releasing(trained), rerun=True)
    assert read(trained, "metrics.json") == first


def test_respelt_ids_could_put_a_trained_on_unit_in_the_test_partition(trained):
    write_patients(trained.parent / "private.parquet", 600, prefix="patient-0")
    with pytest.raises(PrivacyRefusal, match="other ids"):
        evaluate(releasing(trained), rerun=True)
    with pytest.raises(PrivacyRefusal, match="has changed since finetune"):
        evaluate(trained)
    write_patients(trained.parent / "private.parquet", 600, seed=5)
    with pytest.raises(PrivacyRefusal, match="read other records"):
        evaluate(releasing(trained), rerun=True)
    assert "test_metrics" not in stages(trained)


def test_the_mechanism_is_charged_first_and_reads_only_test_units(trained, monkeypatch):
    seen = []

    def interrupted(self, total, clip_norm, key, step):
        seen.append((stages(trained), key.material))
        raise KeyboardInterrupt

    def scoring(run, model, records):
        assert set(records.ids) == set(run.partition(run.private_data.records, "test").ids)
        return score(run, model, records)

    monkeypatch.setattr(GaussianMechanism, "add_noise", interrupted)
    monkeypatch.setattr("mixmin.evaluate.score", scoring)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            evaluate(releasing(trained))
    assert seen == [(["learn_weights", "finetune", "test_metrics"], seen[0][1])] * 2
    assert not (trained.parent / "run/release/metrics.json").exists()


def test_a_new_model_withdraws_the_metrics_and_new_ones_need_rerun(trained):
    evaluate(releasing(trained))
    finetune(configure(trained), rerun=True)
    assert not (trained.parent / "run/release/metrics.json").exists()
    assert "Test metrics" not in (trained.parent / "run/release/README.md").read_text()
    with pytest.raises(PrivacyRefusal, match="changed: the model"):
        evaluate(releasing(trained))
    with pytest.raises(PrivacyRefusal, match="lifetime_epsilon"):
        evaluate(releasing(trained, privacy__lifetime_epsilon=1.2), rerun=True)
    assert stages(trained).count("test_metrics") == 1


def test_a_fixed_test_set_adds_up_in_the_ledger_and_must_be_apart_from_what_was_trained_on(trained):
    folder = trained.parent
    (folder / "ledger.sqlite").unlink()
    shutil.rmtree(folder / "run")
    write_patients(folder / "later.parquet", 100, seed=2, prefix="later-")
    config = releasing(trained, private__test__path=folder / "later.parquet", mixture__method="uniform")
    mixmin.run(config)
    totals = [ledger_of(trained).total("tiny").epsilon]
    for rerun in (False, True):
        evaluate(config, rerun=rerun)
        stated = read(trained, "privacy.json")
        assert stated["epsilon_spent"] <= stated["epsilon"] == 1
        totals.append(stated["all_runs"]["epsilon"])
    assert totals[0] <= 1 < 1.3 < totals[1] < totals[2] - 0.2

    write_patients(folder / "later.parquet", 90, seed=2, prefix="later-")
    with pytest.raises(PrivacyRefusal, match="changed: the test records"):
        evaluate(config)

    # The two sets are still disjoint, but the patients who were trained on are now the test set.
    write_patients(folder / "later.parquet", 100, seed=2)
    write_patients(folder / "private.parquet", 100, prefix="new-")
    with pytest.raises(PrivacyRefusal, match="may hold units that were trained on"):
        evaluate(config, rerun=True)


def test_predict_says_yes_or_no_by_the_released_thresholds(trained, tmp_path, capsys):
    arguments = ["predict", str(trained.parent / "public.parquet"), "--config", str(trained)]
    assert main([*arguments, "--threshold", "sensitive"]) == 2
    assert "evaluate --release" in capsys.readouterr().err
    assert main(["evaluate", "--config", str(trained), "--release", "--evaluation.sensitivity", "0.3"]) == 0
    assert "alpha: the threshold" in capsys.readouterr().out
    released = read(trained, "metrics.json")["classes"]["alpha"]["thresholds"]
    for flags, point in ([], "balanced"), (["--threshold", "sensitive"], "sensitive"):
        assert main([*arguments, *flags, "--out", str(tmp_path / "out.csv")]) == 0
        rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
        # The table has six digits, and a public record may lie on an edge.
        margins = {row["alpha flagged"]: [] for row in rows}
        for row in rows:
            margins[row["alpha flagged"]].append(float(row["alpha"]) - released[point]["threshold"])
        assert max(margins.get("no", [-1])) < 1e-6
        assert min(margins["yes"]) > -1e-6


def test_a_release_needs_test_units_and_rerun_needs_a_release(trained):
    with pytest.raises(InputError, match="no test units"):
        releasing(trained, split__test=0)
    with pytest.raises(InputError, match="needs --release"):
        evaluate(trained, rerun=True)
