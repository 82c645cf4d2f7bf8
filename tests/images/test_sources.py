"""The classes' names, and classifiers, as sources for images."""

import json
import runpy

import numpy as np
import pytest
import timm
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import mixmin
from audit.options import Options
from audit.session import run_audit
from mixmin.models.families import load_classifier
from tests import tiny

pytestmark = pytest.mark.slow

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CLASSES = ["alpha", "beta"]
PIXELS = torch.randint(256, (5, 3, 8, 8), generator=torch.Generator().manual_seed(0))


def write_dual_encoder(folder, family):
    words = ["[PAD]", "[UNK]", "a", "photo", "of", "alpha", "beta", "north"]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]").save_pretrained(folder)
    text = TOWER | {
        "vocab_size": 8,
        "max_position_embeddings": 10,
        "bos_token_id": 0,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=TOWER | {"image_size": 8, "patch_size": 4}
    )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(folder)
    return folder


def run_with(folder, **sections):
    return tiny.write_run(
        folder, **{"public": {}, "proxies": {}, "pretrain": {}, "finetune": {"steps": 4}} | sections
    )


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_at_no_cost_the_model_is_the_librarys_zero_shot_classifier_without_its_text_tower(tmp_path, family):
    folder = write_dual_encoder(tmp_path / "both", family)
    prompts = {"alpha": "alpha of a", "beta": "north beta a"}
    path = run_with(tmp_path, task="multiclass", model={"name": str(folder), "prompts": prompts})
    model = mixmin.run(tiny.configure(path, privacy__epsilon=0)) / "model"
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        [*prompts.values()], padding="max_length", max_length=10, return_tensors="pt"
    )
    inputs = PIXELS / 127.5 - 1
    expected = transformers.AutoModel.from_pretrained(folder)(
        **tokens, pixel_values=inputs
    ).logits_per_image.softmax(1)
    shipped = runpy.run_path(str(model / "readout.py"))["load"](model)
    torch.testing.assert_close(shipped(inputs).softmax(1), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(load_classifier(model)(PIXELS).softmax(1), expected, atol=1e-4, rtol=0)
    assert not any("text" in name for name in shipped.state_dict())


@pytest.mark.slow
def test_names_are_weighed_beside_a_public_set_and_audited_and_such_releases_merge(tmp_path):
    model = {"name": str(write_dual_encoder(tmp_path / "both", "siglip"))}
    path = run_with(
        tmp_path, model=model, public={"corners": {"path": "public.parquet", "split_by": "labels"}}
    )
    first = mixmin.run(path)
    weights = json.loads((first / "weights.json").read_text())["weights"]["alpha"]
    assert list(weights)[-3:] == ["corners/west", "class names", "no knowledge"]
    alone = tiny.configure(path, public={}, output=tmp_path / "alone")
    for game, options in (
        ("weights", Options(runs=300)),
        ("finetune", Options(input_canaries=0, background=20)),
    ):
        assert run_audit(game, alone, options)[0]["verdict"] == "pass"
    releases = [first, mixmin.run(alone), tmp_path / "m"]
    mixmin.merge(releases[:2], releases[2])
    one, other, merged = (load_classifier(release / "model")(PIXELS) for release in releases)
    torch.testing.assert_close(merged, (one + other) / 2, atol=1e-3, rtol=0)


@pytest.fixture
def classifier(tmp_path):
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=3).eval()
    network.fc.weight.data.normal_()
    described = {"label_names": ["Beta", "other", "A"]}
    timm.models.save_for_hf(network, tmp_path / "theirs", model_config=described, safe_serialization=True)
    return network


def test_a_classifier_is_matched_by_name_and_alias_and_joined_exactly(tmp_path, classifier):
    public = {"theirs": {"model": "theirs", "aliases": {"A": "alpha"}}}
    path = run_with(tmp_path, task="multiclass", public=public, model={"image_size": 32})
    ours = load_classifier(mixmin.run(tiny.configure(path, privacy__epsilon=0)) / "model")
    pixels = ours.made_up_inputs(5)
    expected = classifier((pixels - ours.mean) / ours.std)[:, [2, 0]].softmax(1)
    torch.testing.assert_close(ours(pixels).softmax(1), expected, atol=1e-4, rtol=0)


def test_its_other_outputs_are_sources_for_a_class_that_it_lacks(tmp_path, classifier):
    path = run_with(tmp_path, model={"name": "./theirs", "image_size": 32, "zero_shot": True})
    weights = mixmin.learn_weights.learn_weights(path)
    offered = {name: [source for source, weight in row.items() if weight] for name, row in weights.items()}
    assert offered == {
        "alpha": ["own head/other", "own head/A", "no knowledge"],
        "beta": ["own head", "no knowledge"],
    }


def test_another_body_is_distilled_on_the_public_set(tmp_path, classifier):
    with torch.no_grad():
        classifier.fc.weight.zero_(), classifier.fc.bias.copy_(torch.tensor([-2.0, 0, 2]))
    timm.models.save_for_hf(
        classifier,
        tmp_path / "theirs",
        model_config={"label_names": ["beta", "other", "alpha"]},
        safe_serialization=True,
    )
    public = {"theirs": {"model": "theirs"}, "corners": {"path": "public.parquet", "split_by": "labels"}}
    path = tiny.write_run(
        tmp_path,
        public=public,
        mixture={"method": "fixed", "prior": {"theirs": 1}},
        pretrain={"steps": 100, "learning_rate": 0.05},
    )
    ours = load_classifier(mixmin.pretrain.pretrain(path))
    found = ours(torch.randint(90, (50, 1, 8, 8))).mean(dim=0).detach()
    np.testing.assert_allclose(found, [3, -3], atol=1)
