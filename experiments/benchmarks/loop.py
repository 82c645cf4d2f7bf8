"""A whole training loop with `DPSGD` and with Opacus, for each record and with the same settings.

Times are of one thread's CPU. Calibrating the noise is timed once and apart, and all else counts as the loop:
checks, the ledger, the data loader and the steps. Both of Opacus's modes are timed, and the faster one then
runs on the other seeds. Trials that are in the results file are kept; delete it to time them again.
"""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import torch
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from opacus.utils.batch_memory_manager import BatchMemoryManager
from scipy import stats
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from experiments.harness import markdown
from experiments.harness.datasets.fashion import add_fashion_option, read_fashion
from experiments.harness.results import Results, Row, stored_results, study_parser, write_results
from mixmin import DPSGD
from mixmin.privacy.accounting import calibrate

_EPSILON, _DELTA, _CLIP_NORM, _PHYSICAL_BATCH_SIZE = 1.0, 1e-5, 1.0, 512
_TITLES = {"mlp": "MLP", "cnn": "small CNN", "distilbert": "DistilBERT"}


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    train: TensorDataset
    test: TensorDataset | None
    batch_size: int
    """Expected. It divides the records, since Opacus takes its rate from the loader's length."""
    epochs: int
    learning_rate: float
    hooks_batch_size: int
    """Opacus's hooks hold a whole gradient for each record of a physical batch."""


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.Tanh(), nn.Linear(256, 10))


def cnn() -> nn.Module:
    """The tanh network of Papernot et al. (2021)."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


class DistilBert(nn.Module):
    """All of it is trained. Its weights are random, so only the time is compared."""

    def __init__(self, **sizes: int) -> None:
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        super().__init__()
        config = DistilBertConfig(dropout=0, attention_dropout=0, seq_classif_dropout=0, **sizes)
        self.network = DistilBertForSequenceClassification(config)

    def forward(self, tokens: Tensor) -> Tensor:
        # Opacus needs the positions once for each record.
        positions = torch.arange(tokens.shape[1]).repeat(len(tokens), 1)
        logits: Tensor = self.network(input_ids=tokens, position_ids=positions).logits
        return logits


def _case(name: str, options: argparse.Namespace) -> Case:
    if name == "distilbert":
        sizes = {"n_layers": 1, "dim": 24, "hidden_dim": 8, "vocab_size": 100} if options.quick else {}
        random = torch.Generator().manual_seed(0)
        tokens, labels = torch.randint(1, 100, (128, 32), generator=random), torch.arange(128) % 2
        return Case(partial(DistilBert, **sizes), TensorDataset(tokens, labels), None, 16, 1, 1e-3, 4)
    train, test = (
        TensorDataset(torch.tensor(pixels[:10_000, None]) / 127.5 - 1, torch.tensor(labels[:10_000]).long())
        for pixels, labels in (read_fashion("train", options.fashion), read_fashion("t10k", options.fashion))
    )
    case = Case({"mlp": mlp, "cnn": cnn}[name], train, test, 250, 3, 1.0, _PHYSICAL_BATCH_SIZE)
    return (
        replace(case, train=TensorDataset(*train[:100]), batch_size=50, epochs=1) if options.quick else case
    )


def calibrations(sample_rate: float, steps: int) -> Row:
    """Each library's noise multiplier, by its default accountant, and the seconds that finding it takes."""
    started = time.process_time()
    ours = calibrate(_EPSILON, _DELTA, sample_rate, steps).noise_multiplier
    between = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        theirs = get_noise_multiplier(
            target_epsilon=_EPSILON,
            target_delta=_DELTA,
            sample_rate=sample_rate,
            steps=steps,
            accountant="prv",
        )
    seconds = {"mixmin": round(between - started, 2), "opacus": round(time.process_time() - between, 2)}
    return {"noise": {"mixmin": ours, "opacus": theirs}, "calibration": seconds}


def with_mixmin(case: Case, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    with TemporaryDirectory() as scratch:
        training = DPSGD(
            model,
            lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none"),
            case.train,
            epsilon=_EPSILON,
            delta=_DELTA,
            steps=_steps(case),
            sample_rate=_rate(case),
            num_units=len(case.train),
            clip_norm=_CLIP_NORM,
            physical_batch_size=_PHYSICAL_BATCH_SIZE,
            name="benchmark",
            ledger=Path(scratch, "ledger.sqlite"),
        )
        for _ in training:
            optimizer.step()


def with_opacus(
    case: Case, model: nn.Module, optimizer: torch.optim.Optimizer, mode: str, noise: float
) -> None:
    model, optimizer, *ghost_loss, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        data_loader=DataLoader(case.train, case.batch_size),
        criterion=nn.CrossEntropyLoss(),
        noise_multiplier=noise,
        max_grad_norm=_CLIP_NORM,
        grad_sample_mode=mode,
    )
    loss = ghost_loss[0] if ghost_loss else nn.CrossEntropyLoss()
    most = _PHYSICAL_BATCH_SIZE if ghost_loss else case.hooks_batch_size
    for _ in range(case.epochs):
        with BatchMemoryManager(data_loader=loader, max_physical_batch_size=most, optimizer=optimizer) as own:
            for inputs, labels in own:
                loss(model(inputs), labels).backward()
                optimizer.step()
                optimizer.zero_grad()


