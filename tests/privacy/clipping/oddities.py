"""Small models that each do one thing that has made some per-example clipping wrong.

Each is a function of `m`, which holds a few layers and parameters, and `x`, of [records, tokens, width].
There are as many tokens as records, and as the width, so that no shape tells the axes apart.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

SIZE = 6
UNITS = [5, -1, 5, 2**40, 0, 5]


class Oddity(nn.Module):
    def __init__(self, function, **extra):
        super().__init__()
        self.function = function
        self.first, self.second = nn.Linear(SIZE, SIZE), nn.Linear(SIZE, SIZE)
        self.vector, self.table = nn.Parameter(torch.randn(SIZE)), nn.Parameter(torch.randn(SIZE, SIZE))
        for name, value in extra.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def loss(model, batch):
    return (model(batch["x"]).reshape(len(batch["x"]), -1) - 0.3).sin().mean(1)


def build(oddity, num_records=SIZE):
    torch.manual_seed(0)
    model = Oddity(oddity) if oddity.__code__.co_argcount == 2 else oddity()
    return model, {"x": torch.randn(num_records, SIZE, SIZE)}


def through(layer, shape=(SIZE, SIZE)):
    """`layer`, between two others, with parameters that are neither zero nor one."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return Oddity(lambda m, x: m.layer(m.first(x).reshape(len(x), *shape)).tanh(), layer=layer)


def ids(x):
    return (x[..., 0].abs() * 4).long() % SIZE


def lookup(**args):
    return Oddity(lambda m, x: m.first(m.embed(ids(x))), embed=nn.Embedding(SIZE, SIZE, **args))


def tied_layers():
    model = Oddity(lambda m, x: m.second(m.first(x).tanh()))
    model.second.weight = model.first.weight
    return model


def tied_embedding():
    def function(m, x):
        return functional.linear(m.first(m.embed(ids(x))), m.embed.weight)

    return Oddity(function, embed=nn.Embedding(500, SIZE, padding_idx=0))


def in_place_residual(m, x):
    x = m.first(x)
    branch = m.second(x)
    branch += x
    return branch.relu_()


def in_place_parameters(m, x):
    x = m.first(x)
    x += m.table
    return x.mul_(m.vector)


def writes_to_its_input(m, x):
    return m.first(x.mul_(2)) + m.vector.sum().expand(len(x), 1, 1).cumsum(1)


def class_token(m, x):
    return m.first(torch.cat([m.vector.expand(len(x), 1, -1), x], 1)).cumsum(1)


def broadcast_positions():
    return Oddity(lambda m, x: m.first(x + m.embed(torch.arange(SIZE)[None])), embed=nn.Embedding(9, SIZE))


def flat_positions():
    return Oddity(lambda m, x: m.first(x + m.embed(torch.arange(SIZE))), embed=nn.Embedding(9, SIZE))


class Standardized(nn.Conv1d):
    def forward(self, x):
        weight = self.weight - self.weight.mean((1, 2), keepdim=True)
        return functional.conv1d(x, weight / weight.std(), 2 * self.bias)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x.flip(1)) + self.bias.square()


def forward_hooks():
    model = Oddity(lambda m, x: m.second(m.first(x)))
    model.first.register_forward_hook(lambda layer, _, output: output.tanh() * layer.bias)
    model.second.register_forward_pre_hook(lambda _, inputs: 3 * inputs[0])
    return model


def backward_hook():
    model = Oddity(lambda m, x: m.second(m.first(x).tanh()))
    model.second.register_full_backward_hook(lambda _, inputs, outputs: (-2 * inputs[0],))
    return model


def parameter_hook():
    model = Oddity(lambda m, x: m.first(x))
    model.first.weight.register_hook(torch.tril)
    return model


def hook_on_a_view(m, x):
    weight = m.table.T
    weight.register_hook(torch.tril)
    return x @ weight


def hook_after_use(m, x):
    weight = m.table.T
    output = x @ weight
    weight.register_hook(torch.tril)
    return output


