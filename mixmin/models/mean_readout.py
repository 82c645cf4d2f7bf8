"""`model.readout: mean`: the head reads the mean state of a text's tokens, as a sentence encoder is meant to.

A sequence classifier reads the state of its first token. So the encoder gets one more layer, whose attention
is uniform and outweighs its residual connection. Each token's state is then the normalised mean, and the
export is an ordinary classifier that needs no code of ours.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from mixmin.errors import UnsuitedReadout

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# ModernBERT's own setting. In other architectures it only notes that the layer has been added.
_POOLING = "classifier_pooling"
# Large enough to drown the residual connection, and too small to overflow in half precision.
_OVER_THE_RESIDUAL = 256.0
# The spread of the mean's entries, which keeps them where the tanh or ReLU before the head is linear.
_SPREAD = 0.3
_LEAST_COSINE = 0.99


def reads_the_mean(settings: PreTrainedConfig) -> bool:
    return getattr(settings, _POOLING, None) == "mean"


def ask_for_the_mean(settings: PreTrainedConfig) -> bool:
    """Change `settings` in place. Returns whether they now have a layer that `average_tokens` must set."""
    needs_a_layer = not hasattr(settings, _POOLING)
    setattr(settings, _POOLING, "mean")
    settings.num_hidden_layers += needs_a_layer
    return needs_a_layer


@torch.no_grad()
def average_tokens(network: PreTrainedModel, ids: Tensor) -> None:
    """Set the last layer's weights, and try it on one text, [1, tokens]."""
    body, count = network.base_model, network.config.num_hidden_layers
    stacks = [one for one in body.modules() if isinstance(one, nn.ModuleList) and len(one) == count]
    parts = list(stacks[0][-1].modules()) if stacks else []
    linears = [part for part in parts if isinstance(part, nn.Linear)]
    norms = [part for part in parts if isinstance(part, nn.LayerNorm)]
    if (len(linears), len(norms)) != (6, 2):
        raise _unsuitable()
    for parameter in parts[0].parameters():
        parameter.zero_()
    _queries, _keys, values, output, *_feed_forward = linears
    nn.init.eye_(values.weight)
    nn.init.eye_(output.weight).mul_(_OVER_THE_RESIDUAL)
    norms[0].weight.fill_(1)
    norms[1].weight.fill_(_SPREAD)
    *_, before, after = body(input_ids=ids, output_hidden_states=True).hidden_states
    mean = before[0].mean(dim=0)
    if not functional.cosine_similarity(after[0, 0], mean - mean.mean(), dim=0) > _LEAST_COSINE:
        raise _unsuitable()


def _unsuitable() -> UnsuitedReadout:
    return UnsuitedReadout(
        "model.readout: mean needs an encoder with layers like those of BERT, DistilBERT or RoBERTa; leave "
        "it out to read the first token"
    )
