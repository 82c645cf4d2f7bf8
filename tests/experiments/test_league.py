import json
from functools import partial

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch.nn import functional

from experiments.league import command, opacus_head, picture
from experiments.league.row import Row
from mixmin.errors import InputError


@pytest.mark.parametrize("exclusive", [False, True])
def test_heads_that_train_side_by_side_end_where_opacus_ends(exclusive):
    data = torch.Generator().manual_seed(0)
    features, owners = torch.randn(60, 5, generator=data), torch.randperm(60, generator=data) % 25
    targets = functional.one_hot(torch.randint(3, (60,), generator=data)).float()
    start, optimizers = torch.randn(3, 6, generator=data), [("sgd", 0.3), ("adam", 0.05)]
    activation = partial(torch.softmax, dim=-1) if exclusive else torch.sigmoid
    train = opacus_head.Examples(features, targets, owners)
    ours = opacus_head.train_heads(
        train, activation, start, optimizers, 0.7, 6, torch.Generator().manual_seed(1)
    )

    loss = functional.cross_entropy if exclusive else functional.binary_cross_entropy_with_logits
    inputs = opacus_head.with_bias(features).requires_grad_()
    for head, (kind, rate) in zip(ours, optimizers, strict=True):
        layer, draws = torch.nn.Linear(6, 3, bias=False), torch.Generator().manual_seed(1)
        layer.weight.data = start.clone()
        model = GradSampleModule(layer, loss_reduction="sum")
        plain = partial(torch.optim.SGD, momentum=0.9) if kind == "sgd" else torch.optim.Adam
        optimizer = DPOptimizer(
            plain(model.parameters(), rate),
            noise_multiplier=0.7,
            max_grad_norm=1,
            expected_batch_size=0.25 * 25,
            generator=draws,
        )
        for _ in range(6):
            drawn = (torch.rand(25, generator=draws) < 0.25)[owners]
            optimizer.zero_grad()
            loss(model(inputs[drawn]), targets[drawn], reduction="sum").backward()
            by_record = layer.weight.grad_sample
            layer.weight.grad_sample = torch.stack(
                [by_record[owners[drawn] == unit].mean(dim=0) for unit in owners[drawn].unique()]
            )
            optimizer.step()
        torch.testing.assert_close(head, layer.weight.data, atol=1e-4, rtol=0)


def test_rows_and_arms_are_run_and_stored_one_at_a_time(tmp_path, monkeypatch, capsys):
    gain = [0.1]

    def arms(folders, seed):
        return {
            "opacus": lambda: 0.5 + seed / 100,
            "mixmin": lambda: 0.5 + seed / 100 + gain[0],
            "own": lambda: 0.4,
        }

    rows = {
        "up": Row("up", "Up", "AUROC", arms),
        "down": Row("down", "Down", "loss", arms, lower_is_better=True),
    }
    monkeypatch.setattr(command, "all_rows", lambda: rows)

    def run(*options):
        command.main(["--out", str(tmp_path), *options])
        return capsys.readouterr().out

    assert "Down" not in run("--rows", "up")
    gain[0] = 0.2
    printed = run("--rows", "down")
    assert "| Up (AUROC) | 0.520 | 0.620 | – | +0.100 [+0.100, +0.100] |" in printed
    assert "| Down (loss) | 0.520 | 0.720 | – | −0.200 [−0.200, −0.200] |" in printed
    assert "| Up | own | 0.400 | +0.220 [" in printed
    assert "| Up (AUROC) | 0.520 | 0.720 |" in run("--rows", "up", "--arms", "mixmin")
    stored = json.loads((tmp_path / "league/up.json").read_text())["scores"]
    np.testing.assert_allclose(stored["own"], 5 * [0.4])
    picture.draw(command.stored_rows(tmp_path), tmp_path / "league.png")
    assert (tmp_path / "league.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="other seeds"):
        run("--rows", "up", "--arms", "mixmin", "--seeds", "2")
    with pytest.raises(InputError, match="down"):
        run("--rows", "dwon")
