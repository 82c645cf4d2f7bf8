"""The processes of one job, alone or under torchrun. Rank 0 leads: it alone writes and opens the ledger."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import distributed

from mixmin.config.sections import Compute
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.progress import track
from mixmin.training.heartbeat import connected, watch_other_machines

Result = TypeVar("Result")

# The others wait in a collective while the leader works, or while one of them decodes a data set.
_PATIENCE = timedelta(hours=24)
_groups: WeakKeyDictionary[object, distributed.ProcessGroup] = WeakKeyDictionary()
"""Our own group, by the default group within which it was made."""


@dataclass(frozen=True)
class Ranks:
    """All ranks must call the same methods in the same order."""

    device: torch.device
    autocast: bool = False
    rank: int = 0
    size: int = 1
    first_on_machine: bool = True

    @classmethod
    def join(cls, compute: Compute) -> Ranks:
        """This process's rank, from the variables that torchrun sets. All ranks must compute alike."""
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if compute.device == "cuda" and not torch.cuda.is_available():
            raise InputError("compute.device is cuda, and torch finds no CUDA device")
        cuda = compute.device != "cpu" and torch.cuda.is_available()
        device = torch.device("cuda", local_rank) if cuda else torch.device("cpu")
        has_bf16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        autocast = has_bf16 if compute.precision == "auto" else compute.precision == "bf16"
        return cls.on(device, autocast=autocast)

    @classmethod
    def on(cls, device: torch.device, *, autocast: bool = False) -> Ranks:
        """The same for a device that the caller has chosen."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls(device, autocast)
        cuda, local_rank = device.type == "cuda", int(os.environ.get("LOCAL_RANK", 0))
        if cuda:  # NCCL gathers objects on the current device.
            torch.cuda.set_device(device)
        if not distributed.is_initialized():
            distributed.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=_PATIENCE)
            atexit.register(distributed.destroy_process_group)
        ranks = cls(device, autocast, distributed.get_rank(), distributed.get_world_size(), local_rank == 0)
        if int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size)) < ranks.size:
            watch_other_machines()
        ranks._require_alike()
        return ranks

    def _require_alike(self) -> None:
        """`map` deals by position, so one unit's presence moves other units' records to another rank."""
        kind = self.device.type
        if kind == "cuda":
            kind += " (compute capability {}.{})".format(*torch.cuda.get_device_capability(self.device))
        kinds = self.gather(f"{kind} in {'bf16' if self.autocast else 'fp32'}")
        for rank, other in enumerate(kinds):
            if other != kinds[0]:
                raise PrivacyRefusal(
                    f"rank 0 computes on {kinds[0]} and rank {rank} on {other}, so one unit could change how "
                    "others are computed. Give all ranks one kind of device and the same compute.precision."
                )

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def padding(self, batch_size: int) -> int:
        """What to pad private batches to, so that their number of records does not choose the kernels."""
        return batch_size if self.autocast or self.device.type != "cpu" else 0

    def peak_bytes(self) -> int:
        """The most memory that this process has held on its device."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        if sys.platform == "win32":
            import psutil

            return psutil.Process().memory_info().peak_wset
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            with connected():
                distributed.all_reduce(sent := tensor.to(self.device), group=_group())
            tensor.copy_(sent)
        return tensor

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value, in the order of the ranks."""
        everyone = [value] * self.size
        if self.size > 1:
            with connected():
                distributed.all_gather_object(everyone, value, group=_group())
        return everyone

    def from_leader(self, work: Callable[[], Result]) -> Result:
        """Have the leader alone do `work`. All ranks get its result, or raise its error."""
        if self.size == 1:
            return work()
        result: Any = None
        error = None
        if self.leads:
            try:
                result = work()
            except Exception as raised:
                error = raised
        result, shared_error = self.gather((result, error))[0]
        if shared_error is not None:
            raise error or shared_error
        return result  # type: ignore[no-any-return]

    def map(
        self, work: Callable[[slice], Result], length: int, batch_size: int, title: str
    ) -> Iterator[Result]:
        """`work` on each batch of range(length), in order.

        The ranks take turns, and each gets every result.
        """
        for first in track(range(0, length, batch_size * self.size), title):
            start = first + self.rank * batch_size
            computed = [work(slice(start, min(start + batch_size, length)))] if start < length else []
            for results in self.gather(computed):
                yield from results


def _group() -> distributed.ProcessGroup:
    """All ranks, in a group that nothing else refers to, so that its threads end before Python does.

    Making an optimizer imports modules that keep the default group alive for good. If one of its threads
    frees a collective's tensors while Python shuts down, the process aborts after a successful run.
    """
    if (world := distributed.group.WORLD) not in _groups:
        joined = distributed.new_group(timeout=_PATIENCE)
        assert isinstance(joined, distributed.ProcessGroup)
        _groups[world] = joined
        atexit.register(_leave_groups)
    group: distributed.ProcessGroup = _groups[world]
    return group


def _leave_groups() -> None:
    # A program that set up the default group itself may have destroyed it, and ours with it.
    if distributed.is_initialized() and distributed.group.WORLD in _groups:
        distributed.destroy_process_group(_groups[distributed.group.WORLD])
    _groups.clear()
