"""A linear probe on frozen features."""

from __future__ import annotations

import numpy as np
from sklearn.linear_model import RidgeCV

from proxies.base import Block, Inputs, Labels, State

_MAX_RECORDS = 20_000
_PENALTIES = np.logspace(-1, 4, 11)


class LinearProbe:
    """Least squares, with each label's penalty chosen by leave-one-out error. One SVD serves all labels."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._state: State = {}

    def fit(self, inputs: Inputs, labels: Labels) -> None:
        rows = np.sort(np.random.default_rng(self._seed).permutation(len(inputs))[:_MAX_RECORDS])
        features, labels = inputs[rows].astype(np.float64), labels[rows]
        penalties = _PENALTIES * max(features.var(axis=0).sum(), 1e-12)
        weight, bias = np.zeros((labels.shape[1], features.shape[1])), np.zeros(labels.shape[1])
        patterns, pattern_of = np.unique(labels.T >= 0, axis=0, return_inverse=True)
        for pattern, known in enumerate(patterns):
            columns = np.flatnonzero(pattern_of == pattern)
            if known.sum() >= 2:
                ridge = RidgeCV(alphas=penalties, alpha_per_target=True)
                ridge.fit(features[known], labels[known][:, columns].astype(np.float64))
                weight[columns], bias[columns] = ridge.coef_, ridge.intercept_
        self._state = {"weight": weight, "bias": bias}

    def scores(self, batch: Block) -> Block:
        return np.asarray(batch @ self._state["weight"].T + self._state["bias"])

    def state_dict(self) -> State:
        return self._state

    def load_state_dict(self, state: State) -> None:
        self._state = state
