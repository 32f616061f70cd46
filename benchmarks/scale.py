"""Ray, job arrays and a bucket beside one local run, and the cost of planning."""

import os
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from statistics import median

from chat import prepare as prepare_chat
from chat import write_chats
from huggingface_hub import hf_hub_download
from measure import (
    clear,
    finish,
    medians,
    peak_disk_share,
    peak_megabytes,
    print_ratios,
    print_table,
    run,
    start,
    thread_seconds,
    tokenproof,
)
from setting import GPT2, Setting, main, s3_server

ROOT = Path(__file__).parent.parent
PLAN = """
import sys
from pathlib import Path
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.options import ReadOptions
from tokenproof.inputs.reader import Reader
from tokenproof.inputs.discovery import Discovery
from tokenproof.jobs.workers.executor import Shard
discovery = Discovery()
discovery.add(sys.argv[1], "train")
segments = Corpus(discovery.listings[-1].files, Reader(ReadOptions())).segments()
assert len(segments) == 100_000
assert len(Shard(3, 100).of([each.size for each in segments])) == 1_000
"""


def large_corpus(setting: Setting, times: int) -> Path:
    """One file for each copy, with its letters shifted so that its words are new."""
    folder = setting.scratch / f"times-{times}"
    if not folder.exists():
        folder.mkdir()
        documents, texts = sum(1 for _ in setting.texts()), setting.enlarged(times)
        for number in range(times):
            setting.write_jsonl(f"{folder.name}/{number:02}.jsonl", islice(texts, documents))
    return folder


def ray(setting: Setting) -> None:
    """Both sides run beside the same cluster, so they have the same cores."""
    if not os.environ.get("WITH_RAY_INSIDE"):
        hf_hub_download(GPT2, "tokenizer.json")
        again = [sys.executable, __file__, setting.files[0].parent, "--only", "ray"]
        words = [ROOT / "tools" / "with-ray", *again, "--rounds", str(setting.rounds)]
        subprocess.run(words, check=True, stderr=subprocess.DEVNULL)
        return
    local = setting.prepare(GPT2, "--eot", 50256, inputs=[large_corpus(setting, 20)])
    commands = {
        "local": local,
        "Ray": [*local, "--executor", "ray"],
        "local, --part-size 100MB": [*local, "--part-size", "100MB"],
        "Ray, --part-size 100MB": [*local, "--executor", "ray", "--part-size", "100MB"],
    }
    print_ratios("GPT-2 on 20 times the corpus", medians(commands, setting.output, setting.rounds))


def planning(setting: Setting) -> None:
    """The files are sparse: planning reads only the start of each."""
    (folder := setting.scratch / "sparse").mkdir()
    for number in range(200):
        with (folder / f"{number}.jsonl").open("wb") as file:
            file.write(b'{"text": "a"}\n' * 5_000)
            file.truncate(1_000_000_000)
    command = [sys.executable, "-c", PLAN, folder]
    row = [
        "200 files of 1 GB",
        run(command).wall,
        round(peak_megabytes(command, setting.output)[1]),
    ]
    print_table("Planning 100,000 tasks", ["Input", "Wall s", "Peak MB"], [row])


def bucket(setting: Setting) -> None:
    with s3_server(setting) as place:
        corpus = large_corpus(setting, 4)
        url, rows = place.upload(corpus, "in"), []
        for name, inputs, output, more in (
            ("disk to disk", corpus, setting.output, ()),
            ("bucket to bucket", url, place / "one", ()),
            ("bucket to bucket, --part-size 100MB", url, place / "parts", ("--part-size", "100MB")),
        ):
            clear(setting.output)
            command = tokenproof("prepare", "tokens", inputs, "-o", output, "--tokenizer", GPT2)
            rows.append((name, run([*command, *more])))
        print_ratios("GPT-2 on 4 times the corpus, with the server on the same cores", dict(rows))


def cores(setting: Setting) -> None:
    """How many cores a default run could keep busy. A run on a few records gives the start-up."""
    corpus, tiny = large_corpus(setting, 4), setting.write_jsonl("tiny.jsonl", iter(["Hi"]))
    chats = write_chats(setting, "chats.jsonl", setting.enlarged(2))
    (one_chat := setting.scratch / "chat.jsonl").write_text(chats.read_text().partition("\n")[0])
    for name, source in (("data", corpus), ("tiny", tiny)):
        run(
            tokenproof(
                "prepare", "tokens", source, "-o", setting.scratch / name, "--tokenizer", GPT2
            )
        )
    commands = {
        "prepare tokens": [setting.prepare(GPT2, inputs=[each]) for each in (corpus, tiny)],
        "prepare chat": [prepare_chat(setting, each) for each in (chats, one_chat)],
        "convert": [
            tokenproof(
                "convert", setting.scratch / name, "-o", setting.output, "--layout", "megatron"
            )
            for name in ("data", "tiny")
        ],
    }
    rows: list[list[object]] = []
    for name, (command, idle) in commands.items():
        ratios = []
        for _ in range(setting.rounds):
            start_up, idle_threads = thread_seconds(idle, setting.output)
            total, threads = thread_seconds(command, setting.output)
            threads[0] -= idle_threads[0]
            ratios.append((total - start_up) / max(threads.values()))
        busiest = ", ".join(f"{each:.2f}" for each in sorted(threads.values())[:-4:-1])
        disk = peak_disk_share(command, setting.output)
        rows.append(
            [
                name,
                total - start_up,
                threads[0],
                busiest,
                median(ratios),
                min(ratios),
                max(ratios),
                disk,
            ]
        )
    header = [
        "Command",
        "CPU s",
        "Main thread",
        "Busiest threads",
        "Usable cores",
        "Least",
        "Most",
        "Peak disk",
    ]
    print_table("Outside the workers", header, rows)


def serial_steps(setting: Setting) -> None:
    """What one core must do alone: the last shard's assembling, and hashing a file."""
    corpus = large_corpus(setting, 4)
    clear(setting.output)
    command = setting.prepare(GPT2, "--workers", 1, inputs=[corpus])
    shard = run([*command, "--shard", "0/2"])
    last, seen = start([*command, "--shard", "1/2"]), None
    while last.poll() is None:
        if seen is None and len(list(setting.output.glob(".tokenproof/*/shards/*"))) == 2:
            seen = time.perf_counter()
        time.sleep(0.005)
    finish(last)
    join = time.perf_counter() - seen
    megabytes = sum(path.stat().st_size for path in corpus.iterdir()) / 1e6
    code = "import sys, pathlib, tokenproof.base.files as f; [f.sha256_file(p) for p in "
    hashing = run([sys.executable, "-c", f"{code}pathlib.Path(sys.argv[1]).iterdir()]", corpus])
    rates = {"Encoding": 2 * shard.cpu, "Joining": join, "SHA-256": hashing.wall}
    rows: list[list[object]] = [[name, round(megabytes / s)] for name, s in rates.items()]
    print_table("One core", ["Step", "MB of input a second"], rows)


if __name__ == "__main__":
    main(__doc__, planning, cores, serial_steps, ray, bucket)
