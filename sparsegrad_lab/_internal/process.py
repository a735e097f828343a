"""The RAM of the whole process, which is more than that of its tensors.

Torch gives a freed tensor back to the C library, and that may keep the memory for later. glibc,
the usual one on Linux, keeps nearly all of it once it has seen some large blocks come and go.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache

import psutil

_process = cache(psutil.Process)
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def resident_bytes() -> int:
    """Returns the RAM that the process holds now."""
    return int(_process(os.getpid()).memory_info().rss)


def highest_bytes() -> int:
    """Returns the most RAM that the process has ever held."""
    if sys.platform == "win32":
        return int(_process(os.getpid()).memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 ** (sys.platform != "darwin")


def hand_back() -> None:
    """Returns freed memory to the system, if the C library can. It changes no setting."""
    if _trim is not None:
        _trim(0)


def growth_during(work: Callable[[], object]) -> int:
    """Runs `work`, and returns by how much the process grew. A thread looks every millisecond."""
    hand_back()
    sizes, is_over = [resident_bytes()], threading.Event()

    def look() -> None:
        while not is_over.wait(0.001):
            sizes.append(resident_bytes())

    try:
        threading.Thread(target=look, daemon=True).start()
        work()
        return max(*sizes, resident_bytes()) - sizes[0]
    finally:
        is_over.set()
