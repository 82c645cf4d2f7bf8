"""What privacy costs GPT-2 as it learns to describe restaurants from their attributes (the E2E challenge).

It is configs/e2e_gpt2.yaml for a CPU: adapters, a part of one epoch, and the default step size. Both budgets
get the same steps. As in the paper, each test prompt is answered by a search with five beams, and scored
against all of its references. BLEU is sacreBLEU's, in lower case.
"""

from __future__ import annotations

import argparse
import math
from itertools import zip_longest
from pathlib import Path

import pyarrow.parquet as pq
from sacrebleu import corpus_bleu

from experiments.harness import markdown
from experiments.harness.bench import Bench, Changes, Figures, add_bench_options, model_of, seeded, varied
from experiments.harness.datasets.enron import add_text_option, public_sets
from experiments.harness.results import CONFIGS, Results, stored_results, study_parser, write_results
from mixmin import load_config
from mixmin.commands.allocator import keep_freed_memory
from mixmin.config.schema import Config
from mixmin.data.documents import Document
from mixmin.errors import InputError
from mixmin.runs.run import Run
from mixmin.tasks.objectives.next_token.generate import Sampling, continuations

_STEPS, _SAMPLE_RATE = 40, 0.003
_ON_A_CPU: Changes = {
    "finetune": {"method": "lora", "steps": _STEPS, "sample_rate": _SAMPLE_RATE},
    "compute": {"physical_batch_size": 8},
}
_LLAMA = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QUICK: Changes = {
    "model": {"name": "llama", "args": _LLAMA, "vocab_size": 300, "max_length": 96},
    "mixture.method": "uniform",
    "pretrain.steps": 1,
    "finetune.steps": 1,
}
_SEARCH = Sampling(temperature=0, max_tokens=64, batch_size=16, num_beams=5)


def main(argv: list[str]) -> None:
    parser = study_parser("e2e", __doc__)
    parser.add_argument("--epsilons", nargs="+", type=float, default=[3, math.inf])
    add_bench_options(parser)
    add_text_option(parser)
    options = parser.parse_args(argv)
    keep_freed_memory()
    bench, config = Bench(options.work), _config(options)
    for epsilon in options.epsilons:
        found = bench.run(varied(config, {"privacy.epsilon": epsilon}, seeded(0)), answers)
        row = {"epochs": _STEPS * _SAMPLE_RATE, "bleu": round(found["bleu"], 2), "seconds": found["seconds"]}
        rows = stored_results("e2e", options).get("budgets", {}) | {f"{epsilon:g}": row}
        print(row, found["example"], write_results("e2e", options, {"budgets": rows}), flush=True)
    print(tables({"budgets": rows})["e2e"])


def answers(run: Run) -> Figures:
    references: dict[str, list[str]] = {}
    for row in pq.read_table(run.config.private.path, filters=[("split", "=", "test")]).to_pylist():
        references.setdefault(row["prompt"], []).append(row["completion"])
    written = list(continuations(model_of(run), list(map(Document, references)), _SEARCH))
    bleu = corpus_bleu(written, list(zip_longest(*references.values())), lowercase=True).score
    return {"bleu": bleu, "example": written[0]}


def tables(results: Results) -> dict[str, str]:
    lines = (
        [epsilon, f"{row['epochs']:g}", markdown.plain(row["bleu"], 1), f"{row['seconds'] / 60:.0f} min"]
        for epsilon, row in sorted(results["budgets"].items(), key=lambda one: float(one[0]))
    )
    return {"e2e": markdown.table(["ε", "Epochs", "BLEU", "CPU time of training"], lines)}


def _config(options: argparse.Namespace) -> Config:
    config = load_config(CONFIGS / "e2e_gpt2.yaml")
    folder = (options.text or Path(config.private.path).parents[1]).absolute()
    if not (file := folder / "e2e/e2e.parquet").is_file():
        raise InputError(f"--text: {folder} has no e2e/e2e.parquet; experiments/README.md says what it holds")
    quick = {**_QUICK, "public": public_sets(folder, quick=True)} if options.quick else {}
    return varied(config, {"private.path": str(file)}, _ON_A_CPU, quick)
