"""datatrove's n-gram decontamination, a task for each file. Usage: BENCHMARK OUT INPUT_FOLDER

Its indexer needs lighteval, so the index is made here with the filter's own tokenizer and hash.
"""

import json
import os
import sys

import numpy as np
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.decont.n_grams import NGramsDecontConfig, NGramsDecontFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.text import ngrams, simplify_text

if __name__ == "__main__":
    benchmark, out, folder = sys.argv[1:]
    config, found = NGramsDecontConfig(n_grams=13), JsonlWriter(f"{out}/found", compression=None)
    indexing, hashes = NGramsDecontFilter(out, config), set()
    with open(benchmark, "rb") as file:
        for line in file:
            text = simplify_text(json.loads(line)["text"], config.norm_config)
            runs = ngrams(indexing.tokenizer.word_tokenize(text), config.n_grams)
            hashes.update(map(indexing.hash_func, map(" ".join, runs)))
    np.array(list(hashes), config.hash_config.np_descr).tofile(f"{out}/quiz.index.hashes")
    LocalPipelineExecutor(
        [JsonlReader(folder), NGramsDecontFilter(out, config, found)],
        tasks=len(os.listdir(folder)),
        logging_dir=f"{out}/logs",
    ).run()
