"""Rules 6 and 7: stages that are done, changed, moved or cut off from their ledger."""

import json
import shutil

import pytest

import mixmin
from mixmin import InputError, PrivacyRefusal
from mixmin.config.data import Private, Public
from mixmin.data.apart import file_in_common, require_public_apart
from mixmin.finetune import finetune
from mixmin.learn_weights import learn_weights
from mixmin.pretrain import pretrain
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.runs.run import open_run
from mixmin.storage import digest_files
from tests.tiny import configure, write_private

pytestmark = pytest.mark.slow


def release_of(config):
    return config.parent / "run/release"


def test_a_finished_run_is_reused_even_after_a_move_and_an_upgrade(finished, charges, monkeypatch):
    before = digest_files(release_of(finished) / "model"), charges()
    monkeypatch.setattr(mixmin, "__version__", "99")
    mixmin.run(configure(finished, compute__physical_batch_size=7, privacy__lifetime_epsilon=5))
    assert (digest_files(release_of(finished) / "model"), charges()) == before
    assert [charge.key for charge in charges()] == [None, None]


def test_noise_is_drawn_only_under_an_open_charge(fresh, charges, monkeypatch):
    add_noise, open_charges = GaussianMechanism.add_noise, []

    def watched(*arguments):
        open_charges.append(tuple(charge.stage for charge in charges() if charge.key))
        return add_noise(*arguments)

    monkeypatch.setattr(GaussianMechanism, "add_noise", watched)
    mixmin.run(configure(fresh, private__num_units=None))
    assert list(dict.fromkeys(open_charges)) == [("learn_weights",), ("finetune",)]


@pytest.mark.parametrize(
    ("stage", "changes", "named"),
    [
        (
            finetune,
            {"finetune__steps": 5},
            r"finetune\.steps.*--rerun.*new charge of ε = 0\.99.*total would be",
        ),
        (finetune, {"privacy__epsilon": 2}, r"privacy\.epsilon"),
        (finetune, {"pretrain__steps": 2}, r"pretrain\.steps.*free"),
        (finetune, {"mixture__method": "uniform"}, "learned from private data"),
        (pretrain, {"pretrain__steps": 2}, r"pretrain\.steps.*--rerun"),
        (learn_weights, {"split__weights": 0.3}, r"split\.weights"),
    ],
)
@pytest.mark.in_parallel
def test_a_changed_setting_is_named_and_costs_nothing(finished, charges, stage, changes, named):
    before = digest_files(release_of(finished))
    with pytest.raises(PrivacyRefusal, match=named):
        stage(configure(finished, **changes))
    assert (digest_files(release_of(finished)), len(charges())) == (before, 2)


@pytest.mark.parametrize("stage", [learn_weights, finetune])
def test_changed_data_is_noticed(finished, stage):
    write_private(finished.parent / "private.parquet", seed=2)
    with pytest.raises(PrivacyRefusal, match="the private data"):
        stage(finished)


@pytest.mark.parametrize(
    "changes", [{"split__weights": 0.1}, {"privacy__composition": "sequential"}, {"privacy__epsilon": 0.5}]
)
@pytest.mark.in_parallel
def test_not_even_rerun_finetunes_past_the_guarantee(finished, charges, changes):
    with pytest.raises(PrivacyRefusal):
        finetune(configure(finished, **changes), rerun=True)
    assert len(charges()) == 2


def test_a_sequential_plan_cannot_change_once_the_weights_are_known(fresh):
    sequential = configure(fresh, privacy__composition="sequential")
    learn_weights(sequential)
    pretrain(sequential)
    with pytest.raises(PrivacyRefusal, match=r"finetune\.steps"):
        finetune(configure(fresh, privacy__composition="sequential", finetune__steps=9), rerun=True)