def four_dimensions(function):
    return lambda: Oddity(function, block=nn.Parameter(torch.randn(SIZE, 3, 2, 1)))


def frozen_parts():
    model = Oddity(lambda m, x: m.second(m.first(x * m.vector).tanh()))
    model.first.weight.requires_grad_(False)
    model.second.bias.requires_grad_(False)
    return model


def fixed_batch_norm():
    layer = nn.BatchNorm1d(SIZE)
    layer(3 * torch.randn(9, SIZE) + 1)
    return through(layer.eval())


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sign())
    backward = staticmethod(lambda ctx, gradient: gradient)


class ScalesItsGradientInPlace(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.mul_(3))


def gradient_written_to():
    def function(m, x):
        return m.wide(ScalesItsGradientInPlace.apply(m.first(x)).flatten(1)[:, :1].expand(-1, 50)).tanh()

    def shared(m, x):
        early = ScalesItsGradientInPlace.apply(function(m, x))
        return (early + m.wide(x.flatten(1).repeat(1, 2)[:, :50])).tanh()

    return Oddity(shared, wide=nn.Linear(50, 50))


def gradient_penalty(m, x):
    x = x.clone().requires_grad_()
    output = m.second(m.first(x).tanh())
    return output + torch.autograd.grad(output.sum(), x, create_graph=True)[0].square()


def sorted_by_torch(m, x):
    order = x[:, 0, 0].argsort()
    return m.first(x[order])[order.argsort()]


def sorted_by_python(m, x):
    order = sorted(range(len(x)), key=lambda record: float(x[record, 0, 0]))
    return m.first(x[order])[np.argsort(order)]


def experts(m, x):
    output, chosen = torch.zeros_like(x), x[..., 0] > 0
    output[chosen], output[~chosen] = m.first(x[chosen]), m.second(x[~chosen])
    return output


def recurrent():
    return Oddity(lambda m, x: m.layer(m.first(x))[0], layer=nn.LSTM(SIZE, SIZE, batch_first=True))


def sparse_buffer():
    model = Oddity(lambda m, x: m.first(m.graph.to_dense() @ x))
    model.register_buffer("graph", torch.eye(SIZE).roll(1, 0).to_sparse())
    return model


def time_first_encoder():
    def function(m, x):
        return m.layer(m.embed(ids(x).T) * m.vector).transpose(0, 1)

    layer = nn.TransformerEncoderLayer(SIZE, 2, 8, dropout=0)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Oddity(function, layer=encoder, embed=nn.Embedding(SIZE, SIZE))


def masked_decoder():
    def function(m, x):
        padding = (x[:, :4, 0] > 0) & (torch.arange(4) > 0)
        future = torch.ones(SIZE, SIZE, dtype=torch.bool).triu(1)
        return m.layer(x, m.first(x[:, :4]), future, memory_key_padding_mask=padding, tgt_is_causal=True)

    return Oddity(function, layer=nn.TransformerDecoderLayer(SIZE, 2, 8, dropout=0, batch_first=True))


def attention_with_other_widths():
    def function(m, x):
        output, weights = m.layer(x, x[..., :2], x[..., :5])
        return output + weights

    return Oddity(function, layer=nn.MultiheadAttention(SIZE, 3, kdim=2, vdim=5, batch_first=True))


def checkpointed(model):
    return Oddity(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=model)


