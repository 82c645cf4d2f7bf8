"""The sections of a run's config. Their docstrings are the help, and the config reference is made from
them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from mixmin.config.data import Private, Public, PublicModel
from mixmin.config.evaluation import Evaluation
from mixmin.config.in_memory import InMemory, NameOrModule, module_in
from mixmin.config.names import names_code
from mixmin.config.section import (
    Arguments,
    Count,
    Epsilon,
    Fraction,
    FractionOrAuto,
    Names,
    Positive,
    Section,
    Share,
    Text,
    Weight,
)

MASK = "[MASK]"

Optimizer = Literal["adam", "sgd"]
Readout = Literal["last", "stages", "mean", "embedding"]
Augmentation = Literal["none", "jitter", "jitter_flip"]
WeightTable = dict[str, Weight] | dict[str, dict[str, Weight]]


class Privacy(Section):
    attack_accuracy: Annotated[float, Field(gt=0.5, lt=1)] | None = None
    """In place of `epsilon`: how often the best membership attack on this run may be right at even odds,
    such as 0.6."""
    delta: Fraction
    """The δ of this run. Keep it well below 1 / the number of units."""
    epsilon: Epsilon
    """The budget of this run, unless `attack_accuracy` is given. 0 trains on the public data alone, and
    `inf` without privacy."""
    composition: Literal["parallel", "sequential"] = "sequential"
    """`sequential` gives both private stages all units, and they share the budget. `parallel` gives them
    disjoint units, as the published design does."""
    ledger: Path | None = None
    """The ledger's file, which a team shares. Left out, $MIXMIN_LEDGER or a file in your state folder."""
    lifetime_epsilon: Annotated[Epsilon, Field(gt=0)] | None = None
    """Refuse a run that would take the data set's total past this. The ledger remembers it."""
    lifetime_delta: Fraction | None = None
    """The δ at which the total is stated. Left out, the ledger's, which starts as the first run's `delta`."""
    insecure_seed: int | None = None
    """Fix the split, the sampling and the noise, for tests and experiments. The result is not private."""

    @property
    def full_batch_epsilon(self) -> float:
        """The budget of a unit that no subsampled mechanism reads."""
        if self.attack_accuracy is None:
            return self.epsilon
        from mixmin.privacy.attack_accuracy import full_batch_epsilon

        return min(self.epsilon, full_batch_epsilon(self.attack_accuracy, self.delta))

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A budget in `update` replaces this one, of whichever kind."""
        update = update or {}
        if update.get("attack_accuracy") is not None:
            return self.model_validate(self.model_dump(exclude_unset=True, exclude={"epsilon"}) | {**update})
        replaced = {"attack_accuracy": None} if "epsilon" in update else {}
        return super().model_copy(update={**update, **replaced}, deep=deep)

    @model_validator(mode="before")
    @classmethod
    def _has_one_budget(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or keys.get("attack_accuracy") is None:
            return keys
        if keys.get("epsilon") is not None:
            raise ValueError("give epsilon or attack_accuracy, not both")
        return keys | {"epsilon": None}

    @field_validator("epsilon", mode="wrap")
    @classmethod
    def _within_the_accuracy(
        cls, given: Any, validate: Callable[[Any], float], info: ValidationInfo
    ) -> float:
        """That of full batches. A run knows its mechanisms, and raises it where they allow more."""
        if given is not None or info.data.get("attack_accuracy", 0) is None:
            return validate(given)
        from mixmin.privacy.attack_accuracy import full_batch_epsilon

        is_valid = {"attack_accuracy", "delta"} <= info.data.keys()
        return full_batch_epsilon(info.data["attack_accuracy"], info.data["delta"]) if is_valid else 0.0

    @model_serializer(mode="wrap")
    def _budget_as_given(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        derived = None if self.attack_accuracy is None else "epsilon"
        return {key: value for key, value in dump(self).items() if key != derived}


class Split(Section):
    weights: FractionOrAuto = "auto"
    """The share of μ² for learning the weights; under parallel composition, the share of the units.
    `auto` chooses it by a forecast from public data."""
    validation: Share = 0.0
    """The share of the units held out for choosing settings."""
    test: Share = 0.2
    """The share of the units held out for `evaluate`. The ledger pins it."""


class Mixture(Section):
    method: Literal["learned", "uniform", "natural", "fixed"] = "learned"
    """`learned` from private data, `uniform`, `natural` (in proportion to size), or `fixed` at the prior,
    which must then be given. Left out, `learned`, unless no output has two sources to choose from."""
    prior: Literal["uniform", "by_name"] | WeightTable = "by_name"
    """Where learning starts: `by_name` (favour the public labels of a class's name; uniform where there are
    none), `uniform`, or weights by source, or by class and source."""
    rule: Literal["adaptive", "published", "tokens"] = "adaptive"
    """The learner's steps: `adaptive` follows the noise level; `published` is plain clipped DP-SGD, for
    comparison. For `causal_lm`, `tokens` learns how often each token occurs, and pretrains on the public
    windows that match. Left out, `tokens` where the config asks for no other sources and there is enough
    public text, and otherwise `adaptive`."""
    input_shift: bool = False
    """Judge a source also by how like the private inputs its own are, and not by its labels alone."""
    max_repeats: Positive | None = None
    """Pretraining passes over no set of public records more often than this."""
    clusters: Annotated[int, Field(ge=2, le=10_000)] | None = None
    """Cut all public text into chunks and group them into this many clusters, which replace the sets as
    sources. Labelled texts are clustered whole, each set by itself."""
    chunk_size: Annotated[int, Field(ge=2, le=65_536)] | None = None
    """The tokens in a chunk that is clustered. Left out, `model.max_length`."""


class Model(Section):
    name: NameOrModule
    """A timm or transformers model, its folder, `resnet9`, `resnet9_3d`, a text architecture (`gpt2`), for a
    table `additive` or `mlp`, or `module:factory`. From Python, also an `nn.Module`."""
    pretrained: bool | None = None
    """Start from the named model's weights. Left out, true for a folder, a Hub id or a timm name with a
    tag."""
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Images are resized to this many pixels a side. Left out, the model's own size, or 64 if it has none."""
    readout: Readout = "last"
    """What the head reads. For images: the `last` layer, also two earlier `stages` or blocks, pooled, or the
    `embedding` of a model such as CLIP. To classify text: the first token's `last` state, or the `mean` over
    all tokens. Left out, `embedding`, `stages` or `mean` for a pretrained model that allows it, and a
    released model's or a trained text classifier's own."""
    zero_shot: bool | None = None
    """Make what the model knows of the classes a source: their names, where it knows words, or a classifier's
    own head. Left out, true for a model such as CLIP or a sentence encoder, and for a classifier with all of
    your classes among others."""
    prompts: dict[Text, Names] = Field(default={})
    """Your own wordings of the classes, for `zero_shot`: `{Effusion: [a chest X-ray with pleural
    effusion]}`."""
    max_length: Annotated[int, Field(ge=2, le=1_048_576)] = 128
    """Text is cut into windows of this many tokens. A classifier reads only the first. Left out, as many as a
    classifier takes, and 128 for `causal_lm`."""
    label_words: dict[Text, Text] = Field(default={})
    """Start the head from a masked language model's word for each class: `{good: great, bad: terrible}`. A
    binary task gives its class and one other."""
    template: Text = f"It was {MASK}."
    """What is put before each text, with `[MASK]` where the model would say one of `label_words`."""
    vocab_size: Annotated[int, Field(ge=257, le=1_048_576)] | None = None
    """Train a tokenizer of this size on the public text. Left out, the model's own, or 8,192 for an
    architecture."""
    args: Arguments = Field(default={})
    """Arguments for the model's constructor, such as `{in_chans: 1}`, or a language model's config:
    `{n_layer: 2}`. `revision` pins a Hub model; no other argument of a loader is taken."""

    @field_validator("args")
    @classmethod
    def _holds_no_path(cls, args: dict[str, Any]) -> dict[str, Any]:
        if path := re.search(r'"(~?/|[A-Za-z]:\\)[^"]+', json.dumps(args, default=str)):
            raise ValueError(
                f"these are published with the model, so they cannot hold the path {path[0][1:]}"
            )
        return args

    @model_validator(mode="before")
    @classmethod
    def _named_weights_are_meant(cls, keys: Any) -> Any:
        keys = keys if module_in(keys) is None else {"name": keys}
        if isinstance(keys, dict) and keys.get("pretrained") is None:
            name = keys.get("name")
            is_stored = isinstance(name, str) and not names_code(name) and ("/" in name or "." in name)
            return keys | {"pretrained": is_stored}
        return keys

    @model_validator(mode="after")
    def _a_module_is_built_already(self) -> Self:
        if isinstance(self.name, InMemory) and (self.args.keys() - {"in_chans"} or self.vocab_size):
            raise ValueError(
                "a module in memory is built already, so it takes no vocab_size, and of args only in_chans"
            )
        return self


