"""What suits a text encoder, where the config does not say."""

from __future__ import annotations

import torch

from mixmin.config.schema import Config
from mixmin.config.sections import Model, Readout
from mixmin.errors import UnsuitedReadout, explained
from mixmin.models.encoders import initial_encoder, most_tokens
from mixmin.models.mean_readout import reads_the_mean
from mixmin.models.stored import StoredModel
from mixmin.models.transformers_loader import read_config, read_tokenizer
from mixmin.privacy.accounting import budget_mu

_WITHOUT_A_LIMIT = 512

_FOR_A_HEAD = ("finetune.learning_rate", "finetune.optimizer", "finetune.sample_rate", "finetune.steps")
# Of units × μ. `python -m experiments body` has a run on each side.
_LEAST_SIGNAL, _LARGEST_MU = 15_000, 3.0
_SMALL_BODY = 4 * 256**2


def own_max_length(spec: Model, stored: StoredModel) -> int:
    with explained(f"model: cannot build {spec.name}"), stored.reading() as folder:
        settings = read_config(folder, stored.settings(spec.args))
        return int(min(most_tokens(settings) or _WITHOUT_A_LIMIT, read_tokenizer(folder).model_max_length))


def suited_readout(spec: Model, stored: StoredModel, outputs: tuple[str, ...]) -> Readout:
    """`mean` for a trained encoder that allows it. A classifier keeps what it was trained to read."""
    if not spec.pretrained or spec.label_words:
        return "last"
    with explained(f"model: cannot build {spec.name}"), stored.reading() as folder:
        published = read_config(folder, {})
    if any(name.endswith("ForSequenceClassification") for name in published.architectures or ()):
        return "mean" if reads_the_mean(published) else "last"
    try:
        initial_encoder(spec.filled({"readout": "mean"}), stored, outputs)
    except UnsuitedReadout:
        return "last"
    return "mean"


def suits_adapters(config: Config, stored: StoredModel, device: torch.device) -> bool:
    """Whether `lora` is likely to beat the head, in a time that one would wait for. From public values."""
    privacy, units = config.privacy, (config.private.num_units or 0) * (1 - config.test_share)
    # Columns and other models join a frozen body, and these settings would have been meant for a head.
    needs_a_head = config.private.columns or config.has_models or any(map(config.gives, _FOR_A_HEAD))
    if needs_a_head or not (config.model.pretrained and units and privacy.full_batch_epsilon):
        return False
    if units * min(budget_mu(privacy.full_batch_epsilon, privacy.delta), _LARGEST_MU) < _LEAST_SIGNAL:
        return False
    with explained(f"model: cannot build {config.model.name}"), stored.reading() as folder:
        published = read_config(folder, {})
    return device.type != "cpu" or published.num_hidden_layers * published.hidden_size**2 <= _SMALL_BODY
