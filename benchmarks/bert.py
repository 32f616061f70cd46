"""`prepare bert` on a 25 MB part beside an estimate of the reference, and `diff` on its output."""

import json
import random
import re
import shutil
import time
from pathlib import Path

from measure import Command, medians, print_peaks, print_table, run, tokenproof
from setting import Setting, main

VOCAB = "google-bert/bert-base-uncased"
PART_BYTES = 25_000_000
# The reference needs Python 3.7 and TensorFlow 1.15. It was measured at this many shuffles of 512
# items for each sample.
SHUFFLES_PER_SAMPLE = 5.45


def write_part(setting: Setting) -> Path:
    """A sentence on each line, and a blank line between documents."""
    with (path := setting.scratch / "part").open("w", encoding="utf-8") as file:
        for text in setting.texts():
            sentences = re.split(r"(?<=[a-z)][.!?]) (?=[A-Z])", " ".join(text.split()))
            file.write("\n".join(sentences) + "\n\n")
            if file.tell() > PART_BYTES:
                break
    return path


def prepare(setting: Setting, *more: object) -> Command:
    flags = ("-o", setting.output, "--vocab", VOCAB, "--preset", "mlperf", *more)
    return tokenproof("prepare", "bert", setting.scratch / "part", *flags)


def samples_in(folder: Path) -> int:
    return json.loads((folder / "manifest.json").read_text())["contents"]["files"][0]["samples"]


def estimated_reference_rate() -> float:
    items, shuffles, started = list(range(512)), 20_000, time.process_time()
    for _ in range(shuffles):
        random.shuffle(items)
    return shuffles / (time.process_time() - started) / SHUFFLES_PER_SAMPLE


def speed(setting: Setting) -> None:
    write_part(setting)
    commands = {name: prepare(setting, "--format", name) for name in ("tfrecord", "pickle", "hdf5")}
    commands["hdf5, variable length"] = [*commands["hdf5"], "--variable-length"]
    medians(commands, setting.output, 1)  # Numba compiles once after installing.
    before = estimated_reference_rate()
    timings = medians(commands, setting.output, setting.rounds)
    reference, samples = (before + estimated_reference_rate()) / 2, samples_in(setting.output)
    rows: list[list[object]] = [["the reference, estimated", "", "", round(reference), 1]]
    for name, timing in timings.items():
        rows.append(
            [
                name,
                *timing[:2],
                round(samples / timing.cpu),
                round(samples / timing.cpu / reference),
            ]
        )
    print_table(
        f"{samples:,} samples", ["Command", "Wall s", "CPU s", "Samples per CPU s", "Ratio"], rows
    )
    print_peaks("One worker", commands, setting.output)


def diff(setting: Setting) -> None:
    write_part(setting)
    folders = {name: setting.scratch / name for name in ("tfrecord", "pickle", "hdf5")}
    for name, folder in folders.items():
        run(prepare(setting, "--format", name, "--overwrite"))
        shutil.move(setting.output, folder)
    first = folders["tfrecord"]
    folders["tfrecord"] = shutil.copytree(first, setting.scratch / "copy")
    commands = {name: tokenproof("diff", first, folder) for name, folder in folders.items()}
    timings = medians(commands, setting.output, 3)
    rows: list[list[object]] = [
        [name, *t, round(samples_in(first) / t.wall)] for name, t in timings.items()
    ]
    print_table("diff of TFRecord against", ["Format", "Wall s", "CPU s", "Samples per s"], rows)


if __name__ == "__main__":
    main(__doc__, speed, diff)
