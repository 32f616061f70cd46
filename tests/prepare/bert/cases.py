import hashlib
import json
from pathlib import Path

import numpy as np

from tokenproof.prepare.bert.features import FEATURES

RECORDED = Path(__file__).parent / "recorded"
_ALL = json.loads((RECORDED / "cases.json").read_text())
CASES = {case["name"]: case for case in _ALL["cases"]}
UNCASED = "google-bert/bert-base-uncased"


def digest(records):
    """As cases.json defines it."""
    sha256 = hashlib.sha256()
    for record in records:
        for name in FEATURES:
            sha256.update(np.asarray(record[name], "<f4" if "weights" in name else "<i8").tobytes())
    return sha256.hexdigest()


def text_of(case):
    return b"".join(
        (RECORDED / name).read_bytes().removesuffix(b"\n") + b"\n" for name in case["inputs"]
    )
