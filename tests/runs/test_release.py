"""Rules 3, 5, 8 and 9: what a release holds, and what it says."""

import json
import logging
import math

import numpy as np
import pytest
from safetensors.numpy import load_file

import mixmin
from mixmin.learn_weights import learn_weights
from mixmin.privacy.dp_sgd import PrivateGradient
from mixmin.privacy.ledger import Ledger
from mixmin.runs.run import open_run
from mixmin.storage import digest_files
from tests.second_accountant import epsilon_of_statement
from tests.tiny import configure, write_private

pytestmark = pytest.mark.slow


def stated(release):
    return json.loads((release / "privacy.json").read_text())


def test_a_release_has_its_parts_and_private_is_closed(finished):
    run = finished.parent / "run"
    assert {entry.name for entry in (run / "release").iterdir()} == {
        "README.md",
        "backbone",
        "model",
        "privacy.html",
        "privacy.json",
        "weights.json",
    }
    assert (run / "private").stat().st_mode & 0o777 == 0o700
    weights = json.loads((run / "release/weights.json").read_text())["weights"]
    assert [max(row, key=row.get) for row in weights.values()] == ["corners/north", "corners/south"]
    assert [sum(row.values()) for row in weights.values()] == pytest.approx([1, 1])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "privacy__composition": "sequential",
            "private__num_units": None,
            "finetune__refit_share": 0.3,
            "finetune__refit_steps": 2,
        },
        {"mixture__method": "uniform", "private__num_units": None},
    ],
)
def test_a_second_accountant_confirms_the_statement(fresh, changes):
    statement = stated(mixmin.run(configure(fresh, **changes)))
    assert (statement["private"], statement["epsilon"], statement["unit"]) == (True, 1, "patient")
    assert 0.97 <= epsilon_of_statement(statement) <= 1
    counts = [one["name"] for one in statement["mechanisms"] if one["name"].startswith("count")]
    assert bool(counts) == ("private__num_units" in changes)


@pytest.mark.in_parallel
def test_what_runs_is_what_is_stated_and_stages_share_no_unit(fresh, monkeypatch):
    steps, learned_from, take_step = [], [], PrivateGradient.__call__
    monkeypatch.setattr(
        PrivateGradient, "__call__", lambda self, step: steps.append(self) or take_step(self, step)
    )
    with open_run(config := configure(fresh)) as run:
        score = run.task.score
        monkeypatch.setattr(
            run.task, "score", lambda records: learned_from.extend(records.ids) or score(records)
        )
        listed = stated(mixmin.run(config))["mechanisms"][-1]
        tested = set(run.test_records().ids)
    assert vars(steps[0].mechanism).items() <= listed.items()
    assert len(steps) == listed["steps"]
    assert steps[0].expected_units == pytest.approx(300 * 0.6)

    def tags(ids):
        return set(map(bytes, mixmin.privacy.keys.tag_units(ids)))

    groups = [tags(learned_from), set(map(bytes, steps[0].examples.tags)), tags(tested)]
    assert sum(map(len, groups)) == len(set().union(*groups)) == 300


def test_without_a_declared_count_the_divisor_is_noisy(fresh, monkeypatch):
    seen, take_step = set(), PrivateGradient.__call__
    monkeypatch.setattr(
        PrivateGradient,
        "__call__",
        lambda self, step: (
            (step == 0 and seen.add(self.expected_units - len(self.examples.tags))) or take_step(self, step)
        ),
    )
    for seed in range(2):
        mixmin.run(
            configure(fresh, private__num_units=None, mixture__method="uniform", privacy__insecure_seed=seed),
            rerun=True,
        )
    assert len(seen) == 2
    assert max(map(abs, seen)) < 4 * 26.4


def test_nothing_private_is_in_the_release_or_the_progress(fresh, caplog):
    data = fresh.parent / "PATHMARKER" / "FILEMARKER.parquet"
    write_private(data, num_units=347, prefix="IDMARKER")
    config = configure(
        fresh, private__path=data, private__name="NAMEMARKER", output=fresh.parent / "OUTMARKER"
    )
    with caplog.at_level(logging.INFO, "mixmin"), open_run(config) as run:
        release, fingerprint = mixmin.run(config), run.private_data.records.digest()
    key = Ledger(config.privacy.ledger).split_key("NAMEMARKER").material
    secrets = [
        b"MARKER",
        str(fresh.parent).encode(),
        fingerprint.encode(),
        digest_files(data).encode(),
        key,
        key.hex().encode(),
    ]
    for file in filter(lambda path: path.is_file(), release.rglob("*")):
        # That page alone says which data set this is.
        content = file.read_bytes().replace(b"NAMEMARKER" * (file.name == "privacy.html"), b"")
        assert not [secret for secret in secrets if secret in content], file
    assert "Finetuning: step 4/4, ε" in caplog.text
    assert "loss" not in caplog.text.replace(str(fresh.parent), "")


def test_the_public_seed_does_not_fix_the_noise(finished):
    release = finished.parent / "run/release"
    before = load_file(release / "model/model.safetensors"), (release / "weights.json").read_text()
    mixmin.finetune.finetune(finished, rerun=True)
    assert not np.array_equal(
        before[0]["head.weight"], load_file(release / "model/model.safetensors")["head.weight"]
    )
    learn_weights(finished, rerun=True)
    assert before[1] != (release / "weights.json").read_text()


@pytest.mark.parametrize("changes", [{"privacy__epsilon": math.inf}, {"privacy__insecure_seed": 0}])
def test_a_run_without_a_guarantee_says_so_everywhere(fresh, changes, charges):
    folder = mixmin.run(configure(fresh, **changes))
    assert folder.name == "not-private"
    assert not (folder.parent / "release").exists()
    for name in ("privacy.json", "weights.json", "model/privacy.json", "backbone/pretraining.json"):
        assert json.loads((folder / name).read_text())["private"] is False
    assert "NOT PRIVATE" in (folder / "README.md").read_text()
    assert [charge.released for charge in charges()] == [False, False]


@pytest.mark.in_parallel
def test_the_card_states_the_guarantee_and_its_limits(finished):
    mixmin.run(configure(finished, output=finished.parent / "second"))
    release = finished.parent / "second/release"
    card, total = (release / "README.md").read_text(), stated(release)["all_runs"]["epsilon"]
    assert 1.45 < total < 2
    for words in (
        "ε = 1, δ = 1e-05",
        "one value of patient",
        "all released runs",
        "PLD",
        "| finetune | finetune |",
        "55.4%",
        "Rounding before the noise",
        "or in a public source",
    ):
        assert words in card


def test_weights_without_privacy_are_not_taken_into_a_release(fresh):
    learn_weights(configure(fresh, privacy__epsilon=math.inf))
    (fresh.parent / "run/not-private").rename(fresh.parent / "run/release")
    with pytest.raises(mixmin.PrivacyRefusal, match="without privacy"):
        mixmin.pretrain.pretrain(fresh)


def test_a_path_among_the_models_arguments_is_refused(fresh):
    with pytest.raises(mixmin.InputError, match=r"model\.args.*published"):
        configure(fresh, model__args={"checkpoint": "/home/someone/start.pt"})
