"""`check overlap` beside `prepare tokens` and datatrove, and `convert` beside a plain copy."""

import json
import os
import random
import shutil
from itertools import islice
from pathlib import Path

from measure import medians, peer, print_cpu_ratios, print_peaks, print_ratios, run, tokenproof
from setting import GPT2, Setting, main, modern

RECORDS, WORDS = 1_000, 60


def write_benchmark(setting: Setting) -> Path:
    """Passages of the corpus. Nine in ten have their words shuffled, and so cannot be found."""
    draw, texts = random.Random(0), [text.split() for text in setting.texts()]
    passages = []
    for number, words in enumerate(draw.sample([w for w in texts if len(w) > WORDS], RECORDS)):
        passage = words[(start := draw.randrange(len(words) - WORDS)) : start + WORDS]
        passages.append(" ".join(draw.sample(passage, WORDS) if number % 10 else passage))
    return setting.write_jsonl("benchmark.jsonl", iter(passages))


def prepared(setting: Setting, name: str, inputs: list[Path], tokenizer: object = GPT2) -> Path:
    folder = setting.scratch / name
    run(tokenproof("prepare", "tokens", *inputs, "-o", folder, "--tokenizer", tokenizer))
    return folder


def check(*arguments: object) -> list[object]:
    """Finding something is exit status 1, which is no failure here."""
    return ["sh", "-c", '"$@"; [ $? -le 1 ]', "sh", *tokenproof("check", "overlap", *arguments)]


def overlap(setting: Setting) -> None:
    benchmark = write_benchmark(setting)
    for name, tokenizer in (("GPT-2", GPT2), ("Llama 3", modern() / "llama3")):
        data = prepared(setting, name, setting.files, tokenizer)
        commands = {
            "prepare tokens": setting.prepare(tokenizer),
            "check overlap --against": check(data, "--against", benchmark),
            "check overlap, for copies": check(data),
        }
        run(commands["check overlap --against"])  # Compiles the kernels.
        print_cpu_ratios(name, medians(commands, setting.output, setting.rounds))


def datatrove(setting: Setting) -> None:
    """It needs `datatrove[processing]`, spaCy and xxhash 3. One round, on a quarter."""
    benchmark, texts = write_benchmark(setting), list(islice(setting.texts(), 0, None, 4))
    (setting.scratch / "quarter").mkdir()
    files = [setting.write_jsonl(f"quarter/{n}.jsonl", iter(texts[n::2])) for n in range(2)]
    commands = {
        "tokenproof": check(prepared(setting, "small", files), "--against", benchmark),
        "datatrove": peer("decontaminate_script.py", benchmark, setting.output, files[0].parent),
    }
    print_ratios("Every fourth document", medians(commands, setting.output, 1))


def memory(setting: Setting) -> None:
    benchmark, commands = write_benchmark(setting), {}
    corpora = {
        "the corpus": setting.texts(),
        "five times as much": setting.enlarged(5),
        "each line of that a document": (
            line for text in setting.enlarged(2) for line in text.splitlines()
        ),
    }
    for name, texts in corpora.items():
        data = prepared(setting, name, [setting.write_jsonl("text.jsonl", texts)])
        documents = (data / "train.bin.index").stat().st_size // 8
        commands[f"{name} ({documents:,})"] = check(data, "--against", benchmark, "--workers", 2)
        commands[f"{name}, for copies"] = check(data, "--workers", 2)
    print_peaks("check overlap on two workers", commands, setting.output)


def convert(setting: Setting) -> None:
    for times in (1, 10):
        data = prepared(
            setting, f"{times}", [setting.write_jsonl("text.jsonl", setting.enlarged(times))]
        )
        listed = setting.scratch / "drop.jsonl"
        listed.write_text("".join(json.dumps({"document": 20 * n}) + "\n" for n in range(1000)))
        ours = tokenproof("convert", data, "-o", setting.output)
        commands = {
            "Copy and hash": peer("copy_script.py", data, setting.output),
            "To megatron": [*ours, "--layout", "megatron"],
            "To llmc": [*ours, "--layout", "llmc"],
            "Without 1,000 documents": [*ours, "--exclude", listed],
        }
        title = f"{(data / 'train.bin').stat().st_size / 1e6:.0f} MB of ids"
        print_ratios(title, medians(commands, setting.output, setting.rounds))


def shuffle(setting: Setting) -> None:
    """It needs 45 GB of disk. The larger size is ten hard links to the same ids."""
    text, data = setting.write_jsonl("text.jsonl", setting.enlarged(10)), setting.scratch / "ids"
    run(
        tokenproof("prepare", "tokens", text, "-o", data, "--tokenizer", GPT2, "--layout=datatrove")
    )
    text.unlink()
    ours = tokenproof("convert", data, "-o", setting.output)
    commands = {
        "convert": ours,
        "--shuffle": [*ours, "--shuffle"],
        "--shuffle --part-size 200MB": [*ours, "--shuffle", "--part-size", "200MB"],
        "datatrove's merger": peer("merge_script.py", data, setting.output),
    }
    title = f"{(data / 'train.ds').stat().st_size / 1e6:.0f} MB of ids"
    print_ratios(title, medians(commands, setting.output, setting.rounds))
    links = [shutil.copytree(data, f"{data}{n}", copy_function=os.link) for n in range(10)]
    commands["ten times as much"] = tokenproof("convert", *links, "-o", setting.output, "--shuffle")
    print_peaks(title, commands, setting.output)


if __name__ == "__main__":
    main(__doc__, overlap, datatrove, memory, convert, shuffle)
