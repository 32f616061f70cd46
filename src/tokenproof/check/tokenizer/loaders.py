"""Loading a tokenizer the way transformers' users do."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenproof.base.findings import Error, Where
from tokenproof.tokenizer.implementations import FromTransformers
from tokenproof.tokenizer.pretrained import from_pretrained
from tokenproof.tokenizer.tokenizer_file import tokenizer_from


def load_with(
    loader: str, name: str, address: str, commit: str | None, trust_remote_code: bool
) -> FromTransformers:
    """`loader` is AutoTokenizer or AutoProcessor."""
    loaded = from_pretrained(loader, "tokenizer", address, commit, trust_remote_code)
    tokenizer = loaded if hasattr(loaded, "get_vocab") else getattr(loaded, "tokenizer", None)
    if tokenizer is None:
        cause = f"{loader} gives a {type(loaded).__name__}, which holds no tokenizer."
        raise Error("loader-failed", cause, Where(name))
    return described(name, loader, tokenizer)


def described(name: str, label: str, tokenizer: Any) -> FromTransformers:
    """Describe the pipeline that transformers really built, which may not be the file's."""
    file = None
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # Its truncation and padding are only those of the latest call.
        file = replace(tokenizer_from(backend.to_str().encode(), Path(name)), switched_off={})
    return FromTransformers(label, tokenizer, file)
