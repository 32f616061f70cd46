"""tiktoken on every core, with GPT-2's ranks from its file. Usage: TOKENIZER_JSON OUT INPUT..."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import orjson
import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str

visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
hidden = [byte for byte in range(256) if byte not in visible]
byte_of = {chr(byte): byte for byte in visible} | {chr(256 + n): b for n, b in enumerate(hidden)}
vocabulary = orjson.loads(Path(sys.argv[1]).read_bytes())["model"]["vocab"]
end = vocabulary.pop("<|endoftext|>")
ranks = {bytes(map(byte_of.__getitem__, token)): rank for token, rank in vocabulary.items()}
encoding = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


def encode(line: bytes) -> bytes:
    ids = encoding.encode_ordinary(orjson.loads(line)["text"])
    return np.array([*ids, end], np.uint16).tobytes()


with open(sys.argv[2], "wb") as out, ThreadPoolExecutor(os.cpu_count()) as pool:
    for path in sys.argv[3:]:
        with open(path, "rb") as file:
            while lines := file.readlines(4 << 20):
                out.writelines(pool.map(encode, lines))
