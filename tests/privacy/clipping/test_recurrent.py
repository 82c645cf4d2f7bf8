import pytest
import torch
from torch import nn

from mixmin import clipped_gradient_sum
from mixmin.privacy.clipping import check_model, each_record


class Reader(nn.Module):
    def __init__(self, kind, **settings):
        super().__init__()
        self.layer, self.first = kind(3, 4, **settings), nn.Linear(3, 4)

    def forward(self, x):
        layer, state = self.layer, self.first(x[:, 0])
        state = state.expand(layer.num_layers * (1 + layer.bidirectional), -1, -1).contiguous()
        outputs, last = layer(
            x if layer.batch_first else x.transpose(0, 1), (state, -state) if layer.mode == "LSTM" else state
        )
        return outputs.sin().sum((int(layer.batch_first), 2)) + last[-1].square().sum(-1).reshape(
            -1, len(x)
        ).sum(0)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
@pytest.mark.parametrize(
    "settings", [{"batch_first": True}, {"num_layers": 2, "bidirectional": True}, {"bias": False}], ids=str
)
def test_torchs_own_layers_take_one_pass_and_give_what_a_loop_over_units_gives(kind, settings):
    torch.manual_seed(0)
    model, x, units = Reader(kind, **settings), torch.randn(6, 5, 3), torch.tensor([0, 1, 1, 2, 3, 3])

    def loss(model, batch):
        return model(batch["x"])

    assert check_model(model, loss, {"x": x}).obstacle is None
    expected = 0
    for unit in range(4):
        own = torch.cat(
            [
                one.flatten()
                for one in torch.autograd.grad(model(x[units == unit]).mean(), [*model.parameters()])
            ]
        )
        expected = expected + own * min(1, 0.5 / own.norm())
    found = clipped_gradient_sum(model, loss, {"x": x}, units=units, clip_norm=0.5)
    torch.testing.assert_close(
        torch.cat([one.flatten() for one in found.values()]), expected, atol=1e-5, rtol=1e-4
    )
    torch.testing.assert_close(each_record(model, lambda one: model(one["x"]), {"x": x}), model(x).detach())
