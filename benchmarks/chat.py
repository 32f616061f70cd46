"""`prepare chat` beside TRL's way, on long traces, and its memory and packing."""

import json
import math
import random
import re
import shutil
import subprocess
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from measure import clear, medians, peer, print_peaks, print_ratios, print_table, run, tokenproof
from setting import Setting, main, modern

# The most words in a message.
WORDS = {"system": 40, "user": 100, "assistant": 300}
# Pages of HTML hold these. In a message they stand for a picture or a sound, which is refused.
MEDIA_TAG = re.compile("<(image|audio|video|img)>")
READ_TOOL = {"type": "function", "function": {"name": "read", "description": "Read a file."}}


def write_chats(
    setting: Setting,
    name: str,
    texts: Iterator[str],
    scale: float = 1,
    most_bytes: float = math.inf,
) -> Path:
    """The text cut into one to four exchanges each. Every third has a system message."""
    words = (word for text in texts for word in text.split(" ") if word)
    words = (word for word in words if not MEDIA_TAG.search(word))
    draw = random.Random(0)

    def message(role: str) -> dict[str, str]:
        taken = zip(range(draw.randint(5, round(scale * WORDS[role]))), words, strict=False)
        return {"role": role, "content": " ".join(word for _, word in taken).strip()[:8000]}

    with (path := setting.scratch / name).open("w", encoding="utf-8") as file:
        while True:
            messages = [message("system")] if draw.random() < 1 / 3 else []
            for _ in range(draw.choice([1, 1, 2, 3, 4])):
                messages += [message("user"), message("assistant")]
            if not all(each["content"] for each in messages) or file.tell() >= most_bytes:
                return path
            print(json.dumps({"messages": messages}, ensure_ascii=False), file=file)


def prepare(setting: Setting, *more: object) -> list[object]:
    return tokenproof(
        "prepare", "chat", *more, "-o", setting.output, "--tokenizer", modern() / "llama3"
    )


def speed(setting: Setting) -> None:
    chats = write_chats(setting, "chats.jsonl", setting.texts(), most_bytes=330e6)
    twin = modern() / "templates/llama3_1_training.jinja"
    commands = {
        "tokenproof": prepare(setting, chats),
        "tokenproof, Parquet": prepare(setting, chats, "--layout", "parquet"),
        "tokenproof, packed": prepare(
            setting, chats, "--pack", "--max-length", 8192, "--too-long", "skip"
        ),
        "TRL's way": peer("trl_script.py", modern() / "llama3", twin, setting.output, chats),
    }
    title = f"Llama 3, {chats.stat().st_size / 1e6:.0f} MB of conversations"
    print_ratios(title, medians(commands, setting.output, setting.rounds))
    print_peaks(title, {"tokenproof": commands["tokenproof"]}, setting.output)


def write_traces(setting: Setting, replies: int) -> Path:
    """20 MB of agent traces with reasoning, which Qwen 3 keeps as one sequence each.

    In each, one tool's result holds a special token."""
    text = "".join(islice(setting.texts(), 20_000))[:20_000_000]
    results = (text[start : start + 4_000] for start in range(0, len(text), 4_000))
    with (path := setting.scratch / f"traces-{replies}.jsonl").open("w", encoding="utf-8") as file:
        while len(own := list(islice(results, replies - 1))) == replies - 1:
            own[len(own) // 2] += "<|endoftext|>"
            messages: list[dict[str, object]] = [{"role": "user", "content": "Read these files."}]
            for number, result in enumerate(own):
                call = {"name": "read", "arguments": {"path": f"{number}.txt"}}
                messages.append({"role": "assistant", "thinking": "Go on.", "tool_calls": [call]})
                messages.append({"role": "tool", "content": result})
            messages.append({"role": "assistant", "thinking": "Done.", "content": "All read."})
            record = {"messages": messages, "tools": [READ_TOOL]}
            print(json.dumps(record, ensure_ascii=False), file=file)
    return path


def traces(setting: Setting) -> None:
    preparing, verifying = {}, {}
    for replies in (15, 150):
        command = [
            "prepare",
            "chat",
            write_traces(setting, replies),
            "--tokenizer",
            modern() / "qwen",
            "--special-tokens=text",
        ]
        run(tokenproof(*command, "-o", kept := setting.scratch / f"chat-{replies}"))
        preparing[f"{replies} replies"] = tokenproof(*command, "-o", setting.output)
        verifying[f"{replies} replies"] = tokenproof("verify", kept)
    print_ratios("Preparing traces", medians(preparing, setting.output, setting.rounds))
    print_ratios("Verifying traces", medians(verifying, setting.output, setting.rounds))


def tables(setting: Setting) -> None:
    """`verify` on another tool's table of 100,000 conversations, beside preparing them."""
    chats = write_chats(setting, "short.jsonl", setting.texts(), scale=0.2)
    chats.write_bytes(b"".join(chats.read_bytes().splitlines(True)[:100_000]))
    preparing = prepare(setting, chats)
    run(prepare(setting, chats, "--layout", "parquet"))
    table = shutil.copy(setting.output / "train.parquet", setting.scratch / "theirs.parquet")
    verifying = tokenproof("verify", table, "--tokenizer", modern() / "llama3")
    commands = {"prepare chat": preparing, "verify": verifying}
    print_ratios("A table", medians(commands, setting.output, setting.rounds))
    print_peaks("A table", commands, setting.output)


def memory(setting: Setting) -> None:
    flags = "--workers", 2, "--pack", "--max-length", 8192, "--too-long", "skip"
    commands = {
        name: prepare(
            setting, write_chats(setting, f"{times}.jsonl", setting.enlarged(times)), *flags
        )
        for name, times in (("the corpus", 1), ("five times as much", 5), ("ten times", 10))
    }
    print_peaks("Packed, on two workers", commands, setting.output)


def packing(setting: Setting) -> None:
    chats, rows = write_chats(setting, "chats.jsonl", setting.texts()), []
    for length in (1024, 2048, 4096, 8192):
        clear(setting.output)
        command = prepare(setting, chats, "--pack", "--max-length", length, "--too-long", "skip")
        stats = json.loads(subprocess.check_output([*map(str, command), "--json"]))["stats"]
        rows.append([length, stats["rows"], 100 * stats["fill"]])
    print_table("Packing", ["Row length", "Rows", "% full"], rows)


if __name__ == "__main__":
    main(__doc__, speed, traces, tables, memory, packing)
