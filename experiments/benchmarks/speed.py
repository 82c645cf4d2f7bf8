"""Time one call of the clipping and a whole private step, beside plain ones and Opacus's two modes.

Every method has a process of its own, so that none inherits another's heap, and they take turns.
The CPU's memory is read from /proc, so this needs Linux.
"""

import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from experiments.benchmarks.speed_cases import CASES, LARGE, LAYERS, MODELS
from experiments.benchmarks.speed_steps import CALLS, STEPS
from experiments.benchmarks.speed_tables import tables, update_docs
from experiments.harness.results import RESULTS, stored_results, study_parser, write_results
from mixmin.commands.allocator import keep_freed_memory

Figures = dict[str, Any]

_OPACUS = ("opacus_hooks", "opacus_ghost")
_CALLS, _STEPS = 11, 5


@dataclass(frozen=True)
class Settings:
    quick: bool
    threads: int
    device: str
    physical_batches: int
    with_opacus: bool

    @property
    def counts_cpu_time(self) -> bool:
        return self.device == "cpu" and self.threads == 1


class _Worker:
    """One method on one case, in a process that does nothing else."""

    current: "_Worker"

    def __init__(self, name: str, method: str, settings: Settings) -> None:
        warnings.simplefilter("ignore")
        torch.set_num_threads(settings.threads)
        torch.manual_seed(0)
        keep_freed_memory()  # Our commands ask for it, so the others get it too.
        self._settings, self._idle = settings, _status("RssAnon")
        case = CASES[name](settings.quick).on(torch.device(settings.device))
        self._units = case.units(settings.physical_batches * case.physical_batch_size)
        self._work = {"step": STEPS[method](case)} | (
            {"call": CALLS[method](case)} if method in CALLS else {}
        )
        # The first step makes Adam's state, probes the model and chooses kernels.
        self._work["step"](self._units[: case.physical_batch_size])

    @staticmethod
    def start(name: str, method: str, settings: Settings) -> str | None:
        """Returns why Opacus cannot run the case, if it cannot."""
        try:
            _Worker.current = _Worker(name, method, settings)
        except (NotImplementedError, RuntimeError) as error:
            if method not in _OPACUS:
                raise
            return str(error).splitlines()[0]
        return None

    @staticmethod
    def seconds(work: str) -> float:
        worker = _Worker.current
        clock = time.process_time if worker._settings.counts_cpu_time else time.perf_counter
        wait = torch.get_device_module(worker._settings.device).synchronize
        wait()
        start = clock()
        worker._work[work](worker._units)
        wait()
        return round(clock() - start, 5)

    @staticmethod
    def peak_mib() -> float:
        """Without the libraries' code."""
        if _Worker.current._settings.device == "cuda":
            return round(torch.cuda.max_memory_allocated() / 2**20, 1)
        return round(_status("VmHWM") - _status("RssFile") - _status("RssShmem") - _Worker.current._idle, 1)


def _status(field: str) -> float:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) / 1024


def measure(name: str, settings: Settings) -> Figures:
    """For each method its times and peak memory, or why it fails. A layer's case has only the single call."""
    with_opacus = settings.with_opacus and name not in LAYERS
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    figures: Figures = {}
    with ExitStack() as stack:
        workers = {}
        for method in [*CALLS, *_OPACUS * with_opacus]:
            worker = stack.enter_context(ProcessPoolExecutor(1, context))
            if failure := worker.submit(_Worker.start, name, method, settings).result():
                figures[method] = {"fails": failure}
            else:
                figures[method], workers[method] = {"call": [], "step": []}, worker
        calls, steps = (1, 1) if settings.quick else (_CALLS, _STEPS)
        turns = [(method, "step") for method in CALLS] * steps * (name not in LAYERS)
        turns += [(method, "step") for method in _OPACUS if method in workers]
        turns += [(method, "call") for method in CALLS] * calls
        for method, work in turns:
            figures[method][work].append(workers[method].submit(_Worker.seconds, work).result())
        for method, worker in workers.items():
            figures[method]["peak_mib"] = worker.submit(_Worker.peak_mib).result()
    return figures


def main(argv: list[str]) -> None:
    parser = study_parser("speed", __doc__)
    on_gpu = torch.cuda.is_available()
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if on_gpu else "cpu")
    parser.add_argument(
        "--threads", type=int, default=1, help="1 counts CPU time, and more time on the clock"
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, help="measure these, and keep the other figures")
    parser.add_argument("--without-opacus", action="store_true", help="take less than half as long")
    options = parser.parse_args(argv)
    if options.threads < 1:
        parser.error("--threads must be at least 1")
    if options.device == "cuda" and not on_gpu:
        parser.error("torch finds no CUDA device")
    on_cpu = options.device == "cpu"
    settings = Settings(
        options.quick, options.threads, options.device, 2 if on_cpu else 16, not options.without_opacus
    )
    file = "speed" + (
        "_cuda" if not on_cpu else "" if options.threads == 1 else f"_{options.threads}_threads"
    )
    cases = stored_results(file, options).get("cases", {}) if options.cases else {}
    for name in options.cases or ([*MODELS, *LAYERS] if on_cpu else LARGE):
        cases[name] = measure(name, settings)
        figures = {
            "command": f"python -m experiments speed --device {options.device} --threads {options.threads}",
            "device": torch.backends.cpu.get_cpu_capability() if on_cpu else torch.cuda.get_device_name(),
            "threads": options.threads,
            "physical_batches": settings.physical_batches,
            "cases": {name: cases[name] for name in CASES if name in cases},
        }
        path = write_results(file, options, figures)
    print(tables([stored_results(file, options)]))
    if path.parent == RESULTS:
        update_docs()
