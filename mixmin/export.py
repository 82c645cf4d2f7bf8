"""A copy of a released model to hand over, with what its reader needs, and if asked as ONNX."""

from __future__ import annotations

import runpy
import shutil
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from mixmin.config.names import COLUMNS_BESIDE, DESCRIPTION, ONNX_INPUT, ONNX_OUTPUT
from mixmin.config.schema import Config
from mixmin.config.sections import Compute
from mixmin.data.images.shipped import PREPROCESSING, write_preprocessing
from mixmin.errors import InputError, explained
from mixmin.migration import read_description
from mixmin.predicting import predict, prediction_names
from mixmin.progress import log
from mixmin.runs.folder import BACKBONE, CARD, METRICS, MODEL, STATEMENT, SUMMARY, WEIGHTS
from mixmin.storage import copy, replacing

ONNX = "model.onnx"
_TOLERANCE = 1e-3
_USE = f"""
## ONNX

This needs only onnxruntime, numpy and Pillow. The outputs are those of `classes` in `{MODEL}/{DESCRIPTION}`.

```python
import runpy
import onnxruntime

session = onnxruntime.InferenceSession("{ONNX}")
preprocess = runpy.run_path("{MODEL}/{PREPROCESSING}")["preprocess"]

def predict(file):
    return session.run(["{ONNX_OUTPUT}"], {{"{ONNX_INPUT}": preprocess(file)[None]}})[0][0]
```
"""


def export(folder: Path, out: Path, config: Config | None, *, onnx: bool) -> None:
    """`out` appears whole. It follows from the release alone, so it has the same guarantee at no cost."""
    description = read_description(folder)
    takes_images = description.get("modality") == "image"
    if out.exists():
        raise InputError(f"--out: {out} exists; remove it, or name another folder")
    is_in_release = folder.name == MODEL and (folder.parent / STATEMENT).exists()
    if out.resolve().is_relative_to((folder.parent if is_in_release else folder).resolve()):
        raise InputError("--out: a later run would leave a copy in the release under the wrong statement")
    if onnx and (not takes_images or (folder / COLUMNS_BESIDE).exists()):
        raise InputError("--onnx: only image models can be exported as ONNX, without columns beside them")
    if onnx and not (find_spec("onnxscript") and find_spec("onnxruntime")):
        raise InputError("--onnx needs onnxscript and onnxruntime; install mixmin's extra `onnx`")
    with replacing(out) as partial:
        copy(folder, partial / MODEL)
        for name in (CARD, STATEMENT, SUMMARY, METRICS, WEIGHTS, BACKBONE) if is_in_release else ():
            if (folder.parent / name).exists():
                copy(folder.parent / name, partial / name)
        if takes_images and not (folder / PREPROCESSING).exists():
            write_preprocessing(partial / MODEL)
        if onnx:
            from mixmin.models.families import load_classifier
            from mixmin.models.onnx_model import save_onnx

            save_onnx(
                load_classifier(folder, config.model.name if config else None), description, partial / ONNX
            )
            _require_same_predictions(partial, prediction_names(description), description["shape"], config)
            with (partial / CARD).open("a", encoding="utf-8") as card:
                card.write(_USE)


def _require_same_predictions(out: Path, classes: list[str], shape: list[int], config: Config | None) -> None:
    """On made-up images, in a batch of another size than was traced."""
    import onnxruntime

    # Our own code, and not the folder's copy, which may have come from anywhere.
    with TemporaryDirectory() as name:
        scratch = Path(name)
        shutil.copyfile(out / MODEL / DESCRIPTION, scratch / DESCRIPTION)
        write_preprocessing(scratch)
        preprocess = runpy.run_path(str(scratch / PREPROCESSING))["preprocess"]
        files = [str(scratch / f"{seed}.npy") for seed in range(3)]
        for seed, file in enumerate(files):
            np.save(file, np.random.default_rng(seed).integers(256, size=shape[1:], dtype=np.uint8))
        rows = predict(
            out / MODEL, files, config and config.model_copy(update={"compute": Compute(device="cpu")})
        )
        ours = np.array([[row[name] for name in classes] for row in rows])
        inputs = np.stack([preprocess(file) for file in files])
    with explained("--onnx: onnxruntime cannot run this model"):
        (theirs,) = onnxruntime.InferenceSession(out / ONNX).run([ONNX_OUTPUT], {ONNX_INPUT: inputs})
    difference = np.abs(theirs - ours).max()
    if not difference <= _TOLERANCE * max(1, np.abs(ours).max()):
        raise InputError(
            f"--onnx: onnxruntime differs from `mixmin predict` by {difference:.2g}, so nothing is written"
        )
    log.info("onnxruntime agrees with `mixmin predict` to %.1g.", difference)
