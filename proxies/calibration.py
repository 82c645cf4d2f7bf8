"""Scores to probabilities, fitted on public records that the proxy did not train on.

The mixture is learned from likelihoods, so an overconfident proxy would lose to a useless one.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from proxies.base import Block, Indices, Inputs, Labels, Proxy, State, Subset, in_batches

NUM_FOLDS = 5
_LEAST_PROBABILITY = 1e-4
_BATCH_SIZE = 64


class CalibratedProxy:
    """Holds out each of the first `num_models` folds in turn, and averages the models that result.

    All five suit a cheap proxy: every record then helps to calibrate, which rare labels need.
    """

    def __init__(self, make: Callable[[], Proxy], num_models: int = 1, seed: int = 0) -> None:
        self._models = [make() for _ in range(num_models)]
        self._seed = seed
        self._slope = self._intercept = np.empty(0)

    @property
    def num_labels(self) -> int:
        return len(self._slope)

    def fit(self, inputs: Inputs, labels: Labels, groups: Indices) -> None:
        """Records of one group, such as one patient's, are held out together."""
        if groups.max() + 1 < NUM_FOLDS:
            groups = np.arange(len(inputs))
        folds = np.random.default_rng(self._seed).permutation(groups.max() + 1)[groups] % NUM_FOLDS
        scores = np.full(labels.shape, np.nan)
        for fold, model in enumerate(self._models):
            held_out = folds == fold
            training = np.flatnonzero(~held_out if not held_out.all() else held_out)
            model.fit(Subset(inputs, training), labels[training])
            if held_out.any():
                batches = in_batches(Subset(inputs, np.flatnonzero(held_out)), _BATCH_SIZE)
                scores[held_out] = np.concatenate([model.scores(batch) for batch in batches])
        usable = np.isfinite(scores) & (labels >= 0)
        lines = [_platt(scores[known, label], labels[known, label]) for label, known in enumerate(usable.T)]
        self._slope, self._intercept = np.array(lines).T.copy()

    def probabilities(self, batch: Block) -> NDArray[np.float64]:
        """[records, labels]: the probability that each label is positive, kept away from 0 and 1."""
        scores = np.mean([model.scores(batch) for model in self._models], axis=0)
        probabilities = expit(self._slope * scores + self._intercept)
        return np.asarray(np.clip(probabilities, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))

    def state_dict(self) -> State:
        state = {"slope": self._slope, "intercept": self._intercept}
        for index, model in enumerate(self._models):
            state |= {f"{index}.{name}": value for name, value in model.state_dict().items()}
        return state

    def load_state_dict(self, state: State) -> None:
        self._slope, self._intercept = state["slope"], state["intercept"]
        for index, model in enumerate(self._models):
            prefix = f"{index}."
            model.load_state_dict(
                {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
            )


def _platt(scores: NDArray[np.float64], labels: Labels) -> tuple[float, float]:
    """Slope and intercept by Platt's method (1999), whose softened targets keep both finite."""
    positives, negatives = int((labels == 1).sum()), int((labels == 0).sum())
    base_rate = 0.0, float(logit((positives + 0.5) / (positives + negatives + 1)))
    if not positives or not negatives or not scores.std() > 0:
        return base_rate
    targets = np.where(labels == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    standard = (scores - scores.mean()) / scores.std()
    # A tenth of the default penalty, whose argument has another name from scikit-learn 1.10 on.
    weights = 10 * np.concatenate([targets, 1 - targets])
    fitted = LogisticRegression().fit(np.tile(standard, 2)[:, None], np.repeat([1, 0], len(scores)), weights)
    slope = float(fitted.coef_[0, 0] / scores.std())
    # A proxy that ranks worse than chance has learned nothing, and only its base rate is worth keeping.
    return (slope, float(fitted.intercept_[0] - slope * scores.mean())) if slope > 0 else base_rate
