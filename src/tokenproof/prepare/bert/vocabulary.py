"""BERT's `vocab.txt`: ids count its distinct lines from 0."""

import hashlib
import os
import re
from dataclasses import dataclass, field

from tokenproof.base.files import StrPath
from tokenproof.base.findings import Error, Where
from tokenproof.jobs.manifest import Artifact
from tokenproof.prepare.bert.characters import STRIPPED
from tokenproof.prepare.bert.text import read_text
from tokenproof.tokenizer.hub import find_file

FILENAME = "vocab.txt"
_NEEDED = ("[CLS]", "[SEP]", "[MASK]", "[UNK]")
_UNUSED = re.compile(r"\[unused[0-9]+\]")


@dataclass(frozen=True)
class BertVocabulary:
    artifact: Artifact
    ids: dict[str, int] = field(repr=False)


def is_unused_token(word: str) -> bool:
    return bool(_UNUSED.fullmatch(word))


def find_vocabulary(name: StrPath) -> BertVocabulary:
    path, repository = find_file(name, FILENAME)
    if path is None:
        hint = "Pass a hub name such as google-bert/bert-base-uncased, or the path of such a file."
        cause = f"There is no {FILENAME} at {os.fspath(name)!r}."
        raise Error("tokenizer-missing", cause, hint=hint)
    lines = read_text(path).decode().removesuffix("\n").split("\n")
    entries = dict.fromkeys(line.strip(STRIPPED) for line in lines)
    if missing := [token for token in _NEEDED if token not in entries]:
        cause = f"The vocabulary has no {' and no '.join(missing)}."
        hint = f"Use BERT's {FILENAME}, a token a line."
        raise Error("bad-tokenizer", cause, Where(str(path)), hint)
    artifact = Artifact(
        repository.name if repository else str(path),
        repository.commit if repository else None,
        hashlib.sha256(path.read_bytes()).hexdigest(),
    )
    return BertVocabulary(artifact, {entry: number for number, entry in enumerate(entries)})
