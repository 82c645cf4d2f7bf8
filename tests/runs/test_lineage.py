"""A run that starts from another's model states what that model cost."""

import json
import math
import shutil

import pytest
from huggingface_hub import constants

import mixmin
from mixmin.config.schema import Model
from mixmin.finetune import finetune
from mixmin.learn_weights import learn_weights
from mixmin.models.names import public_name
from mixmin.pretrain import pretrain
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.runs.lineage import read_lineage, starting_lineage
from mixmin.storage import digest_files
from tests.tiny import configure


def stated(release):
    return json.loads((release / "privacy.json").read_text())


def test_a_released_model_starts_the_next_run_and_hands_on_its_guarantee(finished):
    start = finished.parent / "run/release/model"
    second = configure(
        finished,
        model={"name": str(start)},
        output=finished.parent / "second",
        private__name="other",
        privacy__epsilon=2,
        pretrain__steps=0,
        mixture__method="uniform",
    )
    release = mixmin.run(second)
    (earlier,) = stated(release)["starts_from"]
    assert (stated(release)["epsilon"], earlier["epsilon"], earlier["same_data"]) == (2, 1, False)
    assert digest_files(release / "backbone/model.safetensors") == digest_files(start / "model.safetensors")
    assert str(finished.parent) not in "".join(
        file.read_text() for file in release.rglob("*") if file.suffix in (".md", ".json")
    )


def test_a_start_that_saw_the_same_data_without_privacy_is_refused(fresh):
    start = mixmin.run(configure(fresh, privacy__epsilon=math.inf, mixture__method="uniform")) / "model"
    with pytest.raises(mixmin.PrivacyRefusal, match="without privacy"):
        mixmin.run(configure(fresh, model={"name": str(start)}))


def from_start(config, start, name, **changes):
    changes |= {"output": config.parent / name, "mixture__method": "uniform"}
    return mixmin.run(configure(config, model={"name": str(start)}, **changes))


def test_training_without_privacy_is_remembered_through_a_run_on_other_data(fresh):
    exposed = mixmin.run(configure(fresh, privacy__epsilon=math.inf, mixture__method="uniform")) / "model"
    other = from_start(fresh, exposed, "other", private__name="other")
    (earlier,) = stated(other)["starts_from"]
    assert not earlier["private"]
    for part in ("model", "backbone"):
        with pytest.raises(mixmin.PrivacyRefusal, match="without privacy"):
            from_start(fresh, other / part, "again")
        assert not (fresh.parent / "again/release/model").exists()


def test_a_backbone_on_a_fixed_mixture_hands_on_what_its_own_start_cost(finished):
    release = from_start(finished, finished.parent / "run/release/model", "second")
    for name in ("third", "fourth"):
        release = from_start(finished, release / "backbone", name)
        assert stated(release)["epsilon"] == 2


@pytest.mark.parametrize("part", ["model", "backbone"])
def test_a_start_from_the_same_data_is_added_into_the_guarantee(finished, part):
    start = {"name": str(finished.parent / "run/release" / part)}
    release = mixmin.run(
        configure(finished, model=start, output=finished.parent / "second", mixture__method="uniform")
    )
    assert (stated(release)["epsilon"], stated(release)["delta"]) == (2, 2e-5)
    assert "taken together, is **(ε = 2," in (release / "README.md").read_text()


def starting_at(start):
    return {"model": {"name": str(start)}, "proxies": {"kind": "probe"}}


def test_a_model_is_known_whatever_is_put_beside_it(finished, tmp_path):
    copy = shutil.copytree(finished.parent / "run/release/model", tmp_path / "upload")
    (copy / "README.md").write_text("A card")
    assert stated(from_start(finished, copy, "copied"))["epsilon"] == 2
    (copy / "lineage.json").unlink()
    with pytest.raises(mixmin.InputError, match=r"lineage\.json is missing"):
        from_start(finished, copy, "stripped")


