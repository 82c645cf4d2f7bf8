"""The chest X-rays that several studies share. docs/results.md says what the folder holds."""

from __future__ import annotations

import argparse
from pathlib import Path

from experiments.harness.bench import Bench, Changes, add_bench_options, seeded, varied
from experiments.harness.results import CONFIGS, study_parser
from mixmin import load_config
from mixmin.config.schema import Config, Model
from mixmin.errors import InputError

PRIVATE, PUBLIC, KERMANY = "nih_private.parquet", "nih_public.parquet", "kermany.parquet"
FINDINGS = ("Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Effusion")
"""The five that CheXpert's benchmark scores."""

TINY_MODEL = Model(name="resnet9", image_size=8, args={"in_chans": 1, "width": 4})
# A full batch needs no numerical accountant, which would take most of a quick run's time.
FEW_STEPS: Changes = {"pretrain.steps": 4, "finetune.steps": 2, "finetune.sample_rate": 1}


def xray_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = study_parser(name, description)
    add_bench_options(parser)
    parser.add_argument("--xrays", type=Path, help=f"the folder with {PRIVATE}, {PUBLIC} and {KERMANY}")
    return parser


def xray_config(options: argparse.Namespace, bench: Bench) -> Config:
    """configs/nih.yaml, on the folder that the options name."""
    folder: Path | None = options.xrays
    if folder is None:
        raise InputError("name the folder of X-rays with --xrays; docs/results.md says what it holds")
    paths = {"private.path": PRIVATE, "public.nih.path": PUBLIC, "public.kermany.path": KERMANY}
    if missing := [name for name in paths.values() if not (folder / name).is_file()]:
        raise InputError(f"--xrays: {folder} has no {missing[0]}")
    config = load_config(CONFIGS / "nih.yaml", {key: folder / name for key, name in paths.items()})
    return varied(config, FEW_STEPS, random_start(bench, config, TINY_MODEL)) if options.quick else config


def only_nih(config: Config) -> Changes:
    return {"public": {"nih": config.public["nih"].model_dump(exclude_unset=True)}}


def only(finding: str) -> Changes:
    return {"task": "binary", "private.classes": [finding]}


def random_start(bench: Bench, config: Config, model: Model) -> Changes:
    """Untrained weights in a folder, so that they are the same for every seed and encode each image once."""
    untrained = {"model": model.model_dump(), "mixture.method": "uniform", "pretrain.steps": 0}
    # A start with other classes gets a new head, as a published one does.
    with bench.open(varied(config, untrained, only("any"), seeded(0))) as run:
        return starting_from(bench.pretrain(run), model.image_size)


def starting_from(name: str | Path, image_size: int | None) -> Changes:
    return {"model": {"name": str(name), "pretrained": True, "image_size": image_size}}


def trained_on_public_xrays(bench: Bench, config: Config, steps: int) -> Changes:
    """The config's model, after all of it has been trained on the public labels of the classes' names."""
    by_name = {"mixture.method": "fixed", "mixture.prior": "by_name"}
    schedule = {"pretrain": {"method": "full", "steps": steps, "augmentation": "jitter"}}
    with bench.open(varied(config, by_name, schedule, seeded(0))) as run:
        return starting_from(bench.pretrain(run), config.model.image_size)
