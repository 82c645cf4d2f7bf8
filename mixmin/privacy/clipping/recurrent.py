"""torch's recurrent layers, for which vmap has no rule, as two linear maps and a recurrence over rows.

Guarantee: each operation here makes a row from that row alone. The weights get their gradients only through
`linear`, once for all time steps, so that they need no rule of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mixmin.privacy.clipping.dropout import Function

Linear = Callable[..., Any]
ByRows = Callable[..., Sequence[Tensor]]
"""Calls a function with all records' rows of some tensors, and deals out the rows that it returns."""


def _gru(inputs: Tensor, hidden: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
    size = 2 * state[0].shape[1]
    (gates, new), (own_gates, own_new) = (one.split(size, dim=1) for one in (inputs, hidden))
    reset, kept = (gates + own_gates).sigmoid().chunk(2, dim=1)
    return [torch.addcmul(new, reset, own_new).tanh().lerp(state[0], kept)]


def _lstm(inputs: Tensor, hidden: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
    taken, kept, new, shown = (inputs + hidden).chunk(4, dim=1)
    cell = torch.addcmul(kept.sigmoid() * state[1], taken.sigmoid(), new.tanh())
    return [shown.sigmoid() * cell.tanh(), cell]


CELLS: dict[Function, Callable[[Tensor, Tensor, Sequence[Tensor]], Sequence[Tensor]]] = {
    torch.gru: _gru,
    torch.lstm: _lstm,
    torch.rnn_tanh: lambda inputs, hidden, _: [(inputs + hidden).tanh()],
    torch.rnn_relu: lambda inputs, hidden, _: [(inputs + hidden).relu()],
}


def is_plain(args: Sequence[Any]) -> bool:
    """Neither packed nor projected."""
    if len(args) != 9 or not isinstance(args[3], bool):
        return False
    return bool(len(args[2]) == (2 + 2 * args[3]) * args[4] * (1 + args[7]))


def recurrent(func: Function, args: Sequence[Any], linear: Linear, by_rows: ByRows) -> tuple[Tensor, ...]:
    """What `func(*args)` gives, without dropout."""
    inputs, initial, weights, has_biases, num_layers, _, _, both_ways, batch_first = args
    inputs, size = inputs if batch_first else inputs.transpose(0, 1), 2 + 2 * has_biases
    initial, last = [initial] if isinstance(initial, Tensor) else initial, list[Sequence[Tensor]]()
    for _ in range(num_layers):
        outputs = []
        for is_reversed in (False, True)[: 1 + both_ways]:
            own, state = weights[len(last) * size :][:size], [one[len(last)] for one in initial]
            found, *state = _one_way(
                func, inputs.flip(1) if is_reversed else inputs, state, own, linear, by_rows
            )
            outputs.append(found.flip(1) if is_reversed else found)
            last.append(state)
        inputs = torch.cat(outputs, dim=2) if both_ways else outputs[0]
    return inputs if batch_first else inputs.transpose(0, 1), *map(torch.stack, zip(*last, strict=True))


def _one_way(
    func: Function,
    inputs: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    linear: Linear,
    by_rows: ByRows,
) -> Sequence[Tensor]:
    """torch's own kernel gives the states. They are then computed again, for the sake of their gradients."""
    fixed = [weight.detach() for weight in weights]
    with torch.no_grad():
        found = by_rows(partial(_fused, func, fixed), inputs, *state)
        earlier = torch.cat([state[0][:, None], found[0][:, :-1]], dim=1)
    if not torch.is_grad_enabled():
        return found
    gates = linear(inputs, *weights[::2]), linear(earlier, *weights[1::2])
    return by_rows(partial(_unrolled, func, fixed[1]), *gates, *state)


def _fused(func: Function, weights: Sequence[Tensor], inputs: Tensor, *state: Tensor) -> Sequence[Tensor]:
    initial = [one[None].contiguous() for one in state]
    settings = len(weights) == 4, 1, 0.0, False, False, True
    outputs, *last = func(inputs, initial if len(state) > 1 else initial[0], weights, *settings)
    return [outputs, *(one[0] for one in last)]


def _unrolled(
    func: Function, weight: Tensor, inputs: Tensor, hidden: Tensor, *first: Tensor
) -> Sequence[Tensor]:
    state: Sequence[Tensor] = [one.to(inputs.dtype) for one in first]
    outputs, weight = [], weight.T.to(inputs.dtype)
    for of_input, of_state in zip(
        *(one.transpose(0, 1).contiguous().unbind() for one in (inputs, hidden)), strict=True
    ):
        # The term is 0, and carries the gradient back to the last state.
        state = CELLS[func](of_input, torch.addmm(of_state, state[0] - state[0].detach(), weight), state)
        outputs.append(state[0])
    return [torch.stack(outputs, dim=1), *state]
