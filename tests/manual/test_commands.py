"""The commands and programs of the reference pages, run on small stand-ins for their inputs."""

import re
import shlex
import shutil
import subprocess
import sys
from glob import glob

import numpy as np
import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.check.model import tiny
from tests.check.tokenizer import gguf_files
from tests.helpers import ROOT, STORIES, jsonl, prose, slow_except, write
from tests.prepare.chat import conversations
from tests.prepare.entropy.recorded_files import HUB
from tokenproof.cli.commands import build_parser
from tokenproof.cli.main import main
from tokenproof.compat.mlperf.flags import main as mlperf

PAGES = sorted(ROOT.glob("docs/*.md"))
STAND_INS = {
    "openai-community/gpt2": "./my-tokenizer",
    "--against HuggingFaceTB/SmolLM2-135M-Instruct": "--against ./my-tokenizer",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "./my-chat-model",
    "google-bert/bert-base-uncased": "vocab.txt",
    "sentence-transformers/all-MiniLM-L6-v2": "./my-model",
    "facebook/blt-entropy": str(HUB),
    "$SLURM_ARRAY_TASK_ID": "0",
}
WITH_MODELS = ("entropy", "models", "reports")
# These need a cluster, a bucket or a server, which other tests have. Here they are only parsed.
ELSEWHERE = re.compile("://|--executor ray")


def blocks(page):
    text = page.read_text()
    for name, stand_in in STAND_INS.items():
        text = text.replace(name, stand_in)
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text)


@pytest.fixture(scope="module")
def playground(tmp_path_factory):
    folder = tmp_path_factory.mktemp("playground")
    corpus = write(folder / "corpus" / "a.jsonl", jsonl(prose(1, 300, 12)))
    sentences = STORIES.read_text().replace(". ", ".\n")
    for name in (
        "part-0",
        "results4/part-0",
        "results4/eval.txt",
        "wiki/results4/part-00000-of-00500",
        "a",
        "b",
    ):
        write(folder / name, sentences[:1500])
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(sentences.lower().split()))]
    shutil.copy(write(folder / "vocab.txt", "\n".join(words)), folder / "wiki")
    tokenizer = tiny_tokenizers.bpe(folder / "my-tokenizer")
    gguf_files.save(folder / "model.gguf", gguf_files.from_json(tokenizer, "gpt-2"))
    conversations.model_folder(folder / "my-chat-model")
    write(folder / "chats.jsonl", conversations.lines(conversations.many(60)))
    write(folder / "cards" / "a.toml", 'model_id = "./my-tokenizer"')
    write(folder / "waivers.toml", "")
    shutil.copy(ROOT / "examples" / "quiz.jsonl", folder)
    tokenproof.prepare_tokens(corpus, folder / "fineweb", tokenizer, layout="llmc")
    for path in (folder / "fineweb").iterdir():
        path.rename(path.with_name(path.name.replace("tokens", "fineweb")))
    (folder / "fineweb" / "manifest.json").unlink()
    for kind, made, name in (
        ("tfrecord", "a.tfrecord", "reference.tfrecord"),
        ("pickle", "a.pkl", "reference.pkl"),
    ):
        tokenproof.prepare_bert(
            folder / "a", folder / kind, folder / "vocab.txt", format=kind, preset="mlperf"
        )
        shutil.copy(folder / kind / made, folder / name)
    model = tiny.bert(num_hidden_layers=1)
    model.save_pretrained(folder / "my-model")
    tiny.export_bert(folder / "model.onnx", model)
    np.savez(folder / "batch.npz", **{name: tiny.example(name) for name in tiny.TOKENS})
    return folder


def run_line(line, monkeypatch):
    words = shlex.split(line, comments=True)
    while words and re.match(r"[A-Z_]+=", words[0]):
        monkeypatch.setenv(*words.pop(0).split("=", 1))
    if words[:3] == ["python", "-m", "tokenproof.compat.mlperf"]:
        return mlperf(words[3:])
    if words[:1] != ["tokenproof"]:
        return None
    lacks_llama_cpp = ".gguf" in line and not shutil.which("llama-tokenize")
    if ELSEWHERE.search(line) or lacks_llama_cpp:
        return 0 if build_parser().parse_args(words[1:]) else 2
    expanded = [
        found for word in words[1:] for found in (f"'{word}'" not in line and glob(word)) or [word]
    ]
    return main(expanded)


@pytest.mark.parametrize(
    "page",
    slow_except(filter(blocks, PAGES), *(p for p in PAGES if p.stem not in WITH_MODELS)),
    ids=lambda page: page.name,
)
def test_what_a_page_shows(page, playground, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(playground, tmp_path / "here"))
    if "prepare tokens" not in str(blocks(page)):
        for name in ("data", "more-data"):
            tokenproof.prepare_tokens("corpus", name, val=0.1)
    names = {"tokenproof": tokenproof, "module": tiny.bert(num_hidden_layers=1)}
    for language, block in blocks(page):
        if language == "python":
            exec(block, names)
            for name in [name for name in names if name.startswith("test_")]:
                names.pop(name)()
        for line in block.splitlines() if not language else ():
            assert run_line(line, monkeypatch) in (0, None), line


@pytest.mark.slow
def test_the_example_goes_the_whole_way(tmp_path):
    words = [sys.executable, ROOT / "examples" / "whole_way.py", "--out", tmp_path, "--steps", "20"]
    shown = subprocess.check_output(words, text=True)
    assert all(part in shown for part in ("same weights", "patches of 4.", "export matches"))
