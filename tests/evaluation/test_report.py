"""`evaluate` and `report` on real, tiny runs."""

import csv
import json
import re
from dataclasses import asdict
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

import mixmin
from audit.claim import Claim
from audit.evidence import Finding, IndependentRuns, OneRun
from audit.verdict import judge
from mixmin import InputError, PrivacyRefusal
from mixmin.cli import main
from mixmin.config.evaluation import Evaluation
from mixmin.evaluate import evaluate
from mixmin.finetune import finetune
from mixmin.page.drawing import axis
from mixmin.privacy.accounting import budget_mu, full_batch
from mixmin.privacy.statement import Inherited
from mixmin.report import report
from mixmin.runs.run import open_run
from mixmin.storage import digest_files, write_json
from tests.evaluation.cohorts import write_patients
from tests.text import tiny as tiny_text
from tests.tiny import configure, png

pytestmark = pytest.mark.slow

MARKUP, FORMULA = '<script>alert("$x$")</script>', "=1+1"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self._pieces = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join("".join(self._pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self._pieces.append(data)


def test_evaluate_scores_the_test_units_and_leaves_the_release_alone(trained):
    folder = trained.parent / "run"
    released = digest_files(folder / "release")
    found = evaluate(configure(trained, evaluation__subgroups=["sex"], evaluation__bands={"age": 50}))
    with open_run(trained) as run:
        records = run.test_records(["sex"])
        chances = run.task.apply(run.task.load(folder / "release/model"), records)
    women = records.attributes["sex"] == "F"

    assert found == json.loads((folder / "private/evaluation.json").read_text())
    assert found["macro_auroc"] == pytest.approx(roc_auc_score(records.labels, chances))
    assert found["num_units"] == len(set(records.ids)) < found["num_records"]
    assert found["subgroups"]["sex"]["groups"]["F"]["value"] == pytest.approx(
        roc_auc_score(records.labels[women], chances[women])
    )
    assert list(found["subgroups"]["age"]["groups"]) == ["under 50", "50 and over"]
    assert found["geometry"]["displacement"]["value"] == 0
    assert digest_files(folder / "release") == released


def test_evaluate_refuses_where_the_test_units_may_have_been_trained_on(trained):
    with pytest.raises(InputError, match=r"changed: split\.test"):
        evaluate(configure(trained, split__test=0.7))
    with pytest.raises(InputError, match="no model"):
        evaluate(configure(trained, output=trained.parent / "other"))
    (trained.parent / "ledger.sqlite").unlink()
    with pytest.raises(PrivacyRefusal, match="split key"):
        evaluate(trained)


def test_flags_reach_the_page_and_names_stay_text(trained, capsys):
    private = trained.parent / "run/private"
    write_patients(trained.parent / "private.parquet", 600, sexes=(MARKUP, FORMULA))
    write_patients(trained.parent / "clinic.parquet", 60, seed=7, prefix="clinic-")
    assert main(["evaluate", "--config", str(trained), "--subgroups", "gender"]) == 2
    assert "gender" in capsys.readouterr().err
    flags = ["--subgroups", "sex", "age", "--external", str(trained.parent / "clinic.parquet"), "--release"]
    flags += ["--external", str(trained.parent / "private.parquet")]
    assert main(["evaluate", "--config", str(trained), *flags]) == 0
    assert "too small to say" in capsys.readouterr().out

    (private / "audits").mkdir()
    row = {"canary": MARKUP, "view": "every step", "bound": 0.123, "ceiling": 5.6, "without_noise": None}
    audit = {
        "game": "weights",
        "claimed_epsilon": 1,
        "delta": 1e-5,
        "confidence": 0.95,
        "verdict": "pass",
    }
    (private / "audits/weights.json").write_text(json.dumps({"format": 1, **audit, "rows": [row]}))
    (private / "audits/weights.png").write_bytes(png(np.zeros((2, 2))))
    stated = json.loads((private.parent / "release/privacy.json").read_text())
    stated["starts_from"] = [asdict(Inherited(True, 3, 1e-6, "child", same_data=False))]
    (private.parent / "release/privacy.json").write_text(json.dumps(stated))

    assert main(["report", "--config", str(trained)]) == 0
    page = Page(private / "report.html")
    assert "script" not in page.tags
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert "img" in page.tags
    for expected in (
        MARKUP,
        "The privacy guarantee Safe to publish",
        "How well it does Do not publish",
        "Test results with noise Safe to publish",
        "ε = 3 and δ = 1e-06 for each child",
        "clinic 90 records of 60 patients alpha",
        "private 900 records of 600 patients Some of these records are also",
        "70 and over",
        "Utilisation gap",
        "0.123",
        "learn_weights",
    ):
        assert expected in page.text
    assert "patient-" not in page.text
    write_json(private / "audits/other.json", {"format": 1, **audit, "verdict": "violation", "rows": []})
    assert "The privacy guarantee Do not publish An audit" in Page(report(private.parent)).text
    rows = list(csv.DictReader((private / "evaluation.csv").read_text().splitlines()))
    assert {row["records"] for row in rows} >= {"test", "external: clinic", f"sex: {FORMULA}"}


def test_the_page_draws_the_stated_curve_and_the_audits_under_it(trained):
    folder, rng = trained.parent / "run", np.random.default_rng(0)
    evaluate(trained)
    stated = json.loads((folder / "release/privacy.json").read_text())
    mu = budget_mu(stated["epsilon"], stated["delta"])
    for name, own in (("weights", mu), ("looser", 3 * mu)):
        runs = IndependentRuns.of(*rng.normal([[-own / 2], [own / 2]], size=(2, 20_000)))
        findings = [
            Finding("any", "any", one, one) for one in (runs, OneRun(runs.scores[::40], runs.included[::40]))
        ]
        write_json(
            folder / f"private/audits/{name}.json",
            {"format": 1} | judge(findings, Claim(9, 1e-5, [[full_batch(own, 1)]]), 0.95),
        )

    page = report(folder).read_text(encoding="utf-8")
    guarantee, audits = (part.partition("</section>")[0] for part in page.split('class="trade-off"')[1:])
    assert "<circle" not in guarantee
    for part in (guarantee, audits):
        points = re.search(r'points="(.*?)"', part)[1].replace(",", " ").split()
        fpr, missed = np.array(points, dtype=float).reshape(-1, 2).T / 100
        assert 1 - missed == pytest.approx(norm.cdf(norm.ppf(fpr) + mu), abs=1e-3)
    ((fpr, missed),) = np.array(re.findall(r'"limit" cx="(.*?)%" cy="(.*?)%"', audits), dtype=float) / 100
    assert fpr < 1 - missed < norm.cdf(norm.ppf(fpr) + mu)
    assert 'circle class="measured"' in audits
    assert "are left out" in audits


def test_runs_side_by_side(trained):
    configs = [configure(trained)]
    for name, epsilon in (("loose", 8), ("plain", "inf")):
        configs.append(
            configure(
                trained, output=trained.parent / name, privacy__epsilon=epsilon, mixture__method="uniform"
            )
        )
        mixmin.run(configs[-1])
    evaluate(configs[2].model_copy(update={"evaluation": Evaluation(release=True, resamples=200)}))
    path = report(configs)
    text = Page(path).text
    first, second, _ = (json.loads((one.output / "private/evaluation.json").read_text()) for one in configs)
    assert f"{first['macro_auroc'] - second['macro_auroc']:+.3f}".replace("-", "−") in text
    assert path == trained.parent / "run/private/report.html"
    assert path.stat().st_mode & 0o077 == 0
    for expected in (
        "mixture uniform, without privacy",
        "Hanley-McNeil",
        "Spearman",
        "NOT PRIVATE: privacy.epsilon",
    ):
        assert expected in text
    assert Page(report([one.output for one in configs], out=trained.parent / "again.html")).text == text
    assert "Safe to publish" not in Page(report(configs[2].output)).text.partition("may be copied out")[2]

    later = configure(
        trained, output=trained.parent / "later", privacy__insecure_seed=1, mixture__method="uniform"
    )
    mixmin.run(later)
    assert "cannot be paired: their test records differ" in Page(report([configs[0].output, later])).text


def test_a_report_is_never_stale_and_never_in_the_release(trained):
    folder = trained.parent / "run"
    with pytest.raises(InputError, match="holds no evaluation"):
        report(folder)
    with pytest.raises(InputError, match="is for publishing"):
        report(configure(trained, evaluation__release=True), out=folder / "release/report.html")
    assert not (folder / "release/metrics.json").exists()
    finetune(trained, rerun=True)
    with pytest.raises(InputError, match="changed since it was evaluated"):
        report(folder)
    assert report(trained) == report(folder)


def test_a_text_run_gets_the_parts_that_apply(tmp_path):
    sections = {"split": {"test": 0.5}, "evaluation": {"resamples": 200, "release": True}}
    path = tiny_text.write_run(tmp_path, mixture={"rule": "adaptive"}, **sections)
    mixmin.run(path)
    found = evaluate(path)
    released = json.loads((tmp_path / "run/release/metrics.json").read_text())
    assert (
        found["metrics"]["perplexity"]["low"] < found["perplexity"] < found["metrics"]["perplexity"]["high"]
    )
    assert np.log(released["perplexity"]) == pytest.approx(np.log(found["perplexity"]), abs=1)
    assert found["geometry"]["displacement"]["value"] > 0
    text = Page(report(path)).text
    assert all(part in text for part in ("Perplexity", "trading", "Effective dimension", "unseen users"))
    assert not any(part in text for part in ("AUROC", "Utilisation gap"))


@pytest.mark.parametrize("values", [[0.5, 0.93], [-0.004, 0.02], [1, 1], [0, 0], [212.5, 4000], [None]])
def test_an_axis_holds_its_values_between_round_ticks(values):
    found = axis(values)
    assert 2 <= len(found.ticks) <= 6
    assert all(found.low <= value <= found.high for value in values if value is not None)


def test_a_sweeps_winner_is_evaluated_with_validation_thresholds_and_releases_no_metrics(trained, capsys):
    flags = ["--config", str(trained), "--output", str(trained.parent / "swept"), "--split.validation", "0.1"]
    flags += ["--mixture.method", "uniform"]
    assert main(["sweep", *flags, "--grid", "finetune.learning_rate=0.1,0.01", "--on-private", "--yes"]) == 0
    assert main(["report", *flags, "--evaluation.bands.age", "[50, 200]"]) == 0
    text = Page(trained.parent / "swept/private/report.html").text
    assert "on the validation patients" in text
    assert "200 and over 0 patients, too small to say undefined" in text
    assert main(["evaluate", *flags, "--release"]) == 3
    assert main(["evaluate", *flags, "--split.test", "0.6"]) == 3
    assert "units would move" in capsys.readouterr().err
