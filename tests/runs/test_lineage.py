"""A run that starts from another's model states what that model cost."""

import json
import math
import shutil

import pytest

import mixmin
from mixmin.config.names import public_name
from mixmin.config.sections import Model
from mixmin.finetune import finetune
from mixmin.learn_weights import learn_weights
from mixmin.pretrain import pretrain
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.runs.lineage import read_lineage
from mixmin.runs.run import open_run
from mixmin.storage import digest_files
from tests.hub import Hub
from tests.tiny import configure, write_private

pytestmark = pytest.mark.slow


def stated(release):
    return json.loads((release / "privacy.json").read_text())


def other_people(config, name="other"):
    write_private(path := config.parent / f"{name}.parquet", seed=sum(name.encode()), prefix=name)
    return {"private__name": name, "private__path": path}


def start_of(config):
    with open_run(config) as run:
        return run.initial


def test_a_released_model_starts_the_next_run_and_hands_on_its_guarantee(finished):
    start = finished.parent / "run/release/model"
    second = configure(
        finished,
        model={"name": str(start)},
        output=finished.parent / "second",
        **other_people(finished),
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
        mixmin.run(configure(fresh, **starting_at(start)))


def from_start(config, start, name, **changes):
    changes |= {"output": config.parent / name, "mixture__method": "uniform"}
    return mixmin.run(configure(config, model={"name": str(start)}, **changes))


def test_a_start_without_privacy_is_refused_under_any_name_and_through_any_run(fresh):
    exposed = mixmin.run(configure(fresh, privacy__epsilon=math.inf, mixture__method="uniform")) / "model"
    other = from_start(fresh, exposed, "other", private__name="other", privacy__epsilon=math.inf)
    for start in (exposed, other / "backbone"):
        with pytest.raises(mixmin.PrivacyRefusal, match="without privacy"):
            from_start(fresh, start, "again", private__name="third")
        assert not (fresh.parent / "again/release").exists()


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
        changes = {
            **other_people(fresh, name),
            "privacy__epsilon": 0.01,
            "output": fresh.parent / str(number),
        }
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


def test_a_new_backbone_does_not_stay_under_the_statement_of_an_old_one(finished):
    other = {**other_people(finished), "mixture__method": "uniform", "output": finished.parent / "other"}
    mixmin.run(configure(finished, **other))
    start = starting_at(finished.parent / "run/release/model")
    backbone = pretrain(configure(finished, **other, **start), rerun=True)
    assert not (backbone.parent / "model").exists()
    assert not (backbone.parent / "privacy.json").exists() or stated(backbone.parent)["starts_from"]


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
        start_of(configure(finished, **starting_at(start)))


def test_a_start_is_known_in_the_working_directory_and_on_the_hub(finished, tmp_path, monkeypatch):
    model = finished.parent / "run/release/model"
    expected, commit = (
        read_lineage(model / "lineage.json"),
        Hub(tmp_path, monkeypatch).push("some/model", model),
    )
    monkeypatch.chdir(finished.parent)
    config = configure(finished, output=tmp_path / "next")
    assert len(expected) == 1
    for name in ("run/release/model", "some/model", "hf-hub:some/model@main"):
        start = start_of(config.model_copy(update={"model": Model(name=name)}))
        assert (start.lineage, start.has_weights) == (expected, True)
        assert start.commit == (commit if "some" in name else None)
    assert "release" not in public_name("run/release/model")


def test_a_hub_model_that_moves_on_gives_the_weights_of_the_lineage_that_was_read(
    finished, tmp_path, monkeypatch
):
    hub, release = Hub(tmp_path, monkeypatch), finished.parent / "run/release"
    hub.push("some/model", release / "backbone")
    with open_run(configure(finished, output=tmp_path / "next", **starting_at("some/model"))) as run:
        assert run.initial.lineage == read_lineage(release / "backbone/lineage.json")
        hub.push("some/model", release / "model")
        assert run.task.initial_model().head.weight.equal(run.task.load(release / "backbone").head.weight)


def test_a_folder_that_changes_between_its_lineage_and_its_weights_is_refused(finished, tmp_path):
    release = finished.parent / "run/release"
    start = shutil.copytree(release / "backbone", tmp_path / "start")
    with open_run(configure(finished, output=tmp_path / "next", **starting_at(start))) as run:
        assert run.initial.lineage
        shutil.copytree(release / "model", start, dirs_exist_ok=True)
        with pytest.raises(mixmin.InputError, match="was changed while this job ran"):
            run.task.initial_model()


def test_a_cache_that_does_not_know_of_the_lineage_is_refused(finished, tmp_path, monkeypatch):
    hub, public = Hub(tmp_path, monkeypatch), tmp_path / "public"
    public.mkdir()
    for name in ("config.json", "model.safetensors"):
        (public / name).write_text("{}")
    hub.push("some/listed", public)
    hub.push("some/unlisted", public, listed=False)
    hub.push("some/partial", finished.parent / "run/release/model", fetched=["model.safetensors"])

    def start(name):
        elsewhere = {"output": tmp_path / "next", "privacy__ledger": tmp_path / "empty.sqlite"}
        settled = {"model__readout": "last", "mixture__method": "learned"}  # Or the model would be built.
        return start_of(configure(finished, **elsewhere, **starting_at(name), **settled))

    assert start("some/listed").lineage == ()
    with pytest.raises(mixmin.PrivacyRefusal, match=r"does not say whether .* has a lineage\.json"):
        start("some/unlisted")
    for name in ("some/partial", "some/unknown"):
        with pytest.raises(mixmin.InputError, match=f"cannot get {name} from the Hub"):
            start(name)


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


DAMAGE = {
    "no key": lambda content: content.pop("lineage"),
    "empty": lambda content: content["lineage"].clear(),
    "no delta": lambda content: content["lineage"][0].pop("delta"),
    **{
        f"{key} {value}": lambda content, key=key, value=value: content["lineage"][0].update({key: value})
        for key, values in {
            "epsilon": (-1, 0, math.nan, math.inf, "1", True, None),
            "delta": (-1e-5, 1, math.nan),
            "data_set": (7,),
        }.items()
        for value in values
    },
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_lineage_is_refused(finished, tmp_path, damage):
    release = finished.parent / "run/release"
    for part in ("model", "backbone"):
        edit(release / part / "lineage.json", DAMAGE[damage])
        with pytest.raises(mixmin.InputError, match=r"lineage\.json is damaged"):
            learn_weights(configure(finished, output=tmp_path / "next", **starting_at(release / part)))
    edit(release / "weights.json", DAMAGE[damage])
    with pytest.raises(mixmin.InputError, match=r"weights\.json is damaged"):
        read_lineage(release / "weights.json")


def test_a_lineage_cannot_state_less_than_the_model_does(finished, tmp_path):
    model = finished.parent / "run/release/model"
    edit(model / "lineage.json", lambda content: content["lineage"][0].update(epsilon=0.1))
    with pytest.raises(mixmin.InputError, match="more private data than it lists"):
        from_start(finished, model, "next")


def test_runs_without_privacy_may_build_on_each_other(fresh):
    start = mixmin.run(configure(fresh, privacy__insecure_seed=0)) / "model"
    again = configure(fresh, privacy__insecure_seed=0, output=fresh.parent / "again", **starting_at(start))
    (earlier,) = stated(mixmin.run(again))["starts_from"]
    assert (earlier["private"], earlier["same_data"]) == (False, True)
