"""orjson into fastokens, which uses every core. No checks. Usage: TOKENIZER_JSON OUT INPUT..."""

import sys

import fastokens
import numpy as np
import orjson

tokenizer = fastokens.Tokenizer.from_file(sys.argv[1])
with open(sys.argv[2], "wb") as out:
    for path in sys.argv[3:]:
        with open(path, "rb") as file:
            while lines := file.readlines(4 << 20):
                texts = [orjson.loads(line)["text"] for line in lines]
                ids, offsets = tokenizer.encode_batch_flat(texts, split_special_tokens=True)
                narrow = np.frombuffer(ids, np.uint32).astype(np.uint16)
                np.insert(narrow, np.frombuffer(offsets, np.int64)[1:], 50256).tofile(out)
