"""Fashion-MNIST as a mixing problem: sources and targets are unions of its ten classes."""

from __future__ import annotations

import gzip
import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_expit
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
"""Where Debian's dataset-fashion-mnist installs the four IDX files."""

Classes = tuple[int, ...]
CLASS_NAMES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
_NUM_FEATURES = 40


@dataclass(frozen=True)
class Images:
    """Features and classes, a row for each image."""

    features: NDArray[np.float64]
    classes: NDArray[np.uint8]

    def belongs_to(self, union: Classes) -> NDArray[np.bool_]:
        return np.isin(self.classes, union)


def load_fashion(folder: Path, num_public: int = 4000) -> tuple[Images, Images]:
    """Public images from the test file and private ones from the training file, in the public PCA basis."""
    public_pixels, public_classes = _read_split(folder, "t10k")
    private_pixels, private_classes = _read_split(folder, "train")
    basis = PCA(_NUM_FEATURES, whiten=True, random_state=0).fit(public_pixels[:num_public])
    return (
        Images(basis.transform(public_pixels[:num_public]).astype(np.float64), public_classes[:num_public]),
        Images(basis.transform(private_pixels).astype(np.float64), private_classes),
    )


def choose_sources(count: int, exclude: tuple[Classes, ...], seed: int) -> list[Classes]:
    """The ten classes, then random unions of two to five, none in `exclude`. A longer list extends a shorter."""
    unions = [union for size in range(2, 6) for union in itertools.combinations(range(10), size)]
    shuffled = [unions[index] for index in np.random.default_rng(seed).permutation(len(unions))]
    singles = [(single,) for single in range(10)]
    return [source for source in singles + shuffled if source not in exclude][:count]


def proxy_logits(public: Images, sources: list[Classes], private: Images) -> NDArray[np.float64]:
    """[private images, sources]: the logit of a linear probe that was fitted to each source's public label."""
    probes = (LogisticRegression(max_iter=200).fit(public.features, public.belongs_to(s)) for s in sources)
    return np.stack([probe.decision_function(private.features) for probe in probes], axis=1)


def label_log_likelihoods(logits: NDArray[np.float64], labels: NDArray[np.bool_]) -> NDArray[np.float64]:
    """[records, outputs, k], from [records, k] logits and [records, outputs] labels."""
    return np.where(labels[..., None], log_expit(logits)[:, None], log_expit(-logits)[:, None])


def _read_split(folder: Path, split: str) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    pixels = _read_idx(folder / f"{split}-images-idx3-ubyte.gz", header_bytes=16).reshape(-1, 28 * 28)
    return pixels.astype(np.float32), _read_idx(folder / f"{split}-labels-idx1-ubyte.gz", header_bytes=8)


def _read_idx(path: Path, header_bytes: int) -> NDArray[np.uint8]:
    return np.frombuffer(gzip.decompress(path.read_bytes()), dtype=np.uint8, offset=header_bytes)