METHODS = ("mixmin", "hooks", "ghost")


def _rate(case: Case) -> float:
    return case.batch_size / len(case.train)


def _steps(case: Case) -> int:
    return case.epochs * len(case.train) // case.batch_size


def _trial(case: Case, method: str, seed: int, noise: float) -> Row:
    torch.manual_seed(seed)
    model = case.build()
    optimizer, started = torch.optim.SGD(model.parameters(), case.learning_rate), time.process_time()
    with warnings.catch_warnings(action="ignore"):
        if method == "mixmin":
            with_mixmin(case, model, optimizer)
        else:
            with_opacus(case, model, optimizer, method, noise)
    row: Row = {"method": method, "seed": seed, "seconds": round(time.process_time() - started, 2)}
    if case.test is not None:
        inputs, labels = case.test.tensors
        with torch.no_grad():
            row["accuracy"] = round(float((model.eval()(inputs).argmax(1) == labels).double().mean()), 4)
    print(row, flush=True)
    return row


def _compare(name: str, cases: Results, options: argparse.Namespace) -> Iterator[None]:
    """Add the trials that `cases` lacks, and yield after each, so that an interrupted run can go on."""
    case = _case(name, options)
    if name not in cases:
        sizes: Row = {"steps": _steps(case), "batch_size": case.batch_size}
        alike = next((other for other in cases.values() if sizes.items() <= other.items()), None)
        cases[name] = sizes | (alike or calibrations(_rate(case), _steps(case))) | {"rows": []}
        yield
    calibrate(_EPSILON, _DELTA, _rate(case), _steps(case))  # It is remembered, and so not timed again.
    rows = cases[name]["rows"]
    for seed in range(options.seeds if case.test else 1):
        for method in ("mixmin", _faster(rows)) if seed else options.methods:
            if not any((row["method"], row["seed"]) == (method, seed) for row in rows):
                rows.append(_trial(case, method, seed, cases[name]["noise"]["opacus"]))
                yield


def _faster(rows: list[Row]) -> str:
    """Of Opacus's modes."""
    first = [row for row in rows if row["method"] != "mixmin" and not row["seed"]]
    return str(min(first, key=lambda row: row["seconds"])["method"]) if first else "ghost"


def table(results: Results) -> str:
    """Pairs are mixmin's and then Opacus's. Accuracies are means, with their standard errors."""

    def line(name: str, case: Results) -> list[str]:
        by_method = {method: [row for row in case["rows"] if row["method"] == method] for method in METHODS}
        times = [
            f"{median(row['seconds'] for row in rows):.1f} s" if rows else markdown.MISSING
            for rows in by_method.values()
        ]
        calibration = "{mixmin:.1f} s, {opacus:.1f} s".format(**case["calibration"])
        accuracy = ", ".join(_accuracy(by_method[method]) for method in ("mixmin", _faster(case["rows"])))
        return [_TITLES[name], f"{case['steps']} × {case['batch_size']}", *times, calibration, accuracy]

    header = ["Model", "Steps × batch", "mixmin", "Opacus hooks", "Opacus ghost", "Calibration", "Accuracy"]
    return markdown.table(header, (line(*item) for item in results["cases"].items()))


def _accuracy(rows: list[Row]) -> str:
    found = [row["accuracy"] for row in rows if "accuracy" in row]
    spread = f" ± {stats.sem(found):.3f} ({len(found)} seeds)" if len(found) > 1 else ""
    return f"{fmean(found):.3f}{spread}" if found else markdown.MISSING


def main(argv: list[str]) -> None:
    parser = study_parser("loop", __doc__)
    parser.add_argument(
        "--cases", nargs="+", choices=_TITLES, default=list(_TITLES), help="the models to time"
    )
    parser.add_argument("--seeds", type=int, default=5, help="for the accuracy")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="for the first seed")
    add_fashion_option(parser)
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    torch.optim.SGD(mlp().parameters()).step()  # The first use of an optimizer imports much.
    cases = stored_results("loop", options).get("cases", {})
    for name in options.cases:
        for _ in _compare(name, cases, options):
            write_results("loop", options, {"cases": cases})
    print(table({"cases": cases}))
