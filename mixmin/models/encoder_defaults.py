"""What suits a text encoder, where the config does not say."""

from __future__ import annotations

from mixmin.config.sections import Model, Readout
from mixmin.errors import UnsuitedReadout, explained
from mixmin.models.encoders import initial_encoder, most_tokens
from mixmin.models.mean_readout import reads_the_mean
from mixmin.models.stored import StoredModel
from mixmin.models.transformers_loader import read_config, read_tokenizer

_WITHOUT_A_LIMIT = 512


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
