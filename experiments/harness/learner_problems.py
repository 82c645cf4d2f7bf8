"""The problems that the learner is measured on: log-likelihoods under cheap proxies, from real data."""

from __future__ import annotations

import gzip
import io
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image
from scipy.special import expit
from sklearn.cluster import MiniBatchKMeans
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from experiments.harness.datasets.fashion import Classes, read_fashion
from mixmin.mixture import Likelihood
from mixmin.mixture.scores import Array
from proxies.calibration import NUM_FOLDS, CalibratedProxy
from proxies.probe import LinearProbe

_CHUNK_WORDS = 50
_SMOOTHING_WORDS = 2000


@dataclass(frozen=True, eq=False)
class Problem:
    """[records, outputs, k] log-likelihoods, an integer unit for each record, and [outputs, k] weights."""

    log_likelihoods: Array
    units: NDArray[np.intp]
    prior: Array
    likelihood: Likelihood = "label"

    @classmethod
    def from_uniform(
        cls, log_likelihoods: Array, units: NDArray[np.intp], likelihood: Likelihood = "label"
    ) -> Problem:
        return cls(
            log_likelihoods,
            units,
            np.full(log_likelihoods.shape[1:], 1 / log_likelihoods.shape[2]),
            likelihood,
        )

    @property
    def num_units(self) -> int:
        return len(np.unique(self.units))

    def of_units(self, chosen: NDArray[np.intp]) -> Problem:
        rows = np.isin(self.units, chosen)
        return Problem(self.log_likelihoods[rows], self.units[rows], self.prior, self.likelihood)

    def draw(self, num_units: int, seed: int) -> Problem:
        return self.of_units(np.random.default_rng(seed).permutation(np.unique(self.units))[:num_units])

    def busiest(self, num_units: int) -> Problem:
        return self.of_units(np.argsort(-np.bincount(self.units), kind="stable")[:num_units])


def label_log_likelihoods(probabilities: Array, labels: NDArray[np.bool_]) -> Array:
    """[records, outputs, k], from [records, k] probabilities of a positive and [records, outputs] labels."""
    return np.log(np.where(labels[..., None], probabilities[:, None], 1 - probabilities[:, None]))


class FashionProbes:
    """Logistic probes on 40 principal components of 4,000 public images, scored on 10,000 other images."""

    def __init__(self, folder: Path, sources: list[Classes]) -> None:
        public, public_classes = (part[:4000] for part in read_fashion("t10k", folder))
        private, self.classes = (part[:10_000] for part in read_fashion("train", folder))
        basis = PCA(40, whiten=True, random_state=0)
        fitted = basis.fit_transform(public.reshape(len(public), -1).astype(np.float32))
        scored = basis.transform(private.reshape(len(private), -1).astype(np.float32))
        probes = (LogisticRegression(max_iter=200).fit(fitted, np.isin(public_classes, s)) for s in sources)
        self.logits = np.stack([probe.decision_function(scored) for probe in probes], axis=1).astype(float)

    def problem(
        self, target: Classes, num_sources: int, *, sharpness: float = 1, prevalence: float | None = None
    ) -> Problem:
        """Each image is a unit, labelled by whether its class is in `target`.

        Args:
            sharpness: multiplies the logits. Above 1 the proxies are overconfident, and below 1 timid.
            prevalence: drops positives until they are this share of the images.
        """
        labels = np.isin(self.classes, target)
        most_positives = np.inf if prevalence is None else (~labels).sum() * prevalence / (1 - prevalence)
        kept = ~labels | (np.cumsum(labels) <= most_positives)
        probabilities = expit(np.clip(sharpness * self.logits[kept, :num_sources], -30, 30))
        return Problem.from_uniform(
            label_log_likelihoods(probabilities, labels[kept, None]), np.arange(kept.sum())
        )


