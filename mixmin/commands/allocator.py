"""The commands own their process, so they tune its allocator. The library leaves its host's alone."""

import ctypes
import os
import platform

# glibc maps anything larger afresh each time, whatever it is told.
_LARGEST_ON_HEAP = 2**25
_MAX_KEPT = 2**30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc keep up to 1 GiB of freed memory for the next pass, as torch does on a GPU.

    Page faults can cost more than the clipping itself. It is left undone if the user has tuned the allocator.
    """
    tuned = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)
    if not tuned and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_HEAP):
            mallopt(_M_TRIM_THRESHOLD, _MAX_KEPT)
