"""Small versions of every family of backbone, each with a loss and a batch."""

from collections.abc import Callable
from functools import partial

import peft
import timm
import torch
import transformers
from timm.models.densenet import DenseNet
from timm.models.efficientnet import _gen_efficientnet
from torch.nn import functional

from mixmin.models.resnet9 import resnet9, resnet9_3d

NUM_CLASSES = 3
VOCABULARY = 300
UNITS = [7, -2, 7, 40, 3, 7, 3, 11]


def image_loss(model, batch):
    output = model(batch["x"])
    return functional.cross_entropy(getattr(output, "logits", output), batch["y"], reduction="none")


def text_loss(model, batch):
    logits = model(input_ids=batch["ids"], attention_mask=batch["mask"], use_cache=False).logits
    losses = functional.cross_entropy(logits[:, :-1].mT, batch["ids"][:, 1:], reduction="none")
    return (losses * batch["mask"][:, 1:]).sum(1) / batch["mask"][:, 1:].sum(1)


def images(model, shape=(3, 32, 32)):
    batch = {"x": torch.randn(len(UNITS), *shape), "y": torch.randint(NUM_CLASSES, (len(UNITS),))}
    return model, image_loss, batch


def texts(model):
    # As many tokens as records, so that the positions could be taken for the batch.
    length = len(UNITS)
    mask = torch.arange(length) < torch.randint(2, length + 1, (len(UNITS), 1))
    ids = torch.randint(1, 12, mask.shape) * mask
    return model, text_loss, {"ids": ids, "mask": mask.long()}


def from_timm(name, shape=(3, 32, 32), **args):
    return images(timm.create_model(name, num_classes=NUM_CLASSES, **args), shape)


def efficientnet():
    sizes = {"channel_multiplier": 0.25, "depth_multiplier": 0.5}
    return _gen_efficientnet("efficientnet_b0", num_classes=NUM_CLASSES, **sizes)


def gpt2():
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 16, "vocab_size": VOCABULARY}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))


def llama(tied):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(tie_word_embeddings=tied, pad_token_id=0, **sizes, **heads)
    return transformers.LlamaForCausalLM(config)


def dinov2():
    # Built for larger images, so that its positions are resized in every pass.
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
    config = transformers.Dinov2Config(image_size=48, num_labels=NUM_CLASSES, **sizes)
    return transformers.Dinov2ForImageClassification(config)


def with_lora(case, targets, **args):
    model, loss, batch = case
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **args)), loss, batch


RESNET = {"layers": (1, 1, 1, 1), "channels": (8, 16, 16, 32)}
GROUP_NORM = {"norm_layer": partial(timm.layers.GroupNorm, num_groups=2)}
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2}

FAMILIES: dict[str, Callable] = {
    "resnet9": lambda: images(resnet9(NUM_CLASSES, width=16)),
    "resnet9_3d": lambda: images(resnet9_3d(NUM_CLASSES, in_chans=1, width=16), (1, 16, 16, 16)),
    "resnet18": lambda: from_timm("resnet18", **RESNET),
    "resnet18_group_norm": lambda: from_timm("resnet18", **RESNET, **GROUP_NORM),
    "resnet50": lambda: from_timm("resnet50", **RESNET),
    "resnet50_group_norm": lambda: from_timm("resnet50", **RESNET, **GROUP_NORM),
    "densenet": lambda: images(DenseNet(growth_rate=4, block_config=(2, 2), num_classes=NUM_CLASSES)),
    "efficientnet": lambda: images(efficientnet()),
    "convnext": lambda: from_timm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 16, 16, 32)),
    "convnext_linear": lambda: from_timm("convnext_tiny", depths=(1, 1, 1, 1), dims=(8, 16, 16, 32)),
    "vit": lambda: from_timm("vit_tiny_patch16_224", **VIT),
    "dinov2_timm": lambda: from_timm("vit_small_patch14_reg4_dinov2", **VIT),
    "dinov2_transformers": lambda: images(dinov2()),
    "gpt2": lambda: texts(gpt2()),
    "llama": lambda: texts(llama(tied=False)),
    "llama_tied": lambda: texts(llama(tied=True)),
    "lora_gpt2": lambda: with_lora(texts(gpt2()), ["c_attn", "c_fc"], fan_in_fan_out=True),
    "lora_llama": lambda: with_lora(texts(llama(tied=True)), ["q_proj", "v_proj", "embed_tokens"]),
    "lora_vit": lambda: with_lora(FAMILIES["vit"](), ["qkv"], modules_to_save=["head"]),
    "lora_resnet": lambda: with_lora(FAMILIES["resnet18"](), ["conv1", "conv2"], modules_to_save=["fc"]),
}


def build(family):
    """A model in eval() mode with nothing at zero or one, since those values hide errors."""
    torch.manual_seed(0)
    model, loss, batch = FAMILIES[family]()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        for name, buffer in model.named_buffers():
            if "running" in name:
                buffer.add_(0.2 * torch.rand_like(buffer))
    return model.eval(), loss, batch
