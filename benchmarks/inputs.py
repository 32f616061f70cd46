"""What the form of the input costs, how time grows with the number of things, and resuming."""

import gzip
import json
import sys
import time
from itertools import islice

import pyarrow as pa
from measure import (
    Timing,
    clear,
    median_of,
    medians,
    print_cpu_ratios,
    print_peaks,
    print_ratios,
    run,
    start,
    tokenproof,
)
from pyarrow import csv, ipc, parquet
from setting import GPT2, Setting, main

from tokenproof.inputs.reader import CHUNK_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def formats(setting: Setting) -> None:
    folder, table = setting.scratch, pa.table({"text": list(setting.texts())})
    plain = setting.write_jsonl("in.jsonl", setting.texts())
    (folder / "in.jsonl.zst").write_bytes(zstd.compress(plain.read_bytes()))
    (folder / "in.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes(), 6))
    (folder / "in.json").write_text(json.dumps(table.to_pylist(), ensure_ascii=False), "utf-8")
    parquet.write_table(table, folder / "one.parquet")
    parquet.write_table(table, folder / "many.parquet", row_group_size=1000)
    csv.write_csv(table, folder / "in.csv")
    with ipc.new_stream(folder / "in.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)
    names = {
        "JSON Lines": "in.jsonl",
        "zstd": "in.jsonl.zst",
        "gzip": "in.jsonl.gz",
        "Parquet, one row group": "one.parquet",
        "Parquet, groups of 1,000 rows": "many.parquet",
        "Arrow stream": "in.arrow",
        "JSON array": "in.json",
        "CSV": "in.csv",
    }
    commands = {name: setting.prepare(GPT2, inputs=[folder / file]) for name, file in names.items()}
    script = "import sys, tokenproof; tokenproof.prepare_tokens(*sys.argv[1:])"
    arguments = (folder / "many.parquet", setting.output, GPT2)
    commands["Parquet in groups, from Python"] = [sys.executable, "-c", script, *arguments]
    print_ratios("GPT-2 by input format", medians(commands, setting.output, setting.rounds))


def many(setting: Setting) -> None:
    lines = [line for text in setting.texts() for line in text.splitlines() if line.strip()]
    files, records = {}, {}
    for count in (5_000, 10_000, 20_000):
        (folder := setting.scratch / f"{count}-files").mkdir()
        for number, text in enumerate(islice(setting.texts(), count)):
            (folder / f"{number:05}.txt").write_text(text[:800], "utf-8")
        files[f"{count:,} files"] = setting.prepare(GPT2, inputs=[folder])
        path = setting.write_jsonl(f"{count}.jsonl", islice(lines, 100 * count))
        records[f"{100 * count:,} documents"] = setting.prepare(GPT2, inputs=[path])
    print_ratios("Small files, GPT-2", medians(files, setting.output, 3))
    print_ratios("One-line documents, GPT-2", medians(records, setting.output, 3))


def verify(setting: Setting) -> None:
    lines = (line for text in setting.texts() for line in text.splitlines() if line.strip())
    path, data = (
        setting.write_jsonl("lines.jsonl", islice(lines, 1_000_000)),
        setting.scratch / "data",
    )
    run(tokenproof("prepare", "tokens", path, "-o", data, "--tokenizer", GPT2))
    commands = {
        "prepare tokens": setting.prepare(GPT2, inputs=[path]),
        "verify --full": tokenproof("verify", data, "--full"),
    }
    print_cpu_ratios(
        "A million one-line documents", medians(commands, setting.output, setting.rounds)
    )


def giant(setting: Setting) -> None:
    with (path := setting.scratch / "giant.txt").open("w", encoding="utf-8") as file:
        file.writelines(setting.enlarged(7))
    commands = {name: setting.prepare(name, inputs=[path]) for name in ("bytes", GPT2)}
    print_peaks(f"One document of {path.stat().st_size / 1e9:.1f} GB", commands, setting.output)


def resume(setting: Setting) -> None:
    for times in (1, 5):
        path = setting.write_jsonl("in.jsonl", setting.enlarged(times))
        command = setting.prepare(GPT2, inputs=[path])
        timings = medians({"unbroken": command}, setting.output, 3)
        resumed: list[Timing] = []
        for _ in range(3):
            clear(setting.output)
            process = start(command)
            tasks = 0.8 * path.stat().st_size / CHUNK_BYTES
            while len(list(setting.output.glob(".tokenproof/*/results/*"))) < tasks:
                time.sleep(0.01)
            process.kill()
            process.wait()
            resumed.append(run(command))
        timings["after kill -9 at 80% of the tasks"] = median_of(resumed)
        print_ratios(f"Resuming, GPT-2, {path.stat().st_size / 1e6:.0f} MB", timings)


if __name__ == "__main__":
    main(__doc__, formats, many, verify, giant, resume)
