"""datatrove's tokenizing pipeline, a task for each file. Usage: TOKENIZER_JSON OUT INPUT_FOLDER"""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    tokenizer, out, folder = sys.argv[1:]
    write = DocumentTokenizer(
        out, tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>", shuffle_documents=False
    )
    tasks = len(os.listdir(folder))
    LocalPipelineExecutor(
        [JsonlReader(folder), write], tasks=tasks, logging_dir=f"{out}/logs"
    ).run()
