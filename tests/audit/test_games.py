from dataclasses import replace

import numpy as np
import pytest
import torch

from audit import finetune
from audit.gradient_canaries import GradientCanaries
from audit.input_canaries import input_canaries
from audit.learner_runs import Cast, run_learner
from audit.options import Options
from audit.session import run_audit
from audit.setting import Setting
from audit.weights import LARGEST, NATURAL, WORST_CASE, Scored, choose_canaries
from mixmin.data.labels import POSITIVE
from mixmin.privacy.plan import FINETUNE, LEARN_WEIGHTS
from mixmin.privacy.trade_off import trade_off
from mixmin.runs.planning import plan_of
from mixmin.runs.run import open_run
from mixmin.runs.training import finetune_model
from mixmin.training.steps import Audit

pytestmark = pytest.mark.slow


@pytest.fixture(params=["image_file", "text_file"])
def setting(request, configure):
    with open_run(configure(request.getfixturevalue(request.param))) as run:
        yield Setting.of(run)


def cast_of(setting):
    scored = Scored.of(setting, 10)
    canaries = choose_canaries(setting, scored)
    units = [*scored.background, *(canaries[name] for name in (NATURAL, LARGEST, WORST_CASE))]
    ids, task = setting.ids_in(LEARN_WEIGHTS, len(units)), setting.run.task
    return Cast(ids, units, 3, scored.prior, task.likelihood, reference=task.reference)


def test_the_crafted_canary_uses_the_whole_clip_norm_and_no_canary_more(setting):
    cast = cast_of(setting)
    run = run_learner(setting, cast, np.ones(3, dtype=bool), "test", noisy=True)
    natural, largest, crafted = np.mean(
        [np.square(step).sum(axis=(0, 2)) for step in run.contributions(cast)], axis=0
    )[-3:]
    assert max(natural, largest) <= 1 + 1e-9
    assert 0.9 < crafted <= 1 + 1e-9


def test_the_attacker_follows_the_learner_exactly(setting):
    cast, included = cast_of(setting), np.array([True, False, True])
    run = run_learner(setting, cast, included, "test", noisy=False)
    for released, added in zip(run.noisy_sums, run.contributions(cast), strict=True):
        assert released == pytest.approx(added[:, cast.presence(included)].sum(axis=1), abs=1e-12)


def test_a_canarys_own_coin_does_not_reach_its_features(setting):
    cast = cast_of(setting)
    run = run_learner(setting, cast, np.zeros(3, dtype=bool), "test", noisy=True)
    told_absent = run.step_features(cast, cast.presence(np.zeros(3, dtype=bool)))
    for canary, included in enumerate(np.eye(3, dtype=bool)):
        told_present = run.step_features(cast, cast.presence(included))
        assert told_present[canary] == pytest.approx(told_absent[canary], rel=1e-6, abs=0)


def test_gradient_canaries_are_clipped_and_leave_the_models_gradient_as_it_was(setting):
    run, sums = setting.run, {}
    run.config = run.config.model_copy(update={"finetune": run.config.finetune.filled({"steps": 1})})
    background, *_ = setting.divide(FINETUNE, 5)
    canaries = GradientCanaries(setting, setting.ids_in(FINETUNE, 4), num_records=3)
    canaries.start(np.array([True, False, False, True]))
    for name, audit in {"plain": Audit(), "canaries": canaries.audit}.items():
        finetune_model(
            run,
            *finetune._start(run),
            background,
            setting.budget(FINETUNE, noisy=False),
            audit=replace(audit, observer=lambda step, total, name=name: sums.update({(name, step): total})),
        )
    if run.config.task == "causal_lm":
        own, slots = sums["canaries", 0][:-4], sums["canaries", 0][-4:]
    else:
        both = sums["canaries", 0].view(len(run.config.private.classes) + 3, -1)
        own, slots = both[:-3, :-3], both[-3:, -3:].flatten()[:4]
    assert slots.tolist() == pytest.approx([1, 0, 0, 1], abs=1e-3)
    torch.testing.assert_close(own.flatten(), sums["plain", 0], atol=1e-4, rtol=1e-3)


