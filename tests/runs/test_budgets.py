"""ε = 0, no public sets, what finetuning bought, and the what-if runs."""

import csv
import json
import math
import shutil
import sys

import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file
from sklearn.metrics import precision_score, roc_auc_score

import mixmin
from mixmin.cli import main
from mixmin.compare import compare
from mixmin.evaluate import evaluate
from mixmin.privacy.ledger import Ledger
from mixmin.runs.lineage import read_lineage
from mixmin.runs.run import open_run
from mixmin.storage import digest_files
from tests.runs.test_lineage import starting_at, stated
from tests.second_accountant import epsilon_of_statement
from tests.tiny import configure

pytestmark = pytest.mark.slow

FEW = {"evaluation__resamples": 200}


def total(config):
    return Ledger(config.parent / "ledger.sqlite").total("tiny")


def test_without_a_budget_no_private_file_is_read(fresh):
    (fresh.parent / "private.parquet").rename(fresh.parent / "away")
    release = mixmin.run(configure(fresh, privacy__epsilon=0))
    model, backbone = (load_file(release / name / "model.safetensors") for name in ("model", "backbone"))
    assert all(model[name].equal(backbone[name]) for name in backbone)
    assert (stated(release)["epsilon"], stated(release)["mechanisms"]) == (0, [])
    assert stated(release)["attack"]["accuracy"] == pytest.approx(0.5)
    assert total(fresh) is None

    (fresh.parent / "away").rename(fresh.parent / "private.parquet")
    assert main(["check", "--config", str(fresh), "--privacy.epsilon=0"]) == 0
    after = mixmin.run(configure(fresh, output=fresh.parent / "next", **starting_at(release / "model")))
    assert (stated(after)["epsilon"], stated(after)["delta"]) == (1, 1e-5)
    assert stated(mixmin.run(fresh))["epsilon"] == 1


def test_what_finetuning_bought_is_the_difference_of_scikit_learns_aurocs(finished, capsys):
    config = configure(finished, **FEW)
    found = evaluate(config)
    with open_run(config) as run:
        test = run.test_records()
        before, after = (run.task.apply(run.task.load(folder), test) for folder in (run.backbone, run.model))
    aurocs = [roc_auc_score(test.labels, scores) for scores in (before, after)]
    change = found["before_finetuning"]["change"]
    assert found["before_finetuning"]["macro_auroc"] == pytest.approx(aurocs[0])
    assert change["value"] == pytest.approx(aurocs[1] - aurocs[0])
    assert (found["before_finetuning"]["verdict"] == "unclear") == (change["low"] <= 0 <= change["high"])
    assert main(["evaluate", "--config", str(finished), "--resamples=200"]) == 0
    assert capsys.readouterr().out.startswith("Finetuning ")


def test_a_thresholds_predictive_values_are_scikit_learns(fresh):
    config = configure(fresh, split__validation=0.2, mixture__method="uniform", **FEW)
    mixmin.run(config)
    alpha = evaluate(config)["classes"]["alpha"]
    with open_run(config) as run:
        test = run.test_records()
        flagged = run.task.apply(run.task.load(run.model), test)[:, 0] >= alpha["threshold"]
    for name, side in (("ppv", 1), ("npv", 0)):
        expected = precision_score(test.labels[:, 0], flagged, pos_label=side)
        assert alpha["metrics"][name]["value"] == pytest.approx(expected)


def test_predict_takes_a_number_as_its_threshold(finished, capsys):
    assert (
        main(
            ["predict", "--config", str(finished), "--threshold=0.4", str(finished.parent / "public.parquet")]
        )
        == 0
    )
    header, *rows = csv.reader(capsys.readouterr().out.splitlines())
    probability, flag = header.index("alpha"), header.index("alpha flagged")
    assert [row[flag] for row in rows] == ["yes" if float(row[probability]) >= 0.4 else "no" for row in rows]


