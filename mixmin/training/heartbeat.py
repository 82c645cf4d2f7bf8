"""Noticing that another machine is gone. A collective cannot, since it must wait for a busy leader."""

from __future__ import annotations

import atexit
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

import torch
from torch import distributed

LOST = (
    "another process of this job has stopped, or its machine cannot be reached; the same command goes on "
    "from here, with no new charge"
)
_BEAT_SECONDS, _PATIENCE = 1.0, timedelta(seconds=40)


@cache
def watch_other_machines() -> None:
    """End this process if one of the others stops answering. Every write survives that, as it does a kill."""
    group, is_leaving = distributed.new_group(backend="gloo", timeout=_PATIENCE), threading.Event()
    assert isinstance(group, distributed.ProcessGroup)

    def beat() -> None:
        anyone_leaves = torch.zeros(1)
        while not anyone_leaves:
            anyone_leaves.fill_(is_leaving.wait(_BEAT_SECONDS))
            try:
                distributed.all_reduce(anyone_leaves, group=group)
            except RuntimeError:
                print(f"error: {LOST}", file=sys.stderr, flush=True)
                os._exit(1)

    (thread := threading.Thread(target=beat, name="mixmin-heartbeat", daemon=True)).start()
    atexit.register(thread.join)
    atexit.register(is_leaving.set)


@contextmanager
def connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not re.search(r"Connection (closed|reset)|Broken pipe", str(error)):
            raise
        raise ConnectionError(LOST) from error
