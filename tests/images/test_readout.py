"""`model.readout: stages`, against what timm and transformers themselves give for each stage."""

import pytest
import torch
import transformers

from mixmin.config.names import DESCRIPTION
from mixmin.config.sections import Model
from mixmin.errors import InputError
from mixmin.models.families import initial_classifier, locate_classifier
from mixmin.storage import write_json

CLASSES = ("a", "b")
SWIN = {"embed_dim": 8, "depths": [1, 1, 1], "num_heads": [2, 2, 2], "window_size": 2}


def start(name, classes=CLASSES, **keys):
    spec = Model(**{"name": str(name), "image_size": 32, "readout": "stages"} | keys)
    return initial_classifier(spec, locate_classifier(spec), classes)


def release(model, folder):
    folder.mkdir()
    write_json(
        folder / DESCRIPTION, {"format": 1, "classes": CLASSES, **model.export(model, CLASSES, folder)}
    )


def pixels():
    return torch.randint(256, (3, 3, 32, 32), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "args", "indices"),
    [
        ("test_resnet", {}, [2, 3]),
        ("test_efficientnet", {}, [2, 3]),
        ("test_convnext", {}, [1, 2]),
        ("test_vit", {"depth": 12}, [5, 8]),
        ("swin_tiny_patch4_window7_224", SWIN, [0, 1]),
    ],
)
def test_the_head_reads_timms_own_intermediates(name, args, indices):
    model = start(name, args=args)
    body, inputs = model.network.body, (pixels() - model.mean) / model.std
    maps = body.forward_intermediates(inputs, indices=indices, intermediates_only=True)
    if name == "test_vit":  # The class token is pooled with the patches.
        pairs = body.forward_intermediates(inputs, indices, return_prefix_tokens=True, output_fmt="NLC")[1]
        maps = [torch.cat(pair, dim=1).mT for pair in pairs]
    expected = torch.cat([*(own.flatten(2).mean(2) for own in maps), body(inputs)], dim=1)
    torch.testing.assert_close(model.features(pixels()), expected, rtol=1e-4, atol=1e-5)
    assert model.has_linear_head


def test_a_convolutional_model_of_transformers_has_its_stages_scaled(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8, 12, 16], depths=[1, 1, 1, 1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    model = start(tmp_path)
    hidden = model.network.body((pixels() - model.mean) / model.std, output_hidden_states=True).hidden_states
    expected = torch.cat([own.mean((2, 3)) for own in hidden[-3:]], dim=1)
    scale = model.network.scale
    torch.testing.assert_close(model.features(pixels()), expected * scale)
    assert [len(part.unique()) for part in scale.split([8, 12, 16])] == [1, 1, 1]
    assert scale[0] != scale[-1] == 1
    assert not model.head.weight.any()


def test_a_released_head_is_kept_only_for_the_same_classes_and_readout(tmp_path):
    released = start("test_resnet")
    release(released, tmp_path / "stages")
    release(start("test_resnet", readout="last"), tmp_path / "last")
    torch.testing.assert_close(start(tmp_path / "stages")(pixels()), released(pixels()))
    assert not start(tmp_path / "stages", ("a", "c"))(pixels()).any()
    assert not start(tmp_path / "stages", readout="last")(pixels()).any()
    assert not start(tmp_path / "last")(pixels()).any()


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [("resnet9", {}, "needs a timm or transformers model"), ("test_vit", {"depth": 1}, "two or more stages")],
)
def test_a_model_without_stages_is_refused(name, args, message):
    with pytest.raises(InputError, match=f"model.readout: .*{message}"):
        start(name, args=args)
