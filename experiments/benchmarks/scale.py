"""Time and peak memory of a whole run, on ten times the data. The records are made up and the models tiny,
so that the figures are those of reading, caching and batching."""

from __future__ import annotations

import io
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from PIL import Image

from experiments.harness import markdown
from experiments.harness.results import study_parser, write_results

Write = Callable[[Path, int], dict[str, Any]]

_FINDINGS = [f"finding{number}" for number in range(14)]
_RECORDS_PER_UNIT = {"images": 4, "emails": 20}
_ROW_GROUP = 1000


def main(argv: Sequence[str]) -> None:
    options = study_parser("scale", __doc__).parse_args(argv)
    cases: dict[str, tuple[Write, int]] = {"images": (_images, 11_000), "emails": (_emails, 30_000)}
    figures: dict[str, Any] = {}
    for name, (write, count) in cases.items():
        sizes = [400] if options.quick else [count, 10 * count]
        figures[name] = [_measure(write, size, size // _RECORDS_PER_UNIT[name]) for size in sizes]
    print(table(figures), write_results("scale", options, figures), sep="\n\n")


def table(figures: dict[str, Any]) -> str:
    return markdown.table(
        ["Private data", "Time", "Peak memory"],
        (
            [f"{row['records']:,} {name}", f"{row['seconds']:.0f} s", f"{row['peak_megabytes']:,} MB"]
            for name in _RECORDS_PER_UNIT
            for row in figures[name]
        ),
    )


def _measure(write: Write, count: int, num_units: int) -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings: dict[str, Any] = write(folder, count) | {
            "output": "run",
            "privacy": {"epsilon": 1, "delta": 1e-6, "ledger": "ledger.sqlite"},
            "pretrain": {"steps": 10},
            "finetune": {"steps": 20, "sample_rate": 0.05},
            "compute": {"cache": "cache", "physical_batch_size": 64},
        }
        settings["private"] |= {"name": "made-up", "num_units": num_units}
        (folder / "run.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8")
        return measure_run(folder / "run.yaml", count)


def measure_run(config: Path, count: int) -> dict[str, Any]:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "mixmin", "run", "--config", config]) as job:
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise SystemExit(f"the run on {count:,} records failed")
    return {
        "records": count,
        "seconds": round(time.perf_counter() - started, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_megabytes": round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6),
    }


def _images(folder: Path, count: int) -> dict[str, Any]:
    """Decoded, 110,000 of these are 1.35 GB, so holding them in memory would show."""
    rng = np.random.default_rng(0)

    def jpeg() -> bytes:
        file = io.BytesIO()
        Image.fromarray(rng.integers(0, 256, (96, 96), dtype=np.uint8)).save(file, "JPEG")
        return file.getvalue()

    schema = pa.schema({"image": pa.binary(), "labels": pa.string(), "patient": pa.int64()})
    for name, size in (("private", count), ("public", 200)):
        with pq.ParquetWriter(folder / f"{name}.parquet", schema) as writer:
            for start in range(0, size, _ROW_GROUP):
                rows = range(start, min(start + _ROW_GROUP, size))
                patients = [row // _RECORDS_PER_UNIT["images"] for row in rows]
                writer.write(
                    pa.table(
                        [[jpeg() for _ in rows], rng.choice(_FINDINGS, len(rows)), patients], schema=schema
                    )
                )
    return {
        "task": "multilabel",
        "private": {"path": "private.parquet", "classes": _FINDINGS, "unit": "patient"},
        "public": {"public": {"path": "public.parquet", "split_by": "labels"}},
        "model": {"name": "test_resnet", "image_size": 64},
        "proxies": {"kind": "probe"},
    }


def _emails(folder: Path, count: int) -> dict[str, Any]:
    """Raw messages of about 900 characters, in one mbox."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 9))) for _ in range(5000)])

    def body() -> str:
        return " ".join(words[rng.zipf(1.3, rng.integers(20, 280)) % len(words)])

    with (folder / "mail.mbox").open("w", encoding="utf-8") as file:
        for _ in range(count):
            sender = f"user{rng.integers(count // _RECORDS_PER_UNIT['emails'])}@example.com"
            file.write(
                f"From {sender} Mon Jan  1 00:00:00 2001\nFrom: {sender}\nSubject: notes\n\n{body()}\n\n"
            )
    pq.write_table(pa.table({"text": [body() for _ in range(500)]}), folder / "public.parquet")
    return {
        "task": "causal_lm",
        "private": {"path": "mail.mbox", "unit": "sender"},
        "public": {"public": {"path": "public.parquet"}},
        "mixture": {"clusters": 64},
        "model": {
            "name": "gpt2",
            "vocab_size": 512,
            "max_length": 32,
            "args": {"n_embd": 16, "n_layer": 1, "n_head": 2},
        },
    }
