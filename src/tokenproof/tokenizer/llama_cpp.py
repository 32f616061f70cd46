"""The tokenizer of a GGUF file, as llama.cpp's own program `llama-tokenize` runs it.

The program takes one text, and loads the vocabulary each time. So texts are joined by a control
token, at which llama.cpp cuts before it does anything else.
"""

import json
import os
import re
import shutil
import subprocess
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from tokenproof.base.findings import Error, Where
from tokenproof.tokenizer.gguf_file import TokenType, read_gguf
from tokenproof.tokenizer.spelling import spelt_text
from tokenproof.tokenizer.tokenizer import Tokenizer

PROGRAM = "llama-tokenize"
INSTALL = (
    f"Install llama.cpp so that {PROGRAM} is on the PATH, as with "
    "`conda install -c conda-forge llama.cpp` or `brew install llama.cpp`."
)
_MOST_SECONDS = 120
_MOST_SEPARATORS_TRIED = 3
_EDGES = [" a ", "b"]
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)


class Failed(Error):
    """llama.cpp could not load the file, or could not encode `text`."""

    text = ""


class FromGguf(Tokenizer):
    library = "llama.cpp"
    is_slow_to_start = True

    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name)
        self.header = read_gguf(path)
        self.is_unigram = self.header.model == "t5"
        self.program = shutil.which(PROGRAM)
        self._path = path.absolute()
        self._known: dict[str, list[int]] = {}

    @property
    def added(self) -> list[str]:
        return self._of_types(*_SPECIAL, TokenType.USER_DEFINED)

    @property
    def special(self) -> list[str]:
        return self._of_types(*_SPECIAL)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.header.tokens)}

    @cached_property
    def is_byte_level(self) -> bool:
        return self.header.model == "gpt2"

    def decode(self, ids: list[int]) -> str:
        return spelt_text([self.tokens.get(number, "") for number in ids], self.is_byte_level)

    def encode_in_template(self, text: str) -> list[int]:
        ids = self._run(text, wraps=True)[0]
        # The program leaves out the end token of a model that has no BOS. The server adds it.
        eos = self.header.eos_token_id
        is_due = self.header.add_eos_token and ids[-1:] != [eos]
        return [*ids, eos] if is_due and eos is not None else ids

    def stop_ids(self) -> list[int]:
        """Where llama.cpp stops generating. It knows some such tokens by their text."""
        return [int(n) for n in re.findall(r"(?m)^\S+ EOG token += (\d+) ", self._run("")[1])]

    def _of_types(self, *types: TokenType) -> list[str]:
        pairs = zip(self.header.tokens, self.header.token_type, strict=False)
        return [token for token, kind in pairs if kind in types]

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        new = list(dict.fromkeys(text for text in texts if text not in self._known))
        self._known.update(zip(new, self._together(new, self._separator), strict=True))
        return [self._known[text] for text in texts]

    def _together(self, texts: list[str], separator: str) -> list[list[int]]:
        if len(texts) < 2:
            return [self._run(text)[0] for text in texts]
        try:
            if (each := self._joined(texts, separator)) is not None:
                return each
        except Failed:
            pass  # One of the halves holds the text that is at fault.
        halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
        return [ids for half in halves for ids in self._together(half, separator)]

    def _joined(self, texts: list[str], separator: str) -> list[list[int]] | None:
        ids = self._run(separator.join(texts))[0]
        places = [-1, *(p for p, n in enumerate(ids) if n == self.vocabulary[separator]), len(ids)]
        borders = [0]
        for text in texts:  # A text may hold the separator itself.
            borders.append(borders[-1] + text.count(separator) + 1)
        if borders[-1] != len(places) - 1:
            return None
        return [ids[places[start] + 1 : places[stop]] for start, stop in pairwise(borders)]

    @cached_property
    def _separator(self) -> str:
        """A token that leaves the texts beside it as they are. Some swallow spaces."""
        alone = [self._run(text)[0] for text in _EDGES]
        tried = [*self.special[::-1], *self.added][:_MOST_SEPARATORS_TRIED]
        for token in tried:
            if self._joined(_EDGES * 2, token) == alone * 2:
                return token
        cause = "The file has no control token, by which many texts could be run at once."
        raise Failed("llama-cpp-failed", cause, Where(self.name), "Convert the model again.")

    def _run(self, text: str, wraps: bool = False) -> tuple[list[int], str]:
        """The ids, and the program's log."""
        if self.program is None:
            raise Error("llama-cpp-missing", "A GGUF file is run by llama.cpp.", hint=INSTALL)
        command = [self.program, "-m", str(self._path), "--stdin", "--ids", "--no-escape"]
        try:
            done = subprocess.run(
                command + ["--no-bos"] * (not wraps),
                input=text.encode(),
                capture_output=True,
                timeout=_MOST_SECONDS,
                # These variables could name another model, which llama.cpp would download.
                env={k: v for k, v in os.environ.items() if not k.startswith("LLAMA_ARG_")},
            )
        except subprocess.TimeoutExpired:
            cause = f"llama.cpp took more than {_MOST_SECONDS} s."
            hint = "Try again with less text, or when the machine is idle."
            raise Error("llama-cpp-failed", cause, Where(self.name), hint) from None
        log = done.stderr.decode(errors="replace")
        if done.returncode == 0 and (found := re.search(rb"(?m)^\[[\d, -]*\]$", done.stdout)):
            return json.loads(found[0]), log
        reason = re.search(r"(?m)(?:error loading model:|what\(\):|GGML_ASSERT) *(.{1,200})", log)
        failed = Failed(
            "llama-cpp-failed",
            f"llama.cpp stopped: {reason[1] if reason else f'exit status {done.returncode}'}.",
            Where(self.name),
            "Try the newest llama.cpp, or convert the model again with it.",
        )
        failed.text = text
        raise failed
