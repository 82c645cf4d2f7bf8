"""One run on two hosts, which are network namespaces of this machine. It needs root, and iproute2.

They share only the run's folder and the data. The run must equal one process's, and survive losing a host.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from safetensors.torch import load_file

from experiments.harness.markdown import table as markdown_table
from experiments.harness.results import Results, study_parser, write_results
from mixmin.demo.digits import write_digits
from mixmin.privacy.ledger import Ledger

_HOSTS = ("mixmin0", "mixmin1")
_LONGEST = 300
# Many steps from random weights would amplify any rounding, so the compared runs have few.
_COMPARED = "--pretrain.steps 3"
_TIMED = "--pretrain.steps 30 --model.image_size 32 --model.args.width 16 --mixture.method uniform"


def main(argv: list[str]) -> None:
    options = study_parser("hosts", __doc__).parse_args(argv)
    with TemporaryDirectory() as name, _two_hosts():
        config = write_digits(Path(name))
        figures: Results = {"seconds": [_finished(config, f"timed-{size}", size, _TIMED) for size in (1, 2)]}
        for size in (1, 2):
            _finished(config, f"ranks-{size}", size)
        for fault in ("killed", "cut off"):
            figures[fault] = _interrupted(config, fault)
        figures["differences"] = [_difference(config, own) for own in ("ranks-2", "killed", "cut off")]
    write_results("hosts", options, figures)
    print(table(figures))


def table(results: Results) -> str:
    lines = [
        [
            "Finetuning all of a ResNet on 32 × 32 pixels, from the start of Python, on one host and on two",
            "{:.0f} s and {:.0f} s".format(*results["seconds"]),
        ],
        *(
            [
                f"The second host is {fault}",
                f"the first stops after {own['seconds']:.0f} s; resumed with {own['new_charges']} new "
                "charges",
            ]
            for fault in ("killed", "cut off")
            for own in [results[fault]]
        ),
        [
            "Largest difference of a weight from one process's, in all of these",
            f"{max(results['differences']):.1e}",
        ],
    ]
    return markdown_table(["Trial", "Result"], lines)


def _ip(*lines: str) -> None:
    for line in lines:
        subprocess.run(["ip", *line.split()], check=True)


@contextmanager
def _two_hosts() -> Iterator[None]:
    _ip(*(f"netns add {host}" for host in _HOSTS))
    try:
        _ip(f"-n {_HOSTS[0]} link add wire type veth peer name wire netns {_HOSTS[1]}")
        for at, host in enumerate(_HOSTS, start=1):
            _ip(
                f"-n {host} addr add 192.0.2.{at}/24 dev wire",
                *(f"-n {host} link set {one} up" for one in ("wire", "lo")),
            )
        yield
    finally:
        _ip(*(f"netns delete {host}" for host in _HOSTS))


def _start(config: Path, output: str, size: int, flags: str = _COMPARED) -> list[subprocess.Popen[bytes]]:
    def on(rank: int) -> subprocess.Popen[bytes]:
        disk = config.parent / f"{output} disk {rank}"
        own = {
            "MIXMIN_CACHE": f"{disk}/cache",
            "MIXMIN_LEDGER": f"{disk}/ledger.sqlite",
            "GLOO_SOCKET_IFNAME": "wire",
            "OMP_NUM_THREADS": "1",
        }
        launch = f"ip netns exec {_HOSTS[rank]} {sys.executable} -m torch.distributed.run"
        launch += f" --nnodes {size} --node-rank {rank} --master-addr 192.0.2.1"
        run = "-m mixmin run --privacy.insecure_seed 0 --privacy.ledger null --finetune.method full"
        with (config.parent / f"{output} {rank}.log").open("wb") as log:
            words = [
                *launch.split(),
                *run.split(),
                *flags.split(),
                "--config",
                config,
                "--output",
                config.parent / output,
            ]
            return subprocess.Popen(list(map(str, words)), env=os.environ | own, stdout=log, stderr=log)

    return [*map(on, range(size))]


def _finished(config: Path, output: str, size: int, flags: str = _COMPARED) -> float:
    started = time.monotonic()
    if any([host.wait(_LONGEST) for host in _start(config, output, size, flags)]):  # noqa: C419
        raise RuntimeError((config.parent / f"{output} 0.log").read_text())
    return time.monotonic() - started


def _interrupted(config: Path, fault: str) -> Results:
    """Once finetuning has been charged."""
    (first, second), path = _start(config, fault, 2), config.parent / f"{fault} disk 0" / "ledger.sqlite"

    def charges() -> list[str]:
        ledger = Ledger(path) if path.exists() else None
        return [one.stage for name in ledger.data_sets() for one in ledger.charges(name)] if ledger else []

    while "finetune" not in charges() and first.poll() is None:
        time.sleep(0.1)
    before, started = len(charges()), time.monotonic()
    if fault == "cut off":
        _ip(f"-n {_HOSTS[1]} link set wire down")
    # Its own end must not be what tells the first host.
    for process in (other := psutil.Process(second.pid), *other.children(recursive=True)):
        process.kill()
    has_failed, seconds = first.wait(_LONGEST), time.monotonic() - started
    if not has_failed or "cannot be reached" not in (said := (config.parent / f"{fault} 0.log").read_text()):
        raise RuntimeError(f"the first host did not say that the second was {fault}: {has_failed and said}")
    _ip(f"-n {_HOSTS[1]} link set wire up")
    _finished(config, fault, 2)
    return {"seconds": seconds, "new_charges": len(charges()) - before}


def _difference(config: Path, output: str) -> float:
    one, other = (
        load_file(config.parent / own / "not-private/model/model.safetensors") for own in ("ranks-1", output)
    )
    return max(float((one[name] - other[name]).abs().max()) for name in one)
