"""When moving the body pays: `head`, `lora` and `full` on SST-2, beside Opacus with a tuned step size."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from experiments.harness.bench import Bench, Figures, add_bench_options, model_of, seeded, varied
from experiments.harness.markdown import plain, table
from experiments.harness.results import Results, stored_results, study_parser, write_results
from experiments.league.row import DELTA, Folders
from mixmin.config.schema import Config
from mixmin.runs.run import Run

_MODEL, _CLASSES, _TOKENS = "google/bert_uncased_L-2_H-128_A-2", ("negative", "positive"), 64
_PHRASES, _EPSILONS, _METHODS = 20_000, (1, 8), ("head", "lora", "full")
_RATES, _BATCH_SIZE, _AT_ONCE, _TIMED_STEPS = (1e-3, 3e-3, 1e-2), 1000, 125, 2


def main(argv: list[str]) -> None:
    parser = study_parser("body", __doc__)
    parser.add_argument("--data", type=Path, help="the folder of data sets; see experiments/README.md")
    parser.add_argument("--keep-opacus", action="store_true", help="take its scores from the stored results")
    add_bench_options(parser)
    options = parser.parse_args(argv)
    bench, rows = Bench(options.work), []
    phrases = _phrases(Folders(options.data, Path(), bench.folder), 200 if options.quick else _PHRASES)
    base = _config(phrases, bench.folder)
    stored = stored_results("body", options)["rows"] if options.keep_opacus else []
    kept = {row["epsilon"]: row["opacus"] for row in stored}
    for epsilon in _EPSILONS:
        row: dict[str, Any] = {"epsilon": epsilon}
        for method in _METHODS:
            changes = {"privacy.epsilon": epsilon, "finetune.method": method}
            found = bench.run(varied(base, changes, seeded(0)), _accuracy)
            row[method] = {key: found[key] for key in ("accuracy", "seconds")}
        row["opacus"] = kept.get(epsilon) or [
            _opacus(phrases, epsilon, rate, row["full"]["seconds"]) for rate in _RATES
        ]
        rows.append(row)
        print(row, write_results("body", options, {"rows": rows}), flush=True)
    print(*tables({"rows": rows}).values())


def tables(results: Results) -> dict[str, str]:
    def line(row: dict[str, Any]) -> list[str]:
        arms = [*(row[method] for method in _METHODS), max(row["opacus"], key=lambda one: one["accuracy"])]
        return [str(row["epsilon"]), *(f"{plain(one['accuracy'])} ({one['seconds']:.0f} s)" for one in arms)]

    header = ["ε", *(f"`{method}`" for method in _METHODS), "Opacus, at its best step size"]
    return {"body": table(header, map(line, results["rows"]))}


def _phrases(folders: Folders, size: int) -> pd.DataFrame:
    """The step size's constants were chosen on other phrases, and never on the development set."""
    rows = pd.read_parquet(folders.file("text/sst2/sst2.parquet"))
    train = rows[rows["split"] == "train"].assign(text=lambda own: own["text"].str.strip())
    train = train.drop_duplicates("text").sample(frac=1, random_state=1)[_PHRASES:][:size]
    return pd.concat([train, rows[rows["split"] == "dev"]])


def _config(phrases: pd.DataFrame, work: Path) -> Config:
    size = int((phrases["split"] == "train").sum())
    phrases.assign(labels=[_CLASSES[one] for one in phrases["label"]]).to_parquet(
        path := work / "sst2.parquet"
    )
    private = {"name": "sst2", "path": str(path), "classes": _CLASSES, "num_units": size}
    settings = {"task": "multiclass", "modality": "text", "output": "run"}
    return Config.model_validate(
        settings
        | {
            "private": private | {"test": {"where": {"split": "dev"}}},
            "privacy": {"epsilon": 1, "delta": DELTA},
        }
        | {"model": {"name": _MODEL, "max_length": _TOKENS}, "compute": {"physical_batch_size": 512}}
    )


def _accuracy(run: Run) -> Figures:
    records = run.test_records()
    return {
        "accuracy": float(
            (run.task.apply(model_of(run), records).argmax(1) == records.labels.argmax(1)).mean()
        )
    }


def _opacus(phrases: pd.DataFrame, epsilon: float, rate: float, seconds: float) -> Figures:
    """Adam on all but the embeddings, whose per-record gradients would take most of the time, for as many
    steps as fit into `seconds`. Phrases of like length share a physical batch."""
    from opacus import GradSampleModule
    from opacus.accountants.utils import get_noise_multiplier
    from opacus.optimizers import DPOptimizer
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(_MODEL)(
        list(phrases["text"]), padding=True, truncation=True, max_length=_TOKENS, return_tensors="pt"
    )
    lengths, labels = tokens["attention_mask"].sum(dim=1), torch.tensor(phrases["label"].to_numpy())
    is_train = torch.tensor((phrases["split"] == "train").to_numpy())
    train, test = (side.nonzero().flatten() for side in (is_train, ~is_train))
    train, sample_rate = train[lengths[train].argsort()], min(_BATCH_SIZE / len(train), 1)

    def logits(model: nn.Module, rows: Tensor) -> Tensor:
        found: Tensor = model(
            **{name: own[rows, : lengths[rows].max()] for name, own in tokens.items()}
        ).logits
        return found

    def trained(steps: int, noise: float) -> tuple[nn.Module, float]:
        torch.manual_seed(0)
        network = AutoModelForSequenceClassification.from_pretrained(
            _MODEL, hidden_dropout_prob=0, attention_probs_dropout_prob=0
        )
        network.base_model.embeddings.requires_grad_(False)
        model, started = GradSampleModule(network.train(), loss_reduction="sum"), time.process_time()
        adam = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], rate)
        optimizer = DPOptimizer(
            adam, noise_multiplier=noise, max_grad_norm=0.1, expected_batch_size=None, loss_reduction="sum"
        )
        for _ in range(steps):
            parts = train[torch.rand(len(train)) < sample_rate].split(_AT_ONCE)
            for rows in parts:
                nn.functional.cross_entropy(logits(model, rows), labels[rows], reduction="sum").backward()
                optimizer.signal_skip_step(rows is not parts[-1])
                optimizer.step()
                optimizer.zero_grad()
        return model, time.process_time() - started

    steps = max(round(seconds * _TIMED_STEPS / trained(_TIMED_STEPS, 1)[1]), 1)
    budget = {"target_epsilon": epsilon, "target_delta": DELTA, "sample_rate": sample_rate, "steps": steps}
    model, taken = trained(steps, get_noise_multiplier(**budget, accountant="prv"))
    with torch.no_grad():
        accuracy = float((logits(model, test).argmax(dim=1) == labels[test]).float().mean())
    return {"rate": rate, "steps": steps, "accuracy": round(accuracy, 4), "seconds": round(taken, 1)}
