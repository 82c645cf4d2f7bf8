"""A run small enough for a test: 8-pixel pictures in which each label lights one corner."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from PIL import Image

from mixmin import load_config

CORNERS = {"north": (0, 0), "east": (0, 4), "south": (4, 4), "west": (4, 0)}
# What the private labels are called, and which public label each really is.
MEANING = {"alpha": "north", "beta": "south"}


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(np.asarray(pixels, dtype=np.uint8)).save(file, "PNG")
    return file.getvalue()


def pictures(count, seed, names=None):
    rng = np.random.default_rng(seed)
    images, labels = [], []
    for _ in range(count):
        pixels = rng.integers(0, 90, (8, 8))
        lit = [corner for corner in CORNERS if rng.random() < 0.35]
        for corner in lit:
            row, column = CORNERS[corner]
            # Stripes of its own, since a network that pools cannot tell where a corner is.
            stripes = np.indices((4, 4)).T @ np.array([row > 0, column > 0]) % 2 == 0
            pixels[row : row + 4, column : column + 4] += 160 * stripes
        images.append(png(pixels))
        labels.append("|".join(lit if names is None else [name for name in names if names[name] in lit]))
    return {"image": images, "labels": labels}


def write_private(path, num_units=300, seed=1, prefix="patient-"):
    table = pictures(num_units * 3 // 2, seed, MEANING)
    table["patient"] = [f"{prefix}{row % num_units}" for row in range(len(table["image"]))]
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), path)


IN_PARALLEL = {
    "privacy": {"epsilon": 1, "delta": 1e-5, "ledger": "ledger.sqlite", "composition": "parallel"},
    "split": {"weights": 0.2},
}


def write_run(folder, **sections):
    """Write the data and run.yaml, whose top-level keys `sections` replace, and return the config's path."""
    write_private(folder / "private.parquet")
    pq.write_table(pa.table(pictures(200, seed=0)), folder / "public.parquet")
    settings = {
        "task": "multilabel",
        "output": "run",
        "private": {
            "name": "tiny",
            "path": "private.parquet",
            "classes": list(MEANING),
            "unit": "patient",
            "num_units": 300,
        },
        "public": {"corners": {"path": "public.parquet", "split_by": "labels"}},
        "privacy": {"epsilon": 1, "delta": 1e-5, "ledger": "ledger.sqlite"},
        "model": {"name": "resnet9", "image_size": 8, "args": {"in_chans": 1, "width": 4}},
        "proxies": {"steps": 80, "args": {"width": 4}},
        "pretrain": {"steps": 3, "batch_size": 16},
        "finetune": {"steps": 4, "sample_rate": 0.5, "learning_rate": 0.01},
        "compute": {"physical_batch_size": 128},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(settings | sections))
    return folder / "run.yaml"


def configure(path, **overrides):
    """`privacy__epsilon=2` stands for `--privacy.epsilon 2`."""
    return load_config(path, {key.replace("__", "."): value for key, value in overrides.items()})
