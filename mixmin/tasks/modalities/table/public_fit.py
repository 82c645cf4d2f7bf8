"""Fitting a table's start on public rows: penalised additive curves, and boosted trees where they win."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import minimize
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor, nn

from mixmin.models.table_network import MOST_TREES, Encoding, Start
from mixmin.models.table_release import TREE_DEPTH
from mixmin.privacy.clipping import Batch, Loss
from mixmin.tasks.base import Array

_PENALTIES = (100.0, 20.0, 4.0, 0.8)
_PENALTY_OF_THE_BIAS, _USUAL_CURVATURE = 0.01, 0.15
_ITERATIONS = 20
_TREE_ROWS, _LEAST_LEAF, _LEAF_PENALTY, _SHRINKAGE, _PATIENCE = 12_000, 30, 20.0, 0.25, 6
_COLUMNS_TRIED = 8
# In standard errors on the held-out rows. Another site repays a closer fit less than these rows do.
_FOR_A_SMALLER_PENALTY, _FOR_LESS_POOLING, _FOR_TREES = 1.0, 2.0, 3.0


@dataclass(frozen=True)
class Rows:
    """Public rows on the CPU. `batch` holds their cells as `inputs`, and what the loss reads."""

    batch: Batch
    weights: Tensor
    loss: Loss
    encoding: Encoding

    def select(self, chosen: Tensor) -> Rows:
        batch = {name: values[chosen] for name, values in self.batch.items()}
        return Rows(batch, self.weights[chosen], self.loss, self.encoding)

    @property
    def cells(self) -> Tensor:
        return self.batch["inputs"]

    @cached_property
    def features(self) -> Tensor:
        return torch.cat([self.encoding(part, with_categories=False) for part in self.cells.split(4096)])

    def losses(self, outputs: Tensor) -> Tensor:
        return self.weights * self.loss(nn.Identity(), self.batch | {"inputs": outputs})


def best_pooled(start: Start, rows: Rows, held_out: Tensor, weightings: Sequence[Tensor]) -> Rows:
    """`rows` under the first of `weightings`, unless a later one predicts their own held-out part better.

    A mixture that rests on a few small sites has few rows, and the other sites' may do more good than harm.
    """
    chosen, best, held = weightings[0], None, rows.select(held_out)
    for weights in weightings if len(weightings) > 1 else ():
        fit_additive(
            trial := deepcopy(start), replace(rows, weights=weights).select(~held_out), _PENALTIES[1]
        )
        losses = held.losses(trial(held.cells, held.features))
        if best is None or _is_better(losses, best, _FOR_LESS_POOLING):
            chosen, best = weights, losses
    return replace(rows, weights=chosen)


def fit_public(start: Start, rows: Rows, held_out: Tensor, *, trees: bool, seed: int) -> None:
    """The penalty and the number of trees are chosen on the `held_out` rows."""
    training, held = rows.select(~held_out), rows.select(held_out)
    chosen, best, state = _PENALTIES[0], None, {}
    for penalty in _PENALTIES:
        fit_additive(start, training, penalty)
        losses = held.losses(start(held.cells, held.features))
        if best is not None and not _is_better(losses, best, _FOR_A_SMALLER_PENALTY):
            start.load_state_dict(state)
            break
        chosen, best, state = penalty, losses, deepcopy(start.state_dict())
    if not (trees and _boost(start, training, held, seed)):
        fit_additive(start, rows, chosen)


def fit_additive(start: Start, rows: Rows, penalty: float) -> None:
    """Minimise the summed loss plus `penalty` × ‖slopes, effects‖² / 2 by L-BFGS, from where they stand."""
    features, weights, categories = rows.features, rows.weights, start.categories(rows.cells).numpy()
    ends = categories.shape[1] * np.arange(len(categories) + 1)
    known = (categories > 0).astype(np.float32).ravel()
    one_hot = sparse.csr_array((known, categories.ravel(), ends), shape=(len(categories), len(start.effects)))
    fitted = start.slopes, start.effects, start.bias[None]
    sizes = [len(own) for own in fitted]
    penalties = torch.full((sum(sizes), 1), penalty)
    penalties[-1] = _PENALTY_OF_THE_BIAS

    def transposed(inputs: Tensor, by_row: Tensor) -> Tensor:
        return torch.cat(
            [(by_row.T @ inputs).T, torch.from_numpy(one_hot.T @ by_row.numpy()), by_row.sum(0)[None]]
        )

    # Dividing by the root of its curvature lets a rare category converge as fast as a common one.
    scales = (_USUAL_CURVATURE * transposed(features.square(), weights[:, None]) + penalties).rsqrt()

    def unscaled(scaled: Array) -> Tensor:
        return torch.from_numpy(scaled).float().view(len(scales), -1) * scales

    def objective(scaled: Array) -> tuple[float, Array]:
        values = unscaled(scaled)
        slopes, effects, bias = values.split(sizes)
        outputs = (bias + features @ slopes + torch.from_numpy(one_hot @ effects.numpy())).requires_grad_()
        with torch.enable_grad():
            loss = rows.losses(outputs).sum(dtype=torch.float64)
        gradient = transposed(features, torch.autograd.grad(loss, outputs)[0]) + penalties * values
        total = loss.item() + (penalties * values.square()).sum().item() / 2
        return total, (gradient * scales).double().flatten().numpy()

    first = (torch.cat(fitted) / scales).double().flatten().numpy()
    found = minimize(objective, first, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS})
    for own, values in zip(fitted, unscaled(found.x).split(sizes), strict=True):
        own.copy_(values)


def _boost(start: Start, training: Rows, held: Rows, seed: int) -> bool:
    """Newton boosting (Friedman, 2001) of what the curves leave. Returns whether any trees were kept."""
    if len(training.cells) < 4 * _LEAST_LEAF:
        return False
    outputs, held_outputs = (start(own.cells, own.features) for own in (training, held))
    ordered, held_ordered = start.ordered(training.cells), start.ordered(held.cells)
    without = best = held.losses(held_outputs)
    generator, num_trees = np.random.default_rng(seed), 0
    tried = min(math.ceil(ordered.shape[1] / 2), _COLUMNS_TRIED)
    for tree in range(MOST_TREES):
        gradients, curvatures = _derivatives(training.losses, outputs, generator)
        some = generator.permutation(len(ordered))[:_TREE_ROWS]
        weights = training.weights[some]
        grown = DecisionTreeRegressor(
            max_depth=TREE_DEPTH, min_samples_leaf=_LEAST_LEAF, max_features=tried, random_state=tree
        ).fit(ordered[some].numpy(), (gradients[some] / weights[:, None]).numpy(), weights.numpy())
        _copy_splits(grown.tree_, start.splits[tree], start.thresholds[tree])
        leaves = start.leaf(tree, ordered)
        slope, curvature = (
            torch.zeros_like(start.leaves[tree]).index_add_(0, leaves, own) for own in (gradients, curvatures)
        )
        start.leaves[tree] = -_SHRINKAGE * slope / (curvature.clamp(min=0) + _LEAF_PENALTY)
        outputs += start.leaves[tree, leaves]
        held_outputs += start.leaves[tree, start.leaf(tree, held_ordered)]
        if (losses := held.losses(held_outputs)).sum() < best.sum():
            best, num_trees = losses, tree + 1
        elif tree - num_trees >= _PATIENCE:
            break
    start.num_trees.fill_(num_trees if _is_better(best, without, _FOR_TREES) else 0)
    return bool(start.num_trees)


def _derivatives(
    losses: Callable[[Tensor], Tensor], outputs: Tensor, generator: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """The first in each output, and Hutchinson's estimate of the second, which is exact but for a softmax."""
    outputs = outputs.detach().requires_grad_()
    signs = torch.from_numpy(generator.choice(np.array([-1, 1], dtype=np.float32), outputs.shape))
    with torch.enable_grad():
        first = torch.autograd.grad(losses(outputs).sum(), outputs, create_graph=True)[0]
        return first.detach(), torch.autograd.grad(first, outputs, signs)[0] * signs


def _copy_splits(grown: Any, splits: Tensor, thresholds: Tensor, node: int = 0, place: int = 1) -> None:
    """Below a leaf that comes early, every row goes left."""
    if place == 1:
        thresholds.fill_(math.inf)
    if grown.children_left[node] >= 0:
        splits[place], thresholds[place] = int(grown.feature[node]), float(grown.threshold[node])
        _copy_splits(grown, splits, thresholds, grown.children_left[node], 2 * place)
        _copy_splits(grown, splits, thresholds, grown.children_right[node], 2 * place + 1)


def _is_better(losses: Tensor, others: Tensor, standard_errors: float) -> bool:
    gains = others - losses
    return len(gains) > 1 and bool(gains.mean() > standard_errors * gains.std() / math.sqrt(len(gains)))
