"""What a release says of itself is true."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, SelfComposedDpEvent
from dp_accounting.pld import PLDAccountant

import mixmin
from mixmin.evaluate import evaluate
from mixmin.finetune import finetune
from mixmin.learn_weights import learn_weights
from mixmin.pretrain import pretrain
from tests.hub import Hub
from tests.runs.test_lineage import starting_at, stated
from tests.tiny import configure, pictures

pytestmark = pytest.mark.slow


def card(release):
    return (release / "README.md").read_text(encoding="utf-8")


def with_unit(config, name):
    table = pq.read_table(path := config.parent / "private.parquet")
    pq.write_table(table.rename_columns({"patient": name}), path)
    return configure(config, private__unit=name)


@pytest.mark.in_parallel
def test_the_attack_figures_are_those_of_a_second_accountant(finished):
    statement, advantages = stated(release := finished.parent / "run/release"), []
    for one in statement["mechanisms"]:
        step = PoissonSampledDpEvent(one["sample_rate"], GaussianDpEvent(one["noise_multiplier"]))
        advantages.append(PLDAccountant().compose(SelfComposedDpEvent(step, one["steps"])).get_delta(0))
    assert statement["attack"]["accuracy"] == pytest.approx((1 + max(advantages)) / 2, abs=0.002)
    # Φ(Φ⁻¹(0.01) + μ) for the μ = 0.268 of ε = 1 and δ = 1e-5.
    assert statement["attack"]["tpr_at_1pct_fpr"] == pytest.approx(0.0198, abs=0.002)
    assert "right at most 55.4% of the time" in card(release)


def test_a_unit_column_named_record_is_not_taken_for_no_unit(fresh):
    release = mixmin.run(with_unit(fresh, "record"))
    assert stated(release)["neighbours"] == "adding or removing all records with one value of record"
    with pytest.raises(mixmin.PrivacyRefusal, match="the column 'record'"):
        mixmin.run(configure(fresh, output=fresh.parent / "next", private__unit=None))


def test_the_name_of_the_unit_stays_text(fresh):
    learn_weights(with_unit(fresh, "<b>id</b> [x](y)"))
    text = card(fresh.parent / "run/release")
    assert "<b>" not in text
    assert r"&lt;b&gt;id&lt;/b&gt; \[x\](y)" in text


def test_the_card_claims_no_pretraining_and_no_weights_that_there_were_not(fresh):
    text = card(mixmin.run(configure(fresh, pretrain__steps=0)))
    assert "with random weights" in text
    assert "pretrained on the public mixture" not in text


def test_a_warm_start_adds_up(finished):
    start = starting_at(finished.parent / "run/release/model")
    statement = stated(mixmin.run(configure(finished, output=finished.parent / "next", **start)))
    (earlier,) = statement["starts_from"]
    assert statement["this_run"]["epsilon"] + earlier["epsilon"] == statement["epsilon"] == 2
    assert statement["epsilon_spent"] <= statement["this_run"]["epsilon"]
    assert statement["all_runs"]["epsilon"] >= statement["epsilon"]


def test_later_jobs_keep_the_commit_and_its_cost_when_a_hub_model_moves_on(finished, tmp_path, monkeypatch):
    hub, model = Hub(tmp_path, monkeypatch), finished.parent / "run/release/model"
    commit = hub.push("some/model", model)

    def config():
        return configure(finished, output=tmp_path / "next", **starting_at("some/model"))

    learn_weights(config())
    public = configure(finished, output=tmp_path / "public", mixture__method="uniform")
    hub.push("some/model", pretrain(public))
    learn_weights(config())
    assert stated(tmp_path / "next/release")["epsilon"] == 2
    release = mixmin.run(config())
    assert stated(release)["epsilon"] == 2
    assert json.loads((release / "weights.json").read_text())["start"]["commit"] == commit
    assert commit in card(release)


@pytest.mark.in_parallel
def test_renumbered_ids_cannot_put_a_record_in_both_partitions(fresh, charges):
    learn_weights(fresh)
    pretrain(fresh)
    table = pq.read_table(path := fresh.parent / "private.parquet")
    shifted = [f"patient-{(int(unit[8:]) + 1) % 300}" for unit in table["patient"].to_pylist()]
    pq.write_table(table.set_column(2, "patient", [shifted]), path)
    with pytest.raises(mixmin.PrivacyRefusal, match="under an id that did not hold it"):
        finetune(fresh, rerun=True)
    assert len(charges()) == 1


def test_a_record_that_two_ids_held_all_along_is_no_reason_to_refuse(fresh, charges):
    rows = pq.read_table(path := fresh.parent / "private.parquet").to_pydict()
    rows["image"][:300] = rows["image"][:150] * 2
    pq.write_table(table := pq.read_table(path).from_pydict(rows), path)
    learn_weights(fresh)
    pretrain(fresh)
    pq.write_table(table.slice(0, 440), path)
    finetune(fresh, rerun=True)
    assert len(charges()) == 2


@pytest.mark.parametrize("name", ["tiny", "other"])
def test_a_run_without_a_budget_does_not_call_a_private_start_public(finished, name):
    start = starting_at(finished.parent / "run/release/model")
    free = {"privacy__epsilon": 0, "pretrain__steps": 0, "private__name": name}
    release = mixmin.run(configure(finished, output=finished.parent / "next", **free, **start))
    assert "public data alone" not in card(release)
    assert [earlier["epsilon"] for earlier in stated(release)["starts_from"]] == [1]


@pytest.mark.in_parallel
def test_restated_weights_leave_nothing_dearer_beside_them(fresh):
    release, dear = fresh.parent / "run/release", configure(fresh, privacy__epsilon=8)
    learn_weights(dear)
    shutil.copytree(pretrain(dear), fresh.parent / "kept")
    learn_weights(fresh, rerun=True)
    shutil.copytree(fresh.parent / "kept", release / "backbone")
    learn_weights(fresh)
    assert (stated(release)["epsilon"], (release / "backbone").exists()) == (1, False)

    pretrain(fresh)
    dear = configure(fresh, privacy__epsilon=8, evaluation__release=True, evaluation__resamples=200)
    finetune(dear, rerun=True)
    evaluate(dear)
    shutil.rmtree(release / "model")
    learn_weights(fresh)
    assert (stated(release)["epsilon"], (release / "metrics.json").exists()) == (1, False)


def test_a_start_whose_charge_the_ledger_lacks_is_refused(finished):
    ledger, backup = finished.parent / "ledger.sqlite", finished.parent / "backup"
    shutil.copy(ledger, backup)
    start = mixmin.run(configure(finished, output=finished.parent / "second", mixture__method="uniform"))
    shutil.copy(backup, ledger)
    with pytest.raises(mixmin.PrivacyRefusal, match="older copy"):
        mixmin.run(configure(finished, output=finished.parent / "third", **starting_at(start / "model")))


@pytest.mark.in_parallel
def test_the_weights_beside_a_backbone_stay_those_that_it_was_pretrained_on(fresh):
    pq.write_table(pa.table(pictures(24, seed=5)), fresh.parent / "small.parquet")
    public = {
        name: {"path": fresh.parent / f"{name}.parquet", "split_by": "labels"} for name in ("public", "small")
    }
    learned = learn_weights(configure(fresh, public=public))
    pretrain(configure(fresh, public=public, mixture__max_repeats=0.25))
    capped = json.loads((fresh.parent / "run/release/weights.json").read_text())["weights"]
    assert learn_weights(configure(fresh, public=public)) == capped != learned
