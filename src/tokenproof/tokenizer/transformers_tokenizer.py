"""A tokenizer as transformers loads it, which may differ from its file."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenproof.base.findings import Error, Where
from tokenproof.tokenizer.pretrained import from_pretrained
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.tokenizer_file import TokenizerFile, tokenizer_from


class FromTransformers(Tokenizer):
    library = "transformers"

    def __init__(self, name: str, tokenizer: Any, file: TokenizerFile | None) -> None:
        super().__init__(name)
        self.tokenizer = tokenizer
        self.file = file

    def encode_in_template(self, text: str) -> list[int]:
        return list(self.tokenizer(text, verbose=False)["input_ids"])

    @property
    def added(self) -> list[str]:
        return list(self.tokenizer.get_added_vocab())

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self.tokenizer.get_vocab())

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids))

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self.tokenizer(texts, **options)["input_ids"])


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