FAST = {
    "recurrent": recurrent,
    "tied_layers": tied_layers,
    "tied_embedding": tied_embedding,
    "tied_by_transposing": lambda m, x: functional.linear(m.first(x).tanh(), m.first.weight.T),
    "called_twice": lambda m, x: m.first(m.first(x).tanh()),
    "called_twice_on_other_shapes": lambda m, x: m.first(x) * m.first(x[:, 0])[:, None],
    "in_place_residual": in_place_residual,
    "in_place_parameters": in_place_parameters,
    "writes_to_its_input": writes_to_its_input,
    "broadcast_positions": broadcast_positions,
    "flat_positions": flat_positions,
    "bare_parameters": lambda m, x: m.first(x + m.table) * m.vector,
    "temperature": lambda m, x: m.first(x) * m.vector[0].exp(),
    "class_token": class_token,
    "repeated_token": lambda m, x: m.first(m.table.repeat(len(x), 1, 1) * x),
    "learned_queries": lambda m, x: m.first(m.table).expand(len(x), -1, -1) @ x,
    "tokens_as_rows": lambda m, x: m.first(x.flatten(0, 1)),
    "weight_outside_its_module": lambda m, x: m.first(x).tanh() @ m.first.weight,
    "slice_of_a_weight": lambda m, x: functional.linear(m.first(x), m.first.weight[:2]),
    "weight_penalty": lambda m, x: m.first(x) + m.first.weight.square().sum(),
    "padding_idx": lambda: lookup(padding_idx=1),
    "negative_padding_idx": lambda: lookup(padding_idx=-4),
    "sparse_embedding": lambda: lookup(sparse=True),
    "subclassed_linear": lambda: through(Doubled(SIZE, 3)),
    "subclassed_convolution": lambda: through(Standardized(SIZE, 4, 3)),
    "forward_hooks": forward_hooks,
    "hook_after_use": hook_after_use,
    "bare_image": four_dimensions(lambda m, x: x.view(-1, SIZE, 3, 2, 1) * m.block),
    "kernel_as_matrix": four_dimensions(lambda m, x: functional.linear(x, m.block.flatten(1))),
    "matrix_as_kernel": lambda m, x: functional.conv2d(x.view(-1, 3, 4, 3), m.table.view(2, 3, 3, 2)),
    "weight_norm": lambda: through(parametrizations.weight_norm(nn.Linear(SIZE, 4))),
    "spectral_norm": lambda: through(parametrizations.spectral_norm(nn.Linear(SIZE, 4)).eval()),
    "orthogonal": lambda: through(parametrizations.orthogonal(nn.Linear(SIZE, SIZE))),
    "frozen_parts": frozen_parts,
    "detached_branch": lambda m, x: m.first(x) + m.second(x).detach(),
    "layer_norm": lambda: through(nn.LayerNorm([SIZE, SIZE], bias=False)),
    "rms_norm": lambda: through(nn.RMSNorm(SIZE)),
    "group_norm": lambda: through(nn.GroupNorm(2, SIZE)),
    "instance_norm": lambda: through(nn.InstanceNorm1d(SIZE, affine=True)),
    "fixed_batch_norm": fixed_batch_norm,
    "reflected_padding": lambda: through(nn.Conv1d(SIZE, 2, 3, padding=1, padding_mode="reflect")),
    "picks_its_own_rows": lambda m, x: m.second(m.first(x)[torch.arange(len(x)), ids(x)[:, 0]]),
    "double_inside": lambda m, x: m.first(x).double() * m.vector,
    "sparse_buffer": sparse_buffer,
    "time_first": lambda m, x: m.first(x.transpose(0, 1)).transpose(0, 1),
    "time_first_as_rows": lambda m, x: (
        m.first(x.transpose(0, 1).flatten(0, 1)).view(SIZE, -1, SIZE).transpose(0, 1)
    ),
    "attention": lambda: through(nn.TransformerEncoderLayer(SIZE, 2, 8, dropout=0, batch_first=True)),
    "transposed_convolution": lambda: through(nn.ConvTranspose1d(SIZE, 2, 3)),
    "prelu": lambda: through(nn.PReLU(SIZE)),
    "checkpointed": lambda m, x: checkpoint(lambda x: m.second(m.first(x).tanh()), x, use_reentrant=False),
    "time_first_encoder": time_first_encoder,
    "masked_decoder": masked_decoder,
    "attention_with_other_widths": attention_with_other_widths,
    "one_slope": lambda: through(nn.PReLU()),
    "checkpointed_with_a_derived_weight": lambda: checkpointed(through(Standardized(SIZE, 4, 3))),
    "checkpointed_attention": lambda: checkpointed(time_first_encoder()),
    "checkpointed_twice": lambda: checkpointed(checkpointed(tied_layers())),
    "checkpointed_with_an_operand_as_argument": lambda m, x: checkpoint(
        lambda x, weight: m.second(x @ weight).tanh(), m.first(x), m.table.exp(), use_reentrant=False
    ),
    "einsum": lambda m, x: torch.einsum("btd,de->bte", m.first(x), m.table),
    "weight_on_the_left": lambda m, x: m.table @ m.first(x),
    "tapped_and_copied": lambda m, x: m.first(x) / (2 + m.first.bias),
    "reversed": lambda m, x: m.first(x.flip(0)).flip(0),
    "two_views": lambda m, x: torch.sub(*m.first(torch.cat([x, x.cos()])).chunk(2)),
    "in_chunks": lambda m, x: torch.cat([m.first(part) for part in x.split(4)]),
    "record_by_record": lambda m, x: torch.stack([m.first(record) for record in x]),
    "prototypes": lambda m, x: m.first(m.table)[ids(x)] / (2 + x.cos()),
    "sorted_by_torch": sorted_by_torch,
    "time_first_and_reversed": lambda m, x: m.first(x.transpose(0, 1).flip(1)).flip(1).transpose(0, 1),
    "attention_with_extra_keys": lambda: Oddity(
        lambda m, x: m.layer(x, x, x)[0],
        layer=nn.MultiheadAttention(SIZE, 2, add_bias_kv=True, batch_first=True),
    ),
    "complex": lambda m, x: torch.fft.irfft(torch.fft.rfft(m.first(x)) * m.vector[:4]),
}
"""These take one pass for all units."""

