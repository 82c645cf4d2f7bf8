"""Faults of the machine or of a checkpoint, which must cost neither budget nor a file."""

import errno
import io
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits

import mixmin
from mixmin.cli import main
from mixmin.data.disk_array import DiskArray
from mixmin.privacy.ledger import Ledger
from mixmin.training.scaling import principal_axes
from tests.tables import wards
from tests.text.encoders import notes, write_encoder
from tests.text.tiny import TOPICS, write_lines
from tests.tiny import configure


def test_axes_are_found_among_features_that_never_vary():
    rows = torch.randn(900, 300, generator=torch.Generator().manual_seed(0)) * (torch.arange(300) % 3 == 0)
    moment = rows.T @ rows / len(rows)
    values, axes = principal_axes(moment)
    torch.testing.assert_close(axes * values @ axes.T, moment, atol=1e-5, rtol=0)


def test_the_digits_with_their_constant_pixels_are_learned():
    inputs, labels = load_digits(return_X_y=True)
    model = mixmin.PrivateClassifier(epsilon=1, delta=1e-5, name="digits", classes=list(range(10)))
    model.fit(inputs[:600], labels[:600], public={"others": (inputs[900:], labels[900:])})
    assert model.score(inputs[600:900], labels[600:900]) > 0.8


def test_adapters_follow_ranges_that_were_bought(tmp_path):
    settings = {"public": {}, "model": {"name": "mlp"}, "finetune": {"method": "lora", "steps": 5}}
    release = mixmin.run(wards.write_run(tmp_path, 300, private={"columns": ["pulse"]}, **settings))
    assert not any("lora" in name for name in load_file(release / "model/model.safetensors"))


def test_a_release_may_lie_on_another_file_system(tmp_path, monkeypatch):
    replace = os.replace

    def within_one_system(source, target):
        if ("not-private" in Path(source).parts) != ("not-private" in Path(target).parts):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        replace(source, target)

    monkeypatch.setattr(os, "replace", within_one_system)
    path = wards.write_run(tmp_path, 300, finetune={"steps": 2})
    first = (mixmin.run(path) / "model/model.safetensors").read_bytes()
    release = mixmin.run(configure(path, finetune__clip_norm=2, finetune__learning_rate=0.1), rerun=True)
    assert (release / "model/model.safetensors").read_bytes() != first
    assert not list(release.rglob(".*"))


def test_rows_are_whole_although_the_system_reads_them_in_pieces(tmp_path, monkeypatch):
    class InPieces(io.FileIO):
        def readinto(self, buffer):
            return super().readinto(buffer[:7])

    rows = np.arange(60, dtype=np.float32).reshape(12, 5)
    DiskArray.write(tmp_path, [rows])
    array = DiskArray(tmp_path)
    monkeypatch.setattr(Path, "open", lambda path, *_, **__: InPieces(path))
    np.testing.assert_array_equal(array[np.array([3, 4, 5, 0])], rows[[3, 4, 5, 0]])


def test_predictions_replace_a_file_whole_or_not_at_all(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    release = mixmin.run(wards.write_run(tmp_path, 300, finetune={"steps": 2}))
    (out := tmp_path / "out.csv").write_text("earlier\n")
    monkeypatch.setattr("mixmin.commands.predict.spreadsheet_text", full_disk)
    assert main(["predict", f"--model={release}/model", f"{tmp_path}/private.csv", f"--out={out}"]) != 0
    assert out.read_text() == "earlier\n"


def test_a_checkpoint_whose_keys_do_not_match_is_refused_before_the_charge(tmp_path):
    file = write_encoder(tmp_path / "encoder", "bert") / "model.safetensors"
    save_file(
        {f"_orig_mod.{key}": one.clone() for key, one in load_file(file).items()}, file, {"format": "pt"}
    )
    write_lines(tmp_path / "notes.jsonl", notes(60, 0))
    private = {"name": "notes", "path": tmp_path / "notes.jsonl", "input": "note", "labels": "label"}
    config = {
        "task": "multiclass",
        "modality": "text",
        "output": tmp_path / "run",
        "private": private | {"classes": list(TOPICS)},
        "privacy": {"epsilon": 1, "delta": 1e-5},
        "model": {"name": str(file.parent)},
    }
    with pytest.raises(mixmin.InputError, match=r"would stay random.*_orig_mod"):
        mixmin.run(config)
    assert not Ledger(tmp_path / "ledger.sqlite").data_sets()
