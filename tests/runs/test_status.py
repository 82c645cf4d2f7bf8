"""What was paid for is never paid for again, and `check` knows as much as the stages do."""

import shutil

import pytest

import mixmin
from mixmin.cli import main
from mixmin.config.schema import Config
from mixmin.errors import Outdated
from mixmin.privacy.ledger import Ledger
from mixmin.runs.fingerprint import settings
from mixmin.storage import digest_files
from tests.runs.test_crashes import die
from tests.tiny import configure


def test_a_key_that_a_later_version_adds_counts_once_it_has_a_value(fresh):
    class Later(Config):
        novel: int | None = None

    config = configure(fresh)
    for stage in ("learn_weights", "pretrain", "finetune"):
        before = settings(config, stage)
        assert settings(Later.model_construct(**dict(config)), stage) == before
        assert settings(Later.model_construct(**dict(config), novel=1), stage) == before | {"novel": "1"}


def test_an_open_charge_outlives_the_private_folder(fresh, charges):
    die(configure(fresh), Ledger, "finish", 2)
    shutil.rmtree(fresh.parent / "run/private")
    mixmin.run(fresh)
    assert [charge.stage for charge in charges()] == ["learn_weights", "finetune"]


def test_a_deleted_backbone_comes_back_and_the_model_stays(finished, charges):
    release = finished.parent / "run/release"
    before = digest_files(release)
    shutil.rmtree(release / "backbone")
    assert digest_files(mixmin.run(finished)) == before
    assert len(charges()) == 2


def test_a_stray_file_in_the_backbone_is_named(finished, charges):
    (finished.parent / "run/release/backbone/notes.txt").write_text("mine")
    with pytest.raises(Outdated, match=r"notes\.txt"):
        mixmin.run(finished)
    assert len(charges()) == 2


def test_check_gives_the_total_that_the_rerun_then_has(finished, capsys):
    assert main(["check", "--config", str(finished), "--finetune.clip_norm=2"]) == 0
    said = capsys.readouterr()
    mixmin.run(configure(finished, finetune__clip_norm=2), rerun=True)
    total = Ledger(finished.parent / "ledger.sqlite").total("tiny").epsilon
    assert total > 1.02
    assert float(said.out.partition("will total ε = ")[2].split()[0]) == pytest.approx(total, abs=0.01)
    assert "finetune.clip_norm" in said.err


def test_a_pretraining_step_that_fails_is_found_before_the_first_charge(fresh, charges):
    model = {"model": {"name": "resnet18", "pretrained": False, "image_size": 8}}
    with pytest.raises(mixmin.InputError, match=r"pretrain\.batch_size"):
        mixmin.run(configure(fresh, pretrain__batch_size=1, **model))
    assert charges() == []
