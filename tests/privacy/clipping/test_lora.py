"""Adapters train whatever way a model reads its weights, and merging them keeps the function."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from mixmin.errors import InputError
from mixmin.privacy.clipping import Clipper, check_model
from mixmin.training.lora import add_adapters, keep_bf16
from tests.privacy.clipping import reference
from tests.privacy.clipping.families import FAMILIES, UNITS, VIT, from_timm, images, texts

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
EXPERTS = {"intermediate_size": 16, "num_key_value_heads": 1, "num_local_experts": 4}
SWIN = {"img_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2], "window_size": 4}


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.dilated = nn.Conv2d(3, 8, 3, stride=8, dilation=2, padding=2, padding_mode="circular")
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.unused, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, images):
        return self.head(self.encoder(self.dilated(images).flatten(2).mT).mean(1))


def language_model(name, **args):
    config = transformers.AutoConfig.for_model(name, **SIZES, **args)
    return texts(transformers.AutoModelForCausalLM.from_config(config))


CASES = {
    "beit": lambda: from_timm("beit_base_patch16_224", **VIT),
    "eva": lambda: from_timm("eva02_tiny_patch14_224", **VIT),
    "swinv2": lambda: from_timm("swinv2_tiny_window8_256", **SWIN),
    "standardised_convolutions": lambda: from_timm("test_nfnet"),
    "same_padding": lambda: from_timm("test_efficientnet", pad_type="same"),
    "gpt2": FAMILIES["gpt2"],
    "falcon": lambda: language_model("falcon"),
    "mixtral": lambda: language_model("mixtral", **EXPERTS),
    "unusual": lambda: images(Unusual()),
}


@pytest.mark.parametrize("case", CASES)
def test_each_matrix_in_use_is_trained_and_merged(case):
    torch.manual_seed(0)
    model, loss, batch = CASES[case]()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    head = model.get_output_embeddings() if "ids" in batch else None
    matrices = {
        f"{name}.weight"
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d | transformers.Conv1D)
        if layer is not head and name != "unused" and getattr(layer, "groups", 1) == 1
    } | {name for name in before if name.endswith("in_proj_weight")}
    start = loss(model.eval(), batch)

    merge = add_adapters(model, loss, batch, rank=2, head=head, seed=0)
    torch.testing.assert_close(loss(model, batch), start)
    check_model(model, loss, batch)
    loss(model, batch).sum().backward()
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.sub_(0.02 * parameter.grad.sign())
    model.zero_grad()
    reference.assert_exact(model, loss, batch, UNITS)
    trained = loss(model, batch)
    merge()

    torch.testing.assert_close(loss(model, batch), trained, rtol=1e-4, atol=1e-4)
    after = model.state_dict()
    assert after.keys() == before.keys()
    assert {name for name in before if not torch.equal(before[name], after[name])} == matrices


@pytest.mark.parametrize("family", ["vit", "resnet18", "gpt2", "llama_tied"])
def test_common_models_take_one_pass(family):
    model, loss, batch = FAMILIES[family]()
    head = model.get_output_embeddings() if "ids" in batch else None
    add_adapters(model, loss, batch, rank=2, head=head, seed=0)
    assert check_model(model, loss, batch).obstacle is None


def test_shared_weights_are_named_and_left(caplog):
    model, loss, batch = images(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), (3,))
    model[1].weight = model[0].weight
    with pytest.raises(InputError, match="no layer to which lora"):
        add_adapters(model, loss, batch, rank=2, head=None, seed=0)
    assert "0.weight, 1.weight" in caplog.text


@pytest.mark.parametrize("case", ["gpt2", "beit", "unusual"])
def test_a_bf16_base_is_held_in_bf16_and_merged_without_rounding(case):
    torch.manual_seed(0)
    model, loss, batch = CASES[case]()
    model.bfloat16().float()
    head = model.get_output_embeddings() if "ids" in batch else None
    merge = add_adapters(model, loss, batch, rank=2, head=head, seed=0)
    adapters = {name: one for name, one in model.named_parameters() if one.requires_grad}
    for name in filter(lambda name: name.endswith(".up"), adapters):
        nn.init.normal_(adapters[name], std=1e-3)
    clip_norm, expected = reference.median_clipped_sum(model, loss, batch, UNITS)
    trained = loss(model, batch)

    keep_bf16(model)
    assert check_model(model, loss, batch).obstacle is None
    clipper = Clipper(model, loss, clip_norm=clip_norm, physical_batch_size=8, autocast=True)
    assert reference.relative_error(clipper.sum(np.array(UNITS), reference.loader(batch)), expected) < 0.05
    assert {one.dtype for name, one in model.named_parameters() if "original" in name} == {torch.bfloat16}
    merge()
    assert {one.dtype for one in model.parameters()} == {torch.float32}
    torch.testing.assert_close(loss(model, batch), trained)


def test_a_base_that_bf16_would_round_is_left_as_it_is():
    model, loss, batch = images(nn.Linear(3, 3), (3,))
    add_adapters(model, loss, batch, rank=2, head=None, seed=0)
    keep_bf16(model)
    assert {one.dtype for one in model.parameters()} == {torch.float32}
