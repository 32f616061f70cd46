"""`prepare tokens` beside the scripts that it replaces: speed, memory, and exactness."""

import hashlib
import json
import os
import subprocess
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import pyarrow
from huggingface_hub import hf_hub_download
from measure import (
    Command,
    clear,
    medians,
    peer,
    print_peaks,
    print_ratios,
    print_table,
    run,
    tokenproof,
)
from pyarrow.parquet import write_table
from setting import GPT2, Setting, all_tokenizers, main, modern

RACED = ("GPT-2", "Llama 3", "Qwen")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def race(title: str, commands: dict[str, Command], setting: Setting) -> None:
    """Time commands that must all write the same train.bin."""
    digests = set()
    for command in commands.values():
        clear(setting.output)
        run(command)
        digests.add(sha256(setting.output / "train.bin"))
    if len(digests) != 1:
        raise SystemExit(f"{title}: the outputs differ")
    print_ratios(title, medians(commands, setting.output, setting.rounds))


def against_gigatoken(title: str, name: str, inputs: list[Path], setting: Setting) -> None:
    """The script's ids differ on rare characters, so its output is not compared. See `exact`."""
    file, dtype, end = {
        "GPT-2": (hf_hub_download(GPT2, "tokenizer.json"), "uint16", 50256),
        "Llama 3": (modern() / "llama3/tokenizer.json", "uint32", 128001),
        "Qwen": (modern() / "qwen/tokenizer.json", "uint32", 151643),
    }[name]
    script = peer("gigatoken_script.py", file, dtype, end, setting.output / "train.bin", *inputs)
    commands = {
        "gigatoken, no checks": script,
        "tokenproof": setting.prepare(file, "--no-bos", "--eot", end, inputs=inputs),
    }
    print_ratios(f"{name} from {title}", medians(commands, setting.output, setting.rounds))


def json_lines(setting: Setting) -> None:
    for name in RACED:
        against_gigatoken("JSON Lines", name, setting.files, setting)


def zstd(setting: Setting) -> None:
    inputs = [setting.scratch / f"{path.name}.zst" for path in setting.files]
    for path, compressed in zip(setting.files, inputs, strict=True):
        with pyarrow.CompressedOutputStream(compressed, "zstd") as file:
            file.write(path.read_bytes())
    for name in RACED:
        against_gigatoken("zstd", name, inputs, setting)


def parquet(setting: Setting) -> None:
    """In groups of 1,000 rows, as FineWeb has them."""
    inputs = [setting.scratch / f"{path.stem}.parquet" for path in setting.files]
    for path, table in zip(setting.files, inputs, strict=True):
        texts = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
        write_table(pyarrow.table({"text": texts}), table, row_group_size=1000)
    for name in RACED:
        against_gigatoken("Parquet", name, inputs, setting)


def mistral(setting: Setting) -> None:
    model = modern() / "makers/mistral.model"
    script = peer("sentencepiece_script.py", model, setting.output / "train.bin", *setting.files)
    commands = {"orjson into SentencePiece": script, "tokenproof": setting.prepare(model)}
    race("Mistral", commands, setting)


def tiktoken(setting: Setting) -> None:
    file = hf_hub_download(GPT2, "tokenizer.json")
    script = peer("tiktoken_script.py", file, setting.output / "train.bin", *setting.files)
    race("GPT-2", {"tokenproof": setting.prepare(GPT2), "orjson into tiktoken": script}, setting)


def utf8(setting: Setting) -> None:
    script = peer("bytes_script.py", setting.output / "train.bin", *setting.files)
    race(
        "Bytes", {"orjson loop, no checks": script, "tokenproof": setting.prepare("bytes")}, setting
    )


def layouts(setting: Setting) -> None:
    names = ("bin", "megatron", "llmc", "datatrove")
    commands = {name: setting.prepare(GPT2, "--layout", name) for name in names}
    print_ratios("GPT-2 by layout", medians(commands, setting.output, setting.rounds))


def datatrove(setting: Setting) -> None:
    if not version("tokenizers").startswith("0."):
        print("\ndatatrove's pipeline needs tokenizers 0.x, and was left out.")
        return
    (folder := setting.scratch / "part").mkdir()
    cores = os.cpu_count() or 1
    for core in range(cores):
        setting.write_jsonl(
            f"part/{core}.jsonl", islice(setting.texts(), 4 * core, None, 4 * cores)
        )
    tokenizer = hf_hub_download(GPT2, "tokenizer.json")
    commands = {
        "tokenproof": setting.prepare(GPT2, inputs=[folder]),
        "datatrove": peer("datatrove_script.py", tokenizer, setting.output, folder),
    }
    print_ratios("GPT-2, every fourth document", medians(commands, setting.output, 3))


def others(setting: Setting) -> None:
    commands = {name: setting.prepare(tokenizer) for name, tokenizer in all_tokenizers().items()}
    print_ratios("Each tokenizer", medians(commands, setting.output, min(3, setting.rounds)))


def memory(setting: Setting) -> None:
    larger = [setting.write_jsonl("larger.jsonl", setting.enlarged(10))]
    for name in ("Llama 3", "Mistral"):
        prepare = partial(setting.prepare, all_tokenizers()[name], "--workers", 2)
        commands = {
            "the corpus": prepare(),
            "the corpus ten times": prepare(inputs=setting.files * 10),
            "ten times as much, with new words": prepare(inputs=larger),
        }
        print_peaks(f"{name} on two workers", commands, setting.output)


def start_up(setting: Setting) -> None:
    commands = {
        "--help": tokenproof("--help"),
        "prepare tokens --help": tokenproof("prepare", "tokens", "--help"),
    }
    print_ratios("Start-up", medians(commands, setting.output, setting.rounds))


def exact(setting: Setting) -> None:
    rows: list[list[object]] = []
    for name, tokenizer in all_tokenizers().items():
        digests = set()
        for workers in (1, 3):
            clear(setting.output)
            run(setting.prepare(tokenizer, "--workers", workers))
            digests.add(sha256(setting.output / "train.bin"))
        verify = list(map(str, tokenproof("verify", setting.output, "--full", "--json")))
        report = json.loads(subprocess.run(verify, capture_output=True, check=False).stdout)
        compared = f"{report['stats']['tokens_recomputed']:,}"
        rows.append([name, compared, report["ok"], " ".join(d[:16] for d in digests)])
    header = ["Tokenizer", "Ids compared", "Equal", "SHA-256 on 1 and 3 workers"]
    print_table("Every id against the plain reference", header, rows)


if __name__ == "__main__":
    races = (json_lines, zstd, parquet, mistral, tiktoken, utf8, datatrove)
    main(__doc__, *races, layouts, others, memory, start_up, exact)
