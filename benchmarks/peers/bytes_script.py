"""A bare orjson loop. No checks. Usage: OUT INPUT..."""

import sys

import orjson

with open(sys.argv[1], "wb") as out:
    for path in sys.argv[2:]:
        with open(path, "rb") as file:
            for line in file:
                out.write(orjson.loads(line)["text"].encode() + b"\xff")
