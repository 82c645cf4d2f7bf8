"""The configs of the Enron study: configs/enron.yaml with a smaller model or a pretrained one."""

from __future__ import annotations

import argparse
import hashlib
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from experiments.harness.bench import Bench, Changes, varied
from experiments.harness.results import CONFIGS
from mixmin import load_config
from mixmin.config.schema import Config
from mixmin.errors import InputError

_TEST_BELOW = 0.1
_NUM_BUSIEST = 150

_SMALL: Changes = {
    "private.num_units": 6600,
    "model.args.hidden_size": 48,
    "model.args.intermediate_size": 96,
    "model.args.num_hidden_layers": 1,
    "pretrain.steps": 500,
    "finetune.steps": 20,
    "finetune.sample_rate": 0.05,
    "finetune.max_records_per_unit": 1,
    "compute.physical_batch_size": 128,
}
_FOR_FEW_USERS: Changes = {
    "private.num_units": _NUM_BUSIEST,
    "finetune.steps": 8,
    "finetune.sample_rate": 1,
    "finetune.max_records_per_unit": 2,
}
_LARGER: Changes = {
    "model.name": "gpt2",
    "model.args": {"n_layer": 2, "n_embd": 128, "n_head": 4},
    "pretrain.steps": 1500,
}
_PRETRAINED: Changes = {
    "model": {"name": "distilbert/distilgpt2", "max_length": 32},
    "pretrain.steps": 60,
    "finetune": {"method": "lora", "steps": 10, "sample_rate": 0.03, "max_records_per_unit": 1},
    "compute.physical_batch_size": 32,
}
_CHARACTERS_FOR_PRETRAINED = 200
_QUICK: Changes = {
    "model.args.hidden_size": 8,
    "model.vocab_size": 300,
    "model.max_length": 16,
    "pretrain.steps": 2,
    "finetune.steps": 1,
    "finetune.sample_rate": 1,
}
_QUICK_EMAILS, _QUICK_TOKENS = 100, 2000


def add_text_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text", type=Path, help="the folder with enron.parquet and public/ (default: as in the config)"
    )


def public_sets(folder: Path, *, quick: bool) -> dict[str, dict[str, object]]:
    limit = {"max_tokens": _QUICK_TOKENS} if quick else {}
    specs = load_config(CONFIGS / "enron.yaml").public
    return {
        name: {"path": str(folder / "public" / Path(one.path).name), **limit} for name, one in specs.items()
    }


def enron_configs(options: argparse.Namespace, bench: Bench) -> dict[str, Config]:
    """All have the same test senders. `distilgpt2` is judged on the start of one email of each."""
    config = load_config(CONFIGS / "enron.yaml")
    folder = (options.text or Path(config.private.path).parent).absolute()
    if not (folder / "enron.parquet").is_file():
        raise InputError(f"--text: {folder} has no enron.parquet; experiments/README.md says what it holds")
    public = public_sets(folder, quick=options.quick)
    mail = pq.read_table(folder / "enron.parquet")
    mail = mail[:: len(mail) // _QUICK_EMAILS] if options.quick else mail
    senders = mail["user_id"].to_pylist()
    hashes = np.array([int.from_bytes(hashlib.sha256(one.encode()).digest()[:4]) / 2**32 for one in senders])
    test = hashes < _TEST_BELOW
    busiest = dict(Counter(np.array(senders)[~test].tolist()).most_common(_NUM_BUSIEST))

    is_first = np.isin(np.arange(len(senders)), np.unique(senders, return_index=True)[1])
    mail = mail.append_column("part", pa.array(np.where(test, "test", "train")))
    starts = pc.if_else(
        test, pc.utf8_slice_codeunits(mail["text"], 0, _CHARACTERS_FOR_PRETRAINED), mail["text"]
    )
    short = mail.drop_columns("text").append_column("text", starts)

    choices = {
        "all": (mail, {}),
        "larger": (mail, {} if options.quick else _LARGER),
        "busiest": (mail.filter(test | [sender in busiest for sender in senders]), _FOR_FEW_USERS),
        "distilgpt2": (short.filter(~test | is_first), {} if options.quick else _PRETRAINED),
    }
    configs = {}
    for name, (rows, changes) in choices.items():
        file = bench.folder / f"enron-{name}{'-quick' if options.quick else ''}.parquet"
        pq.write_table(rows, file)
        data = {"private.path": str(file), "private.test": {"where": {"part": "test"}}, "public": public}
        configs[name] = varied(config, data, _SMALL, changes, _QUICK if options.quick else {})
    return configs
