"""orjson into SentencePiece, on every core. No checks. Usage: MODEL OUT INPUT..."""

import sys
from itertools import chain

import numpy as np
import orjson
import sentencepiece

model, output, *inputs = sys.argv[1:]
tokenizer = sentencepiece.SentencePieceProcessor(model)
with open(output, "wb") as out:
    for path in inputs:
        with open(path, "rb") as file:
            while lines := file.readlines(4 << 20):
                texts = [orjson.loads(line)["text"] for line in lines]
                each = tokenizer.encode(texts, add_bos=True, add_eos=True, num_threads=-1)
                np.fromiter(chain.from_iterable(each), np.uint16).tofile(out)
