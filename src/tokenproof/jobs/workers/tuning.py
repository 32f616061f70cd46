"""Settings for a process that runs only tokenproof: a worker, or the command line."""

import gc
import os
import sys

# The pool decides how many cores are busy, so no library may start threads of its own.
ONE_THREAD_EACH = {
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 32 << 20


def tune_process() -> None:
    os.environ.update(ONE_THREAD_EACH)
    gc.set_threshold(100_000)  # At the usual 700, the collector adds a fifth to large imports.
    if sys.platform != "linux":
        return
    import ctypes

    # glibc hands each block-sized buffer back to the kernel, and then faults it in again page by
    # page. That is a fifth of a run's time.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _KEPT_BYTES)
