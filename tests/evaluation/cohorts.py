"""Simulated test sets whose true AUROC is known."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import expit, ndtr

from mixmin.evaluation.classification import Classification
from mixmin.evaluation.measure import Scored
from tests.tiny import write_private


def true_auroc(separation):
    return ndtr(np.asarray(separation) / np.sqrt(2))


def cohort(rng, num_units, separations=(1.0,), rate=0.3, most_records=1):
    """Calibrated chances. A unit's records share their labels and most of their scores' noise."""
    owners = np.repeat(np.arange(num_units), rng.integers(1, most_records + 1, num_units))
    separations, shape = np.array(separations), (num_units, len(separations))
    labels = (rng.random(shape) < rate).astype(np.int8)[owners]
    noise = 0.8**0.5 * rng.normal(size=shape)[owners] + 0.2**0.5 * rng.normal(size=labels.shape)
    logits = separations * (noise + separations * (labels - 0.5)) + np.log(rate / (1 - rate))
    return Scored(expit(logits), labels, owners, num_units)


def measure_of(scored, exclusive=False):
    return Classification(tuple("abcdefgh"[: scored.labels.shape[1]]), exclusive)


def covers(found, truth):
    return found["low"] <= truth <= found["high"]


def write_patients(path, num_units, sexes=("F", "M"), **how):
    write_private(path, num_units, **how)
    table = pq.read_table(path)
    numbers = np.arange(len(table)) % num_units
    table = table.append_column("sex", pa.array([sexes[number % len(sexes)] for number in numbers]))
    pq.write_table(table.append_column("age", pa.array(20 + numbers % 53)), path)
