"""orjson into fastokens, which uses every core. No checks.

Usage: TOKENIZER_JSON DTYPE END_ID OUT INPUT...
"""

import sys

import fastokens
import numpy as np
import orjson

tokenizer_json, dtype, end_id, output, *inputs = sys.argv[1:]
tokenizer = fastokens.Tokenizer.from_file(tokenizer_json)
with open(output, "wb") as out:
    for path in inputs:
        with open(path, "rb") as file:
            while lines := file.readlines(4 << 20):
                texts = [orjson.loads(line)["text"] for line in lines]
                ids, offsets = tokenizer.encode_batch_flat(texts, split_special_tokens=True)
                stored = np.frombuffer(ids, np.uint32).astype(dtype, copy=False)
                np.insert(stored, np.frombuffer(offsets, np.int64)[1:], int(end_id)).tofile(out)