@pytest.mark.in_parallel
def test_rerun_charges_only_what_changed_and_loses_nothing(finished, charges):
    first = digest_files(release_of(finished) / "model")
    mixmin.run(configure(finished, finetune__steps=2), rerun=True)
    assert [charge.stage for charge in charges()] == ["learn_weights", "finetune", "finetune"]
    assert json.loads((release_of(finished) / "privacy.json").read_text())["all_runs"]["epsilon"] > 1.4
    mixmin.run(finished)
    assert (digest_files(release_of(finished) / "model"), len(charges())) == (first, 3)


def test_rerun_of_an_unchanged_run_draws_all_noise_again(finished, charges):
    mixmin.run(finished, rerun=True)
    assert [charge.stage for charge in charges()] == ["learn_weights", "finetune"] * 2


def test_new_weights_take_what_was_built_on_the_old_out_of_the_release(finished):
    learn_weights(finished, rerun=True)
    assert {entry.name for entry in release_of(finished).iterdir()} == {
        "README.md",
        "privacy.html",
        "privacy.json",
        "weights.json",
    }
    assert list((finished.parent / "run/private/superseded").glob("*/model/model.safetensors"))


def test_learned_weights_leave_with_their_method(finished):
    release = mixmin.run(configure(finished, mixture__method="uniform"), rerun=True)
    assert set(json.loads((release / "weights.json").read_text())["weights"]["alpha"].values()) == {0.25}
    assert [one["partition"] for one in json.loads((release / "privacy.json").read_text())["mechanisms"]] == [
        "train"
    ]


@pytest.mark.parametrize("lost", ["run/private", "run/release/model", "run/release"])
def test_either_copy_of_a_paid_result_is_enough(finished, charges, lost):
    before = digest_files(release_of(finished) / "model")
    shutil.rmtree(finished.parent / lost)
    assert (digest_files(mixmin.run(finished) / "model"), len(charges())) == (before, 2)


@pytest.mark.parametrize("also_lost", [[], ["run/private"]])
def test_without_the_split_key_finetune_refuses(finished, also_lost):
    (finished.parent / "ledger.sqlite").unlink()
    for folder in ["run/release/model", *also_lost]:
        shutil.rmtree(finished.parent / folder)
    with pytest.raises(PrivacyRefusal, match="split key"):
        finetune(finished, rerun=True)


def test_the_lifetime_cap_stops_a_second_run_before_it_starts(finished, charges):
    with pytest.raises(PrivacyRefusal, match="lifetime_epsilon"):
        mixmin.run(configure(finished, output=finished.parent / "second", privacy__lifetime_epsilon=1.2))
    assert len(charges()) == 2


def test_pretrain_needs_only_the_config_the_public_data_and_the_release(fresh, charges, tmp_path_factory):
    learn_weights(fresh)
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    shutil.copytree(release_of(fresh), elsewhere / "run/release")
    for name in ("run.yaml", "public.parquet"):
        shutil.copy(fresh.parent / name, elsewhere)
    backbone = pretrain(elsewhere / "run.yaml")
    assert not (elsewhere / "ledger.sqlite").exists()
    shutil.copytree(backbone, release_of(fresh) / "backbone")
    assert finetune(fresh).is_dir()
    assert len(charges()) == 2


@pytest.mark.parametrize(("stage", "first"), [(pretrain, "learn_weights"), (finetune, "learn_weights")])
def test_a_stage_out_of_order_says_what_comes_first(fresh, stage, first):
    with pytest.raises(InputError, match=f"run {first} first"):
        stage(fresh)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"mixture__max_repeats": 0.01}, "max_repeats"),
        ({"mixture__prior": {"corners/nroth": 1}}, "corners/north"),
        ({"proxies__kind": "forest"}, "proxies.kind"),
        ({"model__name": "resnet_18"}, "resnet18"),
        ({"private__unit": "patiend"}, "patient"),
        ({"finetune__class_weights": {"alpah": 2}}, "alpha"),
    ],
)
def test_a_mistake_is_found_before_any_charge(fresh, charges, changes, named):
    with pytest.raises(InputError, match=named):
        mixmin.run(configure(fresh, **changes))
    assert charges() == []


