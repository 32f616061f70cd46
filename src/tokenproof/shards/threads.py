"""The pool decides how many cores are busy, so no library may start threads of its own."""

ONE_THREAD_EACH = {
    "FASTOKENS_BPE_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