class Proxies(Section):
    kind: Text | None = None
    """`probe`, `network` or `module:factory`. Left out, `probe` for a pretrained model and otherwise
    `network`. For text, `ngram` (the default) or `transformer`."""
    steps: Count = 300
    """Training steps of a trained proxy."""
    args: Arguments = Field(default={})
    """Arguments for the proxy: `{width: 16}` for `network`, `{order: 2}` for `ngram`, `{n_embd: 64}` for
    `transformer`, or those of your factory."""


class Pretrain(Section):
    method: Literal["full", "head"] = "full"
    """Train all parameters, or only the head on cached features. Left out, `head` for `additive` and
    for a pretrained model that is joined with others, and otherwise `full`."""
    steps: Annotated[int, Field(ge=0)] = 300
    """Training steps. 0 leaves the model as it starts. Left out, 60 after `head_steps`, 1,000 for a new
    language model, and otherwise 300."""
    head_steps: Annotated[int, Field(ge=0)] = 0
    """Steps for a linear head alone, on cached features, before `full`, which then needs far fewer. Left
    out, 300 for a pretrained model."""
    batch_size: Count = 32
    """Records in a step, over all devices. Left out, 256 for a table and otherwise 32."""
    learning_rate: Positive | None = None
    """The peak step size. Left out, one that suits the method and the start."""
    optimizer: Optimizer = "adam"
    """`adam`, or `sgd` with momentum."""
    augmentation: Augmentation = "none"
    """`jitter` zooms, shifts, turns and brightens a little; `jitter_flip` also mirrors. `head` uses none."""