SLOW = {
    "sorted_by_python": sorted_by_python,
    "experts": experts,
    "own_function": lambda m, x: functional.linear(x, StraightThrough.apply(m.table)),
    "backward_hook": backward_hook,
    "parameter_hook": parameter_hook,
    "hook_on_a_view": hook_on_a_view,
    "gradient_written_to": gradient_written_to,
    "gradient_penalty": gradient_penalty,
    "vmap": lambda m, x: torch.vmap(m.first)(x),
    "writes_to_an_operand": lambda m, x: (1 * m.table).expand_as(x).clone().add_(m.first(x)),
}
"""In these each unit takes a pass of its own."""


def gated_by_zero():
    return Oddity(lambda m, x: m.first(x + m.gate * x.mean(0)), gate=nn.Parameter(torch.zeros(())))


def batch_norm_before_a_head_of_zeros():
    model = Oddity(lambda m, x: m.second(m.layer(x)), layer=nn.BatchNorm1d(SIZE, track_running_stats=False))
    nn.init.zeros_(model.second.weight)
    return model


class Centre(nn.Module):
    def forward(self, x):
        return x - x.detach().mean(0)


def attention_across_records():
    return through(nn.TransformerEncoderLayer(SIZE, 2, 8, dropout=0))


MIXING = {
    "batch_norm": (lambda: through(nn.BatchNorm1d(SIZE, track_running_stats=False).eval()), "layer"),
    "head_of_zeros": (batch_norm_before_a_head_of_zeros, r"layer \(BatchNorm1d\)"),
    "detached_mean": (lambda: through(Centre()), r"layer \(Centre\)"),
    "attention_across_records": (attention_across_records, r"layer.self_attn \(MultiheadAttention\)"),
    "largest_of_the_batch": (lambda m, x: m.first(x / x.max()), "the model"),
    "sorted_and_centred": (lambda m, x: sorted_by_torch(m, x - x.mean(0)), "the model"),
    "neighbour": (lambda m, x: m.first(x) * m.second(x).roll(1, 0), "the model"),
    "batch_size": (lambda m, x: m.first(x) / len(x), "the model"),
    "only_in_larger_batches": (lambda m, x: m.first(x - x.mean(0) * (len(x) > 4)), "the model"),
    "scaled_by_frequency": (lambda: lookup(scale_grad_by_freq=True), r"embed \(Embedding\)"),
    "gated_by_zero": (gated_by_zero, "the model"),
}
"""In these, one record's output depends on the others. With what a refusal must name."""
