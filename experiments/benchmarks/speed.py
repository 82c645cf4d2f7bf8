"""Time a private step beside a plain one and Opacus's two modes, with the peak memory of each.

Every method has a process of its own, so that none inherits another's heap, and they step in turn.
Memory is read from /proc, so this needs Linux.
"""

import json
import multiprocessing
import os
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from experiments.benchmarks.speed_cases import CASES, head_only
from experiments.benchmarks.speed_steps import METHODS
from experiments.benchmarks.speed_tables import tables, update_docs
from experiments.harness.results import RESULTS, study_parser, write_results
from mixmin.commands.allocator import keep_freed_memory
from mixmin.privacy.clipping import clipped_gradient_sum

Figures = dict[str, Any]

_OPACUS = ("opacus_hooks", "opacus_ghost")
# The cheapest step for each image is the one that reading is likeliest to hold up.
_READ_FROM_DISK = "convnext_atto"
_GROWN = "resnet18"


@dataclass(frozen=True)
class Settings:
    quick: bool
    threads: int
    repeats: int

    @property
    def logical_batch(self) -> int:
        return 16 if self.quick else 256


class _Worker:
    """One method on one case, in a process that does nothing else."""

    current: "_Worker"

    def __init__(self, case: str, method: str, num_records: int, settings: Settings) -> None:
        warnings.simplefilter("ignore")
        torch.set_num_threads(settings.threads)
        torch.manual_seed(0)
        keep_freed_memory()  # Our commands ask for it, so the others get it too.
        self._idle = _status("RssAnon")
        self._case = CASES[case](num_records, settings.quick)
        self._step = METHODS[method](self._case)
        # The first step makes Adam's state, probes the model and compiles kernels.
        self._step(self._case.units[: self._case.physical_batch_size])

    @staticmethod
    def start(case: str, method: str, num_records: int, settings: Settings) -> str | None:
        """Returns why Opacus cannot run the case, if it cannot."""
        try:
            _Worker.current = _Worker(case, method, num_records, settings)
        except (NotImplementedError, RuntimeError) as error:
            if method not in _OPACUS:
                raise
            return str(error).splitlines()[0]
        return None

    @staticmethod
    def step() -> tuple[float, float, float]:
        """Seconds of CPU, seconds on the clock, and the peak so far in MiB, without the libraries' code."""
        worker, cpu, clock = _Worker.current, time.process_time(), time.perf_counter()
        worker._step(worker._case.units)
        cpu, clock = time.process_time() - cpu, time.perf_counter() - clock
        return cpu, clock, _status("VmHWM") - _status("RssFile") - _status("RssShmem") - worker._idle


def _status(field: str) -> float:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) / 1024


def measure(case: str, repeats: dict[str, int], num_records: int, settings: Settings) -> Figures:
    """For each method its figures, or why it fails."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    figures: Figures = {}
    with ExitStack() as stack:
        workers = {method: stack.enter_context(ProcessPoolExecutor(1, context)) for method in repeats}
        steps: dict[str, list[tuple[float, float, float]]] = {}
        for method, worker in workers.items():
            if failure := worker.submit(_Worker.start, case, method, num_records, settings).result():
                figures[method] = {"fails": failure}
            else:
                steps[method] = []
        for _ in range(max(repeats.values())):
            for method, taken in steps.items():
                if len(taken) < repeats[method]:
                    taken.append(workers[method].submit(_Worker.step).result())
    for method, taken in steps.items():
        cpu, clock, peaks = ([round(value, 4) for value in values] for values in zip(*taken, strict=True))
        seconds = statistics.median(cpu if settings.threads == 1 else clock)
        figures[method] = {"seconds": seconds, "peak_mib": round(peaks[-1], 1), "cpu": cpu, "clock": clock}
    return {method: figures[method] for method in repeats}


def compare(case: str, settings: Settings) -> Figures:
    methods = ["plain", "ours", *["ours_from_disk"] * (case == _READ_FROM_DISK)]
    repeats = dict.fromkeys(methods, settings.repeats) | dict.fromkeys(_OPACUS, 1)
    return measure(case, repeats, settings.logical_batch, settings)


def growth(settings: Settings) -> Figures:
    """Our peak memory, by the size of the logical batch."""
    sizes = [settings.logical_batch // 2, settings.logical_batch, 4 * settings.logical_batch]
    peaks = {str(size): measure(_GROWN, {"ours": 1}, size, settings)["ours"]["peak_mib"] for size in sizes}
    return {"case": _GROWN, "peak_mib": peaks}


def head_only_call(settings: Settings) -> Figures:
    """The public function, called again and again as an audit does."""
    torch.set_num_threads(settings.threads)
    case = head_only(1000)
    batch, calls = case.load(torch.arange(len(case.units)).numpy()), []
    clock = time.process_time if settings.threads == 1 else time.perf_counter
    for _ in range(5 if settings.quick else 200):
        start = clock()
        clipped_gradient_sum(case.model, case.loss, batch, units=case.units, clip_norm=1.0)
        calls.append(clock() - start)
    return {"records": len(case.units), "units": len(set(case.units)), "seconds": statistics.median(calls)}


def main(argv: list[str]) -> None:
    parser = study_parser("speed", __doc__)
    parser.add_argument(
        "--threads", type=int, default=1, help="1 measures CPU time (default); more measure time on the clock"
    )
    options = parser.parse_args(argv)
    if options.threads < 1:
        parser.error("--threads must be at least 1")
    settings = Settings(options.quick, options.threads, repeats=1 if options.quick else 3)

    with ThreadPoolExecutor(2 if len(os.sched_getaffinity(0)) >= 2 * settings.threads else 1) as lanes:
        longest_first = {case: lanes.submit(compare, case, settings) for case in reversed(CASES)}
        grown = lanes.submit(growth, settings)
    figures = {
        "threads": settings.threads,
        "repeats": settings.repeats,
        "logical_batch": settings.logical_batch,
        "cases": {case: longest_first[case].result() for case in CASES},
        "growth": grown.result(),
        "head_only": head_only_call(settings),
    }
    path = write_results("speed", options, figures)
    results = json.loads(path.read_text(encoding="utf-8"))
    print(tables(results))
    if path.parent == RESULTS:
        update_docs(results)
