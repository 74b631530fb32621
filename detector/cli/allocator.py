"""How glibc treats freed memory. By default it returns much of it, and the next step pays for fresh pages."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_LARGEST_KEPT_BLOCK = 32 * 2**20  # as by default. Larger ones would fragment the heap
_MOST_KEPT = 2**30


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, unless the user has tuned it."""
    is_tuned = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if is_tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK):  # the other limit alone would fix this one at 128 KiB
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
