"""The arguments and the text that every benchmark shares."""

import argparse
import json
import os
import shutil
import string
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from measure import Command, tokenproof

GPT2 = "openai-community/gpt2"
OTHER_TOKENIZERS = {
    "RoBERTa": "FacebookAI/roberta-base",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "BERT": "google-bert/bert-base-uncased",
    "T5": "google-t5/t5-small",
    "XLM-R": "FacebookAI/xlm-roberta-base",
}


@cache
def modern() -> Path:
    """The folder of Llama 3, Qwen, Mistral and Tekken. transformers builds them, once."""
    script = Path(__file__).parents[1] / "tools" / "modern_tokenizers.py"
    return Path(subprocess.check_output([sys.executable, script], text=True).strip())


def all_tokenizers() -> dict[str, str]:
    folders = {"Llama 3": "llama3", "Qwen": "qwen", "Tekken": "tekken", "Mistral": "mistral"}
    folders["Mistral's .model"] = "makers/mistral.model"
    built = {name: str(modern() / folder) for name, folder in folders.items()}
    return {"GPT-2": GPT2} | built | OTHER_TOKENIZERS


@dataclass
class Setting:
    files: list[Path]
    scratch: Path
    rounds: int

    @property
    def output(self) -> Path:
        return self.scratch / "output"

    def prepare(
        self, tokenizer: object, *more: object, inputs: list[Path] | None = None
    ) -> Command:
        flags = ("-o", self.output, "--tokenizer", tokenizer, *more)
        return tokenproof("prepare", "tokens", *(inputs or self.files), *flags)

    def texts(self) -> Iterator[str]:
        for path in self.files:
            with path.open("rb") as file:
                yield from (json.loads(line)["text"] for line in file)

    def enlarged(self, times: int) -> Iterator[str]:
        """Each further copy has its letters shifted, so that no cache has seen its words."""
        for shift in range(times):
            letters = string.ascii_lowercase
            table = bytes.maketrans(letters.encode(), (letters[shift:] + letters[:shift]).encode())
            yield from (text.encode().translate(table).decode() for text in self.texts())

    def write_jsonl(self, name: str, texts: Iterator[str]) -> Path:
        with (path := self.scratch / name).open("w", encoding="utf-8") as file:
            file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
        return path


@contextmanager
def s3_server(setting: Setting) -> Iterator[Any]:
    """A place in a bucket of the tests' SeaweedFS, on loopback."""
    if not shutil.which("weed"):
        sys.exit("This part needs SeaweedFS's weed on PATH.")
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.jobs.scale.seaweed import Prefix, Seaweed

    (folder := setting.scratch / "server").mkdir()
    (server := Seaweed(folder)).start()
    try:
        server.make_bucket("bench")
        os.environ.update(server.environment)
        yield Prefix(server, "bench", "x")
    finally:
        server.stop()


def main(description: str | None, *parts: Callable[[Setting], None]) -> None:
    names = [part.__name__ for part in parts]
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", type=Path, help="a folder of .jsonl files with a text field")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    files = sorted(arguments.corpus.glob("*.jsonl"))
    megabytes = sum(path.stat().st_size for path in files) / 1e6
    print(f"{megabytes:.0f} MB, {os.cpu_count()} cores, tokenizers {version('tokenizers')}")
    with tempfile.TemporaryDirectory() as scratch:
        for part in parts:
            if part.__name__ in arguments.only:
                part(Setting(files, Path(scratch), arguments.rounds))
