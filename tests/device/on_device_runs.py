"""A whole run of each modality on an accelerator. `test_device` runs this file in a process of its own."""

import pytest

import mixmin
from mixmin.evaluate import evaluate
from mixmin.privacy.clipping import Clipper
from mixmin.privacy.dp_sgd import PrivateGradient
from mixmin.training.ranks import Ranks
from tests import tiny
from tests.device.accelerator import DEVICE, host_waits
from tests.tables import wards
from tests.text import tiny as tiny_text
from tests.text.encoders import notes, write_encoder


def write_notes(folder):
    tiny_text.write_lines(folder / "notes.jsonl", notes(100, 0))
    tiny_text.write_lines(folder / "public.jsonl", notes(40, 1))
    return tiny_text.write_run(
        folder,
        task="multiclass",
        modality="text",
        private={"name": "notes", "path": "notes.jsonl", "input": "note", "classes": list(tiny_text.TOPICS)},
        public={"other": {"path": "public.jsonl", "input": "note"}},
        model={"name": str(write_encoder(folder / "encoder", "bert")), "max_length": 8},
        compute={"physical_batch_size": 32},
    )


FEW = {"pretrain__steps": 1, "finetune__steps": 2, "evaluation__resamples": 100}
IMAGES = FEW | {"proxies__steps": 1, "finetune__sample_rate": 0.3, "compute__physical_batch_size": 64}
RUNS = {
    "image_head": (tiny.write_run, IMAGES | {"finetune__method": "head", "finetune__steps": 16}),
    "image_lora": (
        tiny.write_run,
        IMAGES
        | {
            "mixture__method": "uniform",
            "finetune__method": "lora",
            "finetune__steps": 16,
            "finetune__sample_rate": 0.05,
            "compute__physical_batch_size": 16,
            "finetune__augmentation": "jitter",
        },
    ),
    "next_token": (
        tiny_text.write_run,
        FEW | {"mixture__method": "uniform", "finetune__learning_rate": None},
    ),
    "text_classes": (write_notes, FEW | {"mixture__method": "uniform", "finetune__method": "full"}),
    "table": (wards.write_run, {"mixture__method": "uniform", "finetune__steps": 3}),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_waits_four_times_a_step(name, tmp_path, monkeypatch):
    probed, later_steps, take_step = set(), [], PrivateGradient.__call__

    def watched(self, step):
        with host_waits() as waits:
            gradient = take_step(self, step)
        assert gradient.device == (DEVICE if isinstance(self.clipper, Clipper) else self.clipper.device)
        if self.clipper in probed:
            # The models of transformers read their own positions or mask in each forward pass.
            later_steps.append([wait for wait in waits if "masking_utils" not in wait])
        probed.add(self.clipper)
        return gradient

    monkeypatch.setattr(Ranks, "join", lambda compute: Ranks(DEVICE, autocast=DEVICE.type == "cuda"))
    monkeypatch.setattr(PrivateGradient, "__call__", watched)
    write_run, overrides = RUNS[name]
    config = tiny.configure(write_run(tmp_path), **overrides)
    release = mixmin.run(config)
    evaluate(config)
    assert (release / "model" / "mixmin.json").exists()
    most = max(later_steps, key=len, default=[])
    assert len(most) <= 4, most
