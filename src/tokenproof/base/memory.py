"""How much memory this process holds, and giving back what it has freed."""

import sys


def resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def release_freed_memory() -> None:
    """Return freed memory to the system. glibc would keep it, in every fork too."""
    if sys.platform != "linux":
        return
    import ctypes

    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