class Finetune(Section):
    method: Literal["full", "head", "lora"] | None = None
    """Train all parameters, only the head (on cached features), or low-rank adapters. Left out, `full`
    for a language model and for your own module on arrays, `lora` for a text classifier with many
    `num_units` and the compute for it, and otherwise `head`."""
    steps: Count = 50
    """DP-SGD steps. Left out, 50, but 200 for a text classifier's `lora` or `full`."""
    sample_rate: Annotated[float, Field(gt=0, le=1)] = 0.25
    """The chance that a unit is in a step's batch. Left out, 1 for a head on cached features, 0.05 with those
    200 steps, and otherwise 0.25."""
    learning_rate: Positive | None = None
    """The step size. Left out, it follows from the noise, and a line search checks the result."""
    optimizer: Optimizer | None = None
    """`adam`, or `sgd` with momentum. Left out, `adam`, but `sgd` for a linear head without a
    `learning_rate`."""
    clip_norm: Positive = 1.0
    """The largest norm of one unit's gradient."""
    averaging: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The released weights are the mean over this last share of the steps."""
    class_weights: Literal["none", "public"] | dict[str, Positive] = "none"
    """The weight of each class's positives in the loss: `none`, `public` (from the mixture's rates), or
    by class. The outputs remain probabilities."""
    augmentation: Augmentation = "none"
    """As in `pretrain`. With one, `head` cannot use cached features."""
    augmentations: Count = 1
    """Augmented copies of each record, averaged before clipping."""
    max_records_per_unit: Count | None = None
    """A step draws at most this many of a unit's records. It saves time and leaves the guarantee as it
    is. For text it counts windows, and is 4 if left out."""
    head_learning_rate: Positive | None = None
    """A step size for the head alone, under `full` or `lora`."""
    head_clip_share: Fraction | None = None
    """Clip the head apart from the rest, with this share of the squared clip norm."""
    lora_rank: Count = 8
    """The rank of the adapters."""
    refit_share: Fraction | None = None
    """End by freezing the body and refitting the head, with this share of finetuning's μ²."""
    refit_steps: Count = 50
    """Full-batch steps of that refit."""

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.augmentations > 1 and self.augmentation == "none":
            raise ValueError("augmentations above 1 needs an augmentation, such as jitter")
        return self


