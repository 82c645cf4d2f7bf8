"""Over random small tasks, shapes and settings: a run that has been charged ends, with finite predictions."""

import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mixmin
from mixmin import InputError, PrivacyRefusal
from mixmin.cli import main
from mixmin.privacy.ledger import Ledger
from tests.text.encoders import write_encoder
from tests.tiny import png

pytestmark = pytest.mark.slow

CLASSES = ["a", "b", "c"]
COLUMNS = {
    "normal": lambda rng, count: rng.normal(size=count),
    "constant": lambda rng, count: np.full(count, 3.0),
    "zero": lambda rng, count: np.zeros(count),
    "flag": lambda rng, count: (rng.random(count) < 0.05) * 1.0,
    "huge": lambda rng, count: rng.lognormal(10, 6, count),
    "tiny": lambda rng, count: rng.normal(size=count) * 1e-12,
    "mostly_missing": lambda rng, count: np.where(rng.random(count) < 0.9, np.nan, rng.normal(size=count)),
}


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def labels(rng, task, count):
    """Some tasks have a class that never occurs, or a label that never varies."""
    rate = pick(rng, 0.0, 0.03, 0.5, 1.0)
    if task == "regression":
        return rng.normal(size=count) * pick(rng, 0, 1, 1e6)
    if task == "binary":
        return (rng.random(count) < rate).astype(int)
    if task == "multiclass":
        return rng.choice(CLASSES, count, p=[rate, (1 - rate) * 0.9, (1 - rate) * 0.1])
    return ["|".join(name for name in CLASSES if rng.random() < rate) for _ in range(count)]


def random_run(rng, folder):
    modality, task = (
        pick(rng, "table", "table", "image", "text"),
        pick(rng, "binary", "multiclass", "multilabel", "regression"),
    )
    kinds = rng.choice(list(COLUMNS), pick(rng, 1, 3, 40))
    brightness = pick(rng, 1, 256)

    def write(name, count):
        if modality == "table":
            cells = {f"{kind}{at}": COLUMNS[kind](rng, count) for at, kind in enumerate(kinds)}
        elif modality == "image":
            cells = {"image": [png(rng.integers(brightness, size=(8, 8))) for _ in range(count)]}
        else:
            words = [rng.choice(["It", "was", "."], rng.integers(1, 30)) for _ in range(count)]
            cells = {"text": [" ".join([name[:2], *own]) for own in words]}
        owners = np.arange(count) // pick(rng, 1, 2) if rng.random() < 0.7 else rng.zipf(1.3, count)
        others = {"patient": [f"{name}{one}" for one in owners], "site": rng.choice(["n", "s"], count)}
        pq.write_table(pa.table(cells | others | {"y": labels(rng, task, count)}), folder / f"{name}.parquet")
        return {"path": str(folder / f"{name}.parquet"), "labels": "y"}, list(cells), len(set(owners))

    private, columns, num_units = write("private", pick(rng, 4, 60, 300))
    private |= {"name": "random", "unit": pick(rng, "patient", None), "blank": "negative"}
    private |= {"num_units": num_units} if rng.random() < 0.5 else {}
    if task == "regression":
        private |= {"label_range": [-3, 3], "blank": None}
    else:
        private["classes"] = ["y"] if task == "binary" else CLASSES
    if modality == "table":
        private["columns"], model = columns, {"name": pick(rng, "additive", "mlp")}
    elif modality == "image":
        model = {"name": "resnet9", "image_size": 8, "args": {"in_chans": 1, "width": 2}}
    else:
        model = {"name": str(write_encoder(folder / "encoder", "bert"))}
    public = write("public", pick(rng, 12, 120))[0] | {"split_by": "site", "blank": private["blank"]}
    finetune = {"steps": pick(rng, 1, 3, 17, 50), "sample_rate": pick(rng, 0.02, 0.25, 1)}
    finetune |= pick(
        rng, {}, {}, {"method": "full"}, {"method": "lora"}, {"method": "full", "refit_share": 0.3}
    )
    finetune |= pick(rng, {}, {}, {"learning_rate": 0.1}, {"clip_norm": 1e-3}, {"max_records_per_unit": 1})
    if modality != "table" and "method" in finetune:
        finetune["steps"] = min(finetune["steps"], 3)
    has_public = rng.random() < 0.6
    return {
        "task": task,
        "modality": modality,
        "output": folder / "run",
        "private": private,
        "privacy": {"epsilon": pick(rng, 0.05, 1, 30, math.inf), "delta": 1e-5, "insecure_seed": 0}
        | pick(rng, {}, {}, {"composition": "parallel"}),
        "model": model,
        "finetune": finetune,
    } | ({"public": {"other": public}, "pretrain": {"steps": 2}} if has_public else {})


@pytest.mark.parametrize("seed", range(30))
def test_a_run_that_is_charged_finishes(seed, tmp_path):
    rng = np.random.default_rng(seed)
    for attempt in range(20):
        (folder := tmp_path / str(attempt)).mkdir()
        try:
            release = mixmin.run(random_run(rng, folder))
        except (InputError, PrivacyRefusal) as refusal:
            assert not Ledger(tmp_path / "ledger.sqlite").data_sets(), refusal  # noqa: PT017
            continue
        out = folder / "predicted.csv"
        assert (
            main(["predict", "--model", f"{release}/model", f"{folder}/private.parquet", f"--out={out}"]) == 0
        )
        predictions = pd.read_csv(out).iloc[:, 1:].drop(columns="patient", errors="ignore")
        assert predictions.size
        assert np.isfinite(predictions.to_numpy(float)).all()
        return
    pytest.fail("every run was refused")