def xray_problems(folder: Path, max_images: int | None = None) -> dict[str, Problem]:
    """NIH's 14 findings at once, per patient, from a uniform prior and from one that has 90% on the namesake.

    The sources are the labels of nih_public.parquet and kermany.parquet, by probes on 16 × 16 pixels.
    """
    pixels, names, patients = _read_xrays(folder / "nih_private.parquet", max_images)
    findings = sorted(set().union(*names) - {"No Finding"})
    sources, probabilities = [], []
    for file in ("nih_public.parquet", "kermany.parquet"):
        public_pixels, public_names, groups = _read_xrays(folder / file, max_images)
        labels = sorted(set().union(*public_names))
        proxy = CalibratedProxy(LinearProbe, NUM_FOLDS)
        proxy.fit(public_pixels, _indicators(public_names, labels).astype(np.int8), groups)
        sources += labels
        probabilities.append(proxy.probabilities(pixels))
    log_likelihoods = label_log_likelihoods(np.hstack(probabilities), _indicators(names, findings))
    uniform = Problem.from_uniform(log_likelihoods, patients)
    by_name = 0.9 * np.equal.outer(findings, sources) + 0.1 * uniform.prior
    return {"uniform": uniform, "by_name": Problem(log_likelihoods, patients, by_name)}


def _read_xrays(path: Path, max_images: int | None) -> tuple[Array, list[set[str]], NDArray[np.intp]]:
    table = pq.read_table(path).slice(0, max_images).to_pydict()
    images = (Image.open(io.BytesIO(image["bytes"])).reduce(8) for image in table["image"])
    pixels = np.array([np.asarray(image).ravel() for image in images], dtype=np.float64)
    pixels = (pixels - pixels.mean(axis=1, keepdims=True)) / pixels.std(axis=1, keepdims=True)
    return pixels, [set(cell.split("|")) for cell in table["labels"]], _numbered(table["patient_id"])


def _indicators(names: list[set[str]], labels: list[str]) -> NDArray[np.bool_]:
    return np.array([[label in row for label in labels] for row in names])


def _numbered(ids: list[Any]) -> NDArray[np.intp]:
    return np.unique(ids, return_inverse=True)[1]


class MailCorpus:
    """Word counts of Enron's mail, and of 50-word chunks of the public sets in the public vocabulary."""

    def __init__(self, folder: Path, chunks_per_set: int = 4000, max_emails: int | None = None) -> None:
        files = sorted((folder / "public").glob("*.jsonl.gz"))
        chunks = [chunk for file in files for chunk in itertools.islice(_chunks(file), chunks_per_set)]
        counter = CountVectorizer(token_pattern=r"\w+|[^\w\s]", max_features=8192, dtype=np.float32)
        self._public = counter.fit_transform(chunks)
        tfidf = TfidfTransformer(sublinear_tf=True).fit_transform(self._public)
        self._topics = normalize(TruncatedSVD(64, n_iter=2, random_state=0).fit_transform(tfidf))
        mail = pq.read_table(folder / "enron.parquet").slice(0, max_emails).to_pydict()
        self._mail, self._senders = counter.transform(mail["text"]), _numbered(mail["user_id"])

    def problem(self, num_sources: int, seed: int) -> Problem:
        """Sources are k-means clusters of the chunks, and proxies their smoothed unigram models."""
        clusters = MiniBatchKMeans(num_sources, n_init=1, random_state=seed).fit_predict(self._topics)
        counts = np.vstack(
            [self._public[clusters == cluster].sum(axis=0).A for cluster in range(num_sources)]
        )
        counts += _SMOOTHING_WORDS * counts.sum(axis=0) / counts.sum()
        log_likelihoods = self._mail @ np.log(counts / counts.sum(axis=1, keepdims=True), dtype=np.float64).T
        return Problem.from_uniform(log_likelihoods[:, None], self._senders, "sequence")


def _chunks(path: Path) -> Iterator[str]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        for line in lines:
            words = json.loads(line)["text"].split()
            for start in range(0, len(words) - _CHUNK_WORDS + 1, _CHUNK_WORDS):
                yield " ".join(words[start : start + _CHUNK_WORDS])