class Compute(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes CUDA where there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`bf16` autocasts training; norms, sums and noise stay in fp32. `auto` takes it on GPUs that have it."""
    physical_batch_size: Count = 32
    """Records on a device at once in private training and scoring. It changes memory and speed, not the
    result. Left out, 8,192 for a table and otherwise 32."""
    activation_checkpointing: bool = False
    """Finetuning computes each block's activations twice in place of holding them. It suits `lora`."""
    cache: Path | None = None
    """Where public images, features and proxies are kept. Left out, $MIXMIN_CACHE or your cache folder."""


class Keys(Section):
    """A config as it was written."""

    task: Literal["binary", "multiclass", "multilabel", "regression", "survival", "causal_lm"]
    """What the model predicts: a record's labels, a number, the risk of an event by some times, or under
    `causal_lm` a text's next token."""
    modality: Literal["image", "text", "table", "array"] | None = None
    """What the model is given. Left out, `text` for `causal_lm` and otherwise `image`."""
    output: Path
    """The run's folder."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes public randomness only: initial weights, proxies and pretraining."""
    private: Private
    """The data to protect."""
    public: dict[Text, Public] = Field(default={})
    """The public sets and models, by name. With no source, there is no mixture and no pretraining, and
    `finetune` has the whole budget."""
    public_models: dict[Text, PublicModel] = Field(default={})
    privacy: Privacy
    """The guarantee."""
    split: Split = Split()
    """Shares of the private units. `finetune` gets the rest."""
    mixture: Mixture = Mixture()
    """How the public sources are weighted."""
    model: Model
    """The model to train. Left out, `additive` for a table, `linear` for arrays, and otherwise the first
    model in `public`."""
    proxies: Proxies = Proxies()
    """The cheap models that stand for the sources while the weights are learned."""
    pretrain: Pretrain = Pretrain()
    """Training on the public mixture."""
    finetune: Finetune = Finetune()
    """DP-SGD on the private data."""
    evaluation: Evaluation = Evaluation()
    """What `evaluate` and `report` measure. These may change after a run has finished."""
    compute: Compute = Compute()
    """Speed and memory. These may change while a stage is unfinished."""

    @property
    def input_kind(self) -> str:
        """`modality`, with its default filled in."""
        return self.modality or ("text" if self.task == "causal_lm" else "image")

    @property
    def has_models(self) -> bool:
        """Among its sources."""
        return bool(self.public_models or self.model.zero_shot)

    @property
    def has_sources(self) -> bool:
        return bool(self.public) or self.has_models

    @property
    def test_share(self) -> float:
        return 0.0 if self.private.test else self.split.test
