"""What privacy costs a model that learns to describe restaurants from their attributes (the E2E challenge).

It is configs/e2e_gpt2.yaml with a small new model, briefly pretrained on the Enron study's public sets. All
budgets get the same steps, and the default step size. BLEU is sacreBLEU's, in lower case, for a greedy answer
to each test prompt against all of its references.
"""

from __future__ import annotations

import argparse
import math
import re
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sacrebleu import corpus_bleu

from experiments.harness import markdown
from experiments.harness.bench import Bench, Changes, Figures, add_bench_options, model_of, seeded, varied
from experiments.harness.datasets.enron import add_text_option, public_sets
from experiments.harness.results import CONFIGS, Results, study_parser, write_results
from mixmin import load_config
from mixmin.config.schema import Config
from mixmin.data.documents import Document
from mixmin.errors import InputError
from mixmin.runs.run import Run
from mixmin.tasks.objectives.next_token.generate import Sampling, continuations

EPSILONS = (3, 8, math.inf)

_LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_SMALL: Changes = {
    "model": {
        "name": "llama",
        "args": _LLAMA | {"tie_word_embeddings": True},
        "vocab_size": 2048,
        "max_length": 96,
    },
    "mixture.method": "uniform",
    "pretrain": {"steps": 150, "batch_size": 16},
    "finetune": {"steps": 400, "sample_rate": 0.005, "max_records_per_unit": 1},
    "compute.physical_batch_size": 64,
}
_QUICK: Changes = {
    "model.vocab_size": 300,
    "pretrain.steps": 1,
    "finetune.steps": 1,
    "finetune.sample_rate": 1,
}
_QUICK_ROWS = 30
# The attributes' names would fill half of a small model's window.
_SHORTER = {r"customer rating\[": "rated ", r"familyFriendly\[": "kids ", r"near\[": "near ", r"\w+\[|\]": ""}


def main(argv: list[str]) -> None:
    parser = study_parser("e2e", __doc__)
    add_bench_options(parser)
    add_text_option(parser)
    options = parser.parse_args(argv)
    bench = Bench(options.work)
    config, rows = _config(options, bench), []
    for epsilon in EPSILONS:
        changed = varied(config, {"privacy.epsilon": epsilon})
        runs = [bench.run(varied(changed, seeded(seed)), answers) for seed in range(options.seeds or 1)]
        means = {key: round(float(np.mean([run[key] for run in runs])), 2) for key in ("perplexity", "bleu")}
        rows.append({"epsilon": f"{epsilon:g}", **means, "seeds": len(runs), "seconds": runs[0]["seconds"]})
        print(rows[-1], runs[0]["example"], flush=True)
    print(tables({"rows": rows})["e2e"], write_results("e2e", options, {"rows": rows}), sep="\n\n")


def answers(run: Run) -> Figures:
    model = model_of(run)
    nats, tokens = run.task.apply(model, run.test_records()).sum(axis=0)
    references: dict[str, list[str]] = {}
    for row in pq.read_table(run.config.private.path, filters=[("split", "=", "test")]).to_pylist():
        references.setdefault(row["prompt"], []).append(row["completion"])
    written = list(continuations(model, list(map(Document, references)), Sampling(0, max_tokens=64)))
    bleu = corpus_bleu(written, list(zip_longest(*references.values())), lowercase=True).score
    return {"perplexity": math.exp(nats / tokens), "bleu": bleu, "example": written[0]}


def tables(results: Results) -> dict[str, str]:
    lines = (
        [row["epsilon"], markdown.plain(row["perplexity"], 2), markdown.plain(row["bleu"], 1)]
        for row in results["rows"]
    )
    return {"e2e": markdown.table(["ε", "Perplexity of the answers", "BLEU"], lines)}


def _config(options: argparse.Namespace, bench: Bench) -> Config:
    config = load_config(CONFIGS / "e2e_gpt2.yaml")
    folder = (options.text or Path(config.private.path).parents[1]).absolute()
    if not (folder / "e2e/e2e.parquet").is_file():
        raise InputError(f"--text: {folder} has no e2e/e2e.parquet; experiments/README.md says what it holds")
    rows = pq.read_table(folder / "e2e/e2e.parquet").to_pylist()
    rows = rows[:: len(rows) // _QUICK_ROWS] if options.quick else rows
    for row in rows:
        for pattern, shorter in _SHORTER.items():
            row["prompt"] = re.sub(pattern, shorter, row["prompt"])
    pq.write_table(
        pa.Table.from_pylist(rows), file := bench.folder / f"e2e{'-quick' * options.quick}.parquet"
    )
    data = {"private.path": str(file), "public": public_sets(folder, quick=options.quick)}
    return varied(config, data, _SMALL, _QUICK if options.quick else {})
