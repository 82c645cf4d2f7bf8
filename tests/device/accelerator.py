"""The device that the `on_device_*` files run on: CUDA where there is one, and otherwise the played one."""

import warnings
from contextlib import contextmanager
from functools import partial

import torch

from tests.device import played

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else played.install()
# The tests compare with the CPU more closely than TF32 allows.
torch.backends.cudnn.conv.fp32_precision = "ieee"


def _note(found, message, *_):
    if "called a synchronizing" in str(message):
        found.append(played.caller())


@contextmanager
def host_waits():
    """Yields a list, which afterwards says where the host waited for the device."""
    found = []
    if DEVICE.type == "cuda":
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = partial(_note, found)
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield found
            finally:
                torch.cuda.set_sync_debug_mode("default")
    else:
        played.waits.clear()
        yield found
        found += played.waits