def test_what_if_runs_stay_outside_the_total_and_out_of_releases(finished, charges, capsys):
    before, release = total(finished), finished.parent / "run/release"
    released = digest_files(release)
    assert (
        main(
            ["compare", "--config", str(finished), "--epsilon", "0", "1", "inf", "--evaluation.resamples=200"]
        )
        == 0
    )
    assert "Against ε = 0" in capsys.readouterr().out
    assert "public data alone" in (finished.parent / "run/private/compare/report.html").read_text(
        encoding="utf-8"
    )
    assert (total(finished), digest_files(release)) == (before, released)

    count = len(charges())
    folders = compare(configure(finished, **FEW), [0, 1, math.inf])
    assert len(charges()) == count
    for folder in folders.values():
        assert not (folder / "release").exists()
        assert read_lineage(folder / "not-private/model/lineage.json")[0].epsilon is None
    weights = [
        json.loads(path.read_text())["weights"]
        for path in (release / "weights.json", folders[1] / "not-private/weights.json")
    ]
    assert weights[0] != weights[1]
    with pytest.raises(mixmin.PrivacyRefusal, match="without privacy"):
        mixmin.run(
            configure(
                finished, output=finished.parent / "next", **starting_at(folders[1] / "not-private/model")
            )
        )

    assert "mixmin compare" not in stated(release)["not_covered"][0]
    assert "mixmin compare" in stated(mixmin.run(finished))["not_covered"][0]


def test_a_run_that_raises_the_total_says_so_once_before_it_charges(finished, monkeypatch, caplog):
    charge, said = Ledger.charge, []
    monkeypatch.setattr(
        Ledger,
        "charge",
        lambda *args, **named: said.append(caplog.text.count("takes the total")) or charge(*args, **named),
    )
    mixmin.run(configure(finished, output=finished.parent / "next"))
    assert said == [1, 1]


def test_without_public_sets_finetuning_has_the_whole_budget(fresh, charges):
    config = configure(fresh, public={}, **FEW)
    assert main(["check", "--config", str(fresh), "--public={}"]) == 0
    statement = stated(mixmin.run(config))
    assert [charge.stage for charge in charges()] == ["finetune"]
    assert {one["partition"] for one in statement["mechanisms"]} == {"train"}
    assert epsilon_of_statement(statement) == pytest.approx(1, abs=0.03)
    assert main(["report", "--config", str(fresh), "--public={}", "--resamples=200"]) == 0


def test_a_paid_model_is_replaced_only_when_asked(fresh, charges):
    uniform = {"mixture__method": "uniform"}
    mixmin.run(configure(fresh, **uniform))
    mixmin.run(configure(fresh, privacy__epsilon=0, **uniform), rerun=True)
    mixmin.run(configure(fresh, **uniform))
    for changed in (
        configure(fresh, privacy__epsilon=8, **uniform),
        configure(fresh, mixture__method="learned"),
    ):
        with pytest.raises(mixmin.PrivacyRefusal, match="--rerun"):
            mixmin.run(changed)
    assert [charge.stage for charge in charges() if charge.queries] == ["finetune"]
    assert stated(fresh.parent / "run/release")["epsilon"] == 1


def test_a_run_without_a_budget_binds_no_later_one(fresh):
    free = configure(fresh, privacy__epsilon=0)
    assert free.what_if(1, fresh.parent).mixture.method == "learned"
    mixmin.run(free)
    assert stated(mixmin.run(configure(fresh, private__unit=None, pretrain__steps=1)))["epsilon"] == 1


def test_a_rerun_in_a_copy_of_a_killed_folder_leaves_the_original_its_key(fresh, charges):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mixmin.runs.training.train_privately", lambda *_, **__: sys.exit())
        with pytest.raises(SystemExit):
            mixmin.run(configure(fresh, mixture__method="uniform"))
    copy = shutil.copytree(fresh.parent / "run", fresh.parent / "copy")
    mixmin.run(configure(fresh, output=copy, mixture__method="uniform", finetune__steps=3), rerun=True)
    mixmin.run(configure(fresh, mixture__method="uniform"))
    assert [charge.state for charge in charges()] == ["finished"] * 2


def test_an_unfinished_finetuning_needs_the_public_rows_in_their_order(fresh):
    config = configure(fresh, mixture__method="uniform")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mixmin.runs.training.train_privately", lambda *_, **__: sys.exit())
        with pytest.raises(SystemExit):
            mixmin.run(config)
    public = fresh.parent / "public.parquet"
    pq.write_table(pq.read_table(public)[::-1], public)
    with pytest.raises(mixmin.PrivacyRefusal, match="the order of the public data"):
        mixmin.run(config)
