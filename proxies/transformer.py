"""A small trained language model for each source, as published."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

from proxies.base import Indices, Inputs, State
from proxies.network import Batch, Train
from proxies.text import PAD, Windows

_WINDOWS_AT_ONCE = 32


class TransformerProxies:
    """`make` gives a new causal language model, which is called like those of transformers."""

    def __init__(self, make: Callable[[], nn.Module], train: Train) -> None:
        self._make, self._train = make, train
        self._modules = nn.ModuleList()

    def fit(self, sources: Sequence[Inputs]) -> None:
        self._modules = nn.ModuleList(self._make().eval() for _ in sources)
        for module, source in zip(self._modules, sources, strict=True):

            def load(rows: Indices, source: Inputs = source) -> Batch:
                return {"tokens": torch.from_numpy(source[rows])}

            self._train(module, window_loss, load, len(source))

    @torch.no_grad()
    def log_likelihoods(self, windows: Windows) -> NDArray[np.float64]:
        parts = torch.from_numpy(windows).to(next(self._modules.parameters()).device).split(_WINDOWS_AT_ONCE)
        losses = [torch.cat([summed_loss(module, part) for part in parts]) for module in self._modules]
        return -torch.stack(losses, dim=1).double().cpu().numpy()

    def state_dict(self) -> State:
        state = {name: value.cpu().numpy() for name, value in self._modules.state_dict().items()}
        return state | {"num_sources": np.array([len(self._modules)])}

    def load_state_dict(self, state: State) -> None:
        self._modules = nn.ModuleList(self._make().eval() for _ in range(state["num_sources"][0]))
        self._modules.load_state_dict(
            {name: torch.tensor(value) for name, value in state.items() if name != "num_sources"}
        )


def summed_loss(
    module: nn.Module, windows: torch.Tensor, targets: torch.Tensor | None = None
) -> torch.Tensor:
    """Each window's loss in nats. Padding comes last, so a causal model needs no mask to ignore it.

    `targets` are the windows with `PAD` for the tokens that are only context.
    """
    logits = module(input_ids=windows[:, :-1].clamp(min=0), use_cache=False).logits
    targets = (windows if targets is None else targets)[:, 1:]
    losses = functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=PAD, reduction="none"
    )
    return losses.view_as(targets).sum(dim=1)


def window_loss(module: nn.Module, batch: Batch) -> torch.Tensor:
    """The loss per token of a full window, or per `divisor`. A short text has fewer tokens, and so counts
    for less."""
    tokens = batch["tokens"]
    return summed_loss(module, tokens, batch.get("targets")) / batch.get("divisor", tokens.shape[1] - 1)