def test_equal_weights_on_other_data_are_not_taken_for_the_same_run(fresh):
    """At this ε the learner all but always returns its prior."""
    start = None
    for number, (name, epsilon) in enumerate([("first", 0.01), ("second", 0.01), ("first", 0.02)]):
        changes = {"private__name": name, "privacy__epsilon": 0.01, "output": fresh.parent / str(number)}
        release = mixmin.run(configure(fresh, **changes, **(starting_at(start) if start else {})))
        assert stated(release)["epsilon"] == epsilon
        start = release / "backbone"


def test_learned_weights_are_tied_to_what_their_start_cost(fresh):
    start = mixmin.run(configure(fresh, output=fresh.parent / "first", mixture__method="uniform")) / "model"
    for name, (before, after) in {
        "gained": ({}, starting_at(start)),
        "lost": (starting_at(start), {}),
    }.items():
        learn_weights(configure(fresh, output=fresh.parent / name, **before))
        pretrain(configure(fresh, output=fresh.parent / name, **before))
        for stage in (pretrain, finetune):
            with pytest.raises(mixmin.PrivacyRefusal, match="learned with a starting model"):
                stage(configure(fresh, output=fresh.parent / name, **after), rerun=True)


def test_a_new_backbone_does_not_stay_under_the_statement_of_an_old_one(fresh):
    exposed = mixmin.run(configure(fresh, privacy__epsilon=math.inf, mixture__method="uniform")) / "model"
    other = {"private__name": "other", "mixture__method": "uniform", "output": fresh.parent / "other"}
    mixmin.run(configure(fresh, **other))
    backbone = pretrain(configure(fresh, **other, **starting_at(exposed)), rerun=True)
    assert {path.name for path in backbone.parent.iterdir()} == {"backbone", "weights.json"}
    with pytest.raises(mixmin.PrivacyRefusal, match="without privacy"):
        from_start(fresh, backbone, "again")
    with pytest.raises(mixmin.PrivacyRefusal, match="without privacy"):
        pretrain(configure(fresh, mixture__method="uniform", **starting_at(exposed)))


def test_a_run_cannot_replace_its_own_start(fresh, charges):
    start = mixmin.run(configure(fresh, mixture__method="uniform")) / "model"
    for method in ("uniform", "learned"):
        with pytest.raises(mixmin.InputError, match="its own start"):
            mixmin.run(configure(fresh, mixture__method=method, **starting_at(start)), rerun=True)
    assert start.exists()
    assert len(charges()) == 1


def test_a_start_that_goes_away_in_the_middle_of_a_run_is_still_stated(finished, tmp_path, monkeypatch):
    start = shutil.copytree(finished.parent / "run/release/model", tmp_path / "start")
    add_noise = GaussianMechanism.add_noise

    def remove_and_add_noise(*arguments, **options):
        shutil.rmtree(start, ignore_errors=True)
        return add_noise(*arguments, **options)

    monkeypatch.setattr(GaussianMechanism, "add_noise", remove_and_add_noise)
    assert stated(from_start(finished, start, "orphan"))["epsilon"] == 2
    with pytest.raises(mixmin.InputError, match="there is no folder"):
        starting_lineage(configure(finished, **starting_at(start)))


def test_a_start_is_known_in_the_working_directory_and_on_the_hub(finished, fresh, tmp_path, monkeypatch):
    model = finished.parent / "run/release/model"
    expected = read_lineage(model / "lineage.json")
    repository, commit = tmp_path / "hub/models--someone--model", "0" * 40
    shutil.copytree(model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(finished.parent)

    def lineage_of(name):
        return starting_lineage(
            configure(fresh, output=tmp_path / "next").model_copy(update={"model": Model(name=name)})
        )

    assert len(expected) == 1
    for name in ("run/release/model", "someone/model", "hf-hub:someone/model@main"):
        assert lineage_of(name) == expected
    assert lineage_of("someone/else") == ()
    assert "release" not in public_name("run/release/model")


def test_runs_without_privacy_may_build_on_each_other(fresh):
    start = mixmin.run(configure(fresh, privacy__insecure_seed=0)) / "model"
    again = configure(fresh, privacy__insecure_seed=0, output=fresh.parent / "again", **starting_at(start))
    (earlier,) = stated(mixmin.run(again))["starts_from"]
    assert (earlier["private"], earlier["same_data"]) == (False, True)