def test_a_second_job_on_the_folder_is_refused(fresh):
    with open_run(fresh), pytest.raises(InputError, match="another job"):
        learn_weights(fresh)


def test_a_refused_run_leaves_its_cap_behind(finished):
    for cap in (1.2, None):
        with pytest.raises(PrivacyRefusal, match="lifetime_epsilon"):
            mixmin.run(configure(finished, output=finished.parent / "second", privacy__lifetime_epsilon=cap))


@pytest.mark.in_parallel
def test_weights_are_kept_for_corrected_labels_and_not_for_new_ids(finished):
    write_private(finished.parent / "private.parquet", seed=2)
    finetune(finished, rerun=True)
    assert finetune(finished).is_dir()
    write_private(finished.parent / "private.parquet", prefix="renamed-")
    with pytest.raises(PrivacyRefusal, match="other ids"):
        finetune(finished, rerun=True)


def test_a_backbone_comes_back_as_it_was_and_with_it_the_model(finished, charges):
    before = digest_files(release_of(finished) / "model")
    (release_of(finished) / "weights.json").unlink()
    assert (
        digest_files(mixmin.run(configure(finished, compute__precision="bf16")) / "model"),
        len(charges()),
    ) == (before, 2)


def test_charges_with_one_result_are_told_apart(fresh, charges, monkeypatch):
    monkeypatch.setattr(mixmin.learn_weights, "descend", lambda *_, prior, **__: prior)
    learn_weights(fresh)
    learn_weights(configure(fresh, privacy__epsilon=2), rerun=True)
    assert json.loads((release_of(fresh) / "privacy.json").read_text())["epsilon"] == 2
    assert json.loads((mixmin.run(fresh) / "privacy.json").read_text())["epsilon_spent"] <= 1
    assert len(charges()) == 3


@pytest.mark.parametrize("stage", [learn_weights, pretrain, finetune])
@pytest.mark.parametrize("public", ["*.parquet", ".", "private.parquet"])
def test_a_public_path_that_takes_in_the_private_file_is_refused(fresh, stage, public):
    with pytest.raises(PrivacyRefusal, match=r"public\.corners reads .*private\.parquet"):
        stage(configure(fresh, public__corners__path=fresh.parent / public))


@pytest.mark.parametrize("linked", ["file", "folder"])
def test_a_link_from_inside_a_public_folder_to_private_data_is_refused(fresh, linked):
    write_private(private := fresh.parent / "secret/table.parquet")
    (fresh.parent / "open").mkdir()
    (fresh.parent / "open/more").symlink_to(private if linked == "file" else private.parent)
    config = configure(fresh, private__path=private.parent, public__corners__path=fresh.parent / "open")
    with pytest.raises(PrivacyRefusal, match=r"reads .*table\.parquet"):
        require_public_apart(config)


@pytest.mark.parametrize(
    ("public", "shared"),
    [
        ({"hub_split": "train[:10%]"}, True),
        ({"hub_split": "test+train"}, True),
        ({"hub_split": "all"}, True),
        ({"hub_config": "default"}, True),
        ({"hub_split": "test"}, False),
    ],
)
@pytest.mark.parametrize("saved", [False, True])
def test_two_parts_of_one_data_set_are_apart_if_their_splits_are(tmp_path, public, shared, saved):
    (tmp_path / "dataset_dict.json").write_text("{}")
    path = str(tmp_path) if saved else "someone/set"
    assert bool(file_in_common(Private(name="any", path=path), Public(path=path, **public))) == shared


def test_one_file_may_hold_both_under_filters_that_exclude_each_other(fresh):
    def with_filters(private, public):
        path = fresh.parent / "private.parquet"
        return configure(
            fresh, private__where={"site": private}, public__corners={"path": path, "where": {"Site": public}}
        )

    require_public_apart(with_filters("a", ["b", "c"]))
    with pytest.raises(PrivacyRefusal):
        require_public_apart(with_filters("a", ["b", "A"]))
