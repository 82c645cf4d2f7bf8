"""Adam for gradients that hold noise of a known size."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch


class NoiseCorrectedAdam(torch.optim.Optimizer):
    """Takes the noise's variance out of the second moment, as DP-AdamBC does.

    What is left cannot be told from nothing where it is less than that variance, so it is not allowed below.
    A weight whose gradient is all noise then drifts by `lr × √steps`, which the step size relies on.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], *, betas: tuple[float, float], noise: float) -> None:
        super().__init__(groups, {"lr": 0.0})
        self._betas, self._variance = betas, noise**2

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        first, second = self._betas
        for group in self.param_groups:
            for parameter in group["params"]:
                state, gradient = self.state[parameter], parameter.grad
                if not state:
                    state["step"] = torch.zeros(())
                    state["exp_avg"], state["exp_avg_sq"] = (
                        torch.zeros_like(gradient),
                        torch.zeros_like(gradient),
                    )
                steps = float(state["step"].add_(1))
                state["exp_avg"].lerp_(gradient, 1 - first)
                state["exp_avg_sq"].mul_(second).addcmul_(gradient, gradient, value=1 - second)
                moment = state["exp_avg_sq"] / (1 - second**steps)
                size = moment.sub_(self._variance).clamp_(min=self._variance).sqrt_()
                parameter.addcdiv_(state["exp_avg"], size, value=-group["lr"] / (1 - first**steps))
