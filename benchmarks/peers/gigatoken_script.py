"""gigatoken with its own reader, and no checks. Usage: TOKENIZER DTYPE END OUT INPUT..."""

import sys
from pathlib import Path

import awkward
import gigatoken
import numpy as np

if __name__ == "__main__":
    file, dtype, end, out, *inputs = sys.argv[1:]
    engine = gigatoken.Tokenizer.from_json(Path(file).read_text())
    with open(out, "wb") as output:
        for name in inputs:
            is_table = name.endswith(".parquet")
            source = gigatoken.ParquetFileSource if is_table else gigatoken.JsonlFileSource
            documents = engine.encode_files(source([name], "text"))
            ids = awkward.to_numpy(awkward.flatten(documents)).astype(dtype)
            ends = awkward.to_numpy(awkward.num(documents)).cumsum()
            output.write(np.insert(ids, ends, int(end)))
