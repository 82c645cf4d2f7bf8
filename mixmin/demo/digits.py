"""A private task and public sources, made from the handwritten digits that scikit-learn ships."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from sklearn.datasets import load_digits

TARGETS = {"looped": (0, 6, 8), "straight": (1, 7)}
"""Each is a union of digits, so no public source is the target itself."""
MEANING = (
    "The private labels are looped (0, 6, 8) and straight (1, 7). The public sources are the ten digits."
)

_NUM_PUBLIC = 600
_CONFIG = """\
# Private labels say whether a digit is looped (0, 6, 8) or straight (1, 7). Public ones name the digit.
task: multilabel
output: learned
private:
  name: digits-demo
  path: private.parquet
  classes: [looped, straight]
  blank: negative
  num_units: 1200
public:
  digit: {path: public.parquet, split_by: labels}
privacy: {epsilon: 1, delta: 1e-5, ledger: ledger.sqlite}
split: {test: 0.3}
model: {name: resnet9, image_size: 8, args: {in_chans: 1, width: 8}}
proxies: {steps: 150, args: {width: 8}}
pretrain: {steps: 150}
compute: {cache: cache, physical_batch_size: 256}
"""


def write_digits(folder: Path) -> Path:
    """Write the two tables and a config for them, and return the config's path."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = [_png(digits.images[row]) for row in order]
    values = digits.target[order].tolist()
    private = ["|".join(name for name, members in TARGETS.items() if value in members) for value in values]
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        pa.table({"image": images, "labels": list(map(str, values))})[:_NUM_PUBLIC], folder / "public.parquet"
    )
    pq.write_table(pa.table({"image": images, "labels": private})[_NUM_PUBLIC:], folder / "private.parquet")
    (folder / "run.yaml").write_text(_CONFIG, encoding="utf-8")
    return folder / "run.yaml"


def _png(pixels: np.ndarray[tuple[int, int], np.dtype[np.float64]]) -> bytes:
    file = io.BytesIO()
    Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(file, "PNG")
    return file.getvalue()