def test_a_repeated_secret_is_found_in_the_final_model_without_noise(text_file, configure):
    config = configure(text_file, model__max_length=64, finetune__steps=15, finetune__learning_rate=0.02)
    results, _ = run_audit("finetune", config, Options(gradient_canaries=0, input_canaries=60, background=5))
    (row,) = results["rows"]
    assert (row["canary"], row["view"], row["verdict"]) == ("repeated secret", "final model", "pass")
    assert row["bound"] < row["without_noise"] <= row["ceiling"]
    assert row["without_noise"] > 1


@pytest.mark.parametrize("task", ["multilabel", "multiclass"])
def test_an_image_canary_has_only_wrong_labels(image_file, configure, task):
    with open_run(configure(image_file)) as run:
        spare = run.private_data.records
        spare = spare.select(spare.labels.sum(axis=1) == 1)
        setting = Setting.of(replace(run, config=run.config.model_copy(update={"task": task})))
        canaries = input_canaries(setting, setting.ids_in(FINETUNE, 20), spare)
    true = spare.labels[np.isin(spare.rows, canaries.records.rows)]
    assert ((canaries.records.labels == POSITIVE) != (true == POSITIVE)).all()
    assert setting.reads(FINETUNE, canaries.records.ids).all()
    assert (canaries.losses(0.1 + 0.8 * true) > canaries.losses(0.9 - 0.8 * true)).all()


def test_gradient_canaries_find_1_of_a_true_4_under_subsampling(image_file, configure):
    config = configure(image_file, finetune__steps=12, finetune__sample_rate=0.5)
    results, _ = run_audit(
        "finetune", config, Options(gradient_canaries=4000, input_canaries=0, background=5)
    )
    assert (results["verdict"], results["gaussian_dp_is_a_bound"]) == ("pass", False)
    assert 1 < results["rows"][0]["bound"] < 4


def test_finetuning_is_audited_with_augmentation_a_count_and_a_refit(image_file, configure):
    settings = {
        "method": "full",
        "refit_share": 0.5,
        "refit_steps": 2,
        "augmentation": "jitter",
    }
    config = configure(
        image_file, private__num_units=None, **{f"finetune__{key}": value for key, value in settings.items()}
    )
    results, _ = run_audit(
        "finetune", config, Options(gradient_canaries=300, input_canaries=20, background=5)
    )
    assert results["verdict"] == "pass"
    assert [row["canary"] for row in results["rows"]] == ["gradient", "low bits", "mislabelled image"]
    assert results["rows"][0]["without_noise"] == results["rows"][0]["ceiling"] > 3


@pytest.mark.parametrize(
    ("settings", "readers"),
    [
        ({"privacy__composition": "sequential"}, "learn_weights and finetune"),
        ({"mixture__method": "uniform"}, "finetune"),
    ],
)
def test_the_pipeline_game_follows_the_plan(image_file, configure, settings, readers):
    results, _ = run_audit("pipeline", configure(image_file, **settings), Options(runs=20))
    assert [(row["canary"], row["verdict"]) for row in results["rows"]] == [(f"read by {readers}", "pass")]
    assert results["accounted_epsilon"] == pytest.approx(4, rel=0.01)
    assert results["rows"][0]["gaussian_dp"] > 0


def test_no_simultaneous_lower_bound_lies_above_the_stated_curve(configure, image_file):
    config = configure(image_file, finetune__sample_rate=0.5)
    results, _ = run_audit("weights", config, Options(runs=100, background=10, each_step=True))
    points = [row["point"] for row in results["rows"]]
    curve = trade_off(plan_of(config).queries)
    assert all(point["tpr"] <= curve.tpr(point["fpr"]) for point in points)
    assert any(point["tpr"] > point["fpr"] for point in points)
    assert results["allowed_roc"] == pytest.approx(curve.tpr(results["false_positive_rates"]), abs=1e-3)
