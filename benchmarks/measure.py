"""Whole commands, side by side: their time, their memory, and a table of both."""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

Command = list[object]
PEERS = Path(__file__).parent / "peers"


class Timing(NamedTuple):
    wall: float
    cpu: float
    # For a median: the wall time of each round.
    walls: tuple[float, ...] = ()


def tokenproof(*arguments: object) -> Command:
    return [sys.executable, "-m", "tokenproof", *arguments]


def peer(script: str, *arguments: object) -> Command:
    return [sys.executable, PEERS / script, *arguments]


def start(command: Command) -> subprocess.Popen[bytes]:
    quiet = subprocess.DEVNULL
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}
    return subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet, env=environment)


def finish(process: subprocess.Popen[bytes]) -> None:
    """Wait for it. A command that failed must not be counted as a quick one."""
    if status := process.wait():
        raise subprocess.CalledProcessError(status, process.args)


def run(command: Command) -> Timing:
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    finish(start(command))
    wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    return Timing(wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def clear(output: Path) -> None:
    """Also flush the disk, so that no run pays for the writes of the one before."""
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir(parents=True)
    os.sync()


def medians(commands: dict[str, Command], output: Path, rounds: int) -> dict[str, Timing]:
    """The commands take turns, so that a machine that drifts affects them all alike."""
    timings: dict[str, list[Timing]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            clear(output)
            timings[name].append(run(command))
    return {name: median_of(runs) for name, runs in timings.items()}


def median_of(runs: list[Timing]) -> Timing:
    walls = tuple(each.wall for each in runs)
    return Timing(statistics.median(walls), statistics.median(each.cpu for each in runs), walls)


def peak_megabytes(command: Command, output: Path) -> tuple[float, float]:
    """The most that all its processes held at once: shared pages counted once, and in each."""
    clear(output)
    process = start(command)
    parent, proportional, resident = psutil.Process(process.pid), 0, 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [member.memory_full_info() for member in (parent, *parent.children(True))]
            proportional = max(proportional, sum(memory.pss for memory in family))
            resident = max(resident, sum(memory.rss for memory in family))
        time.sleep(0.02)
    finish(process)
    return proportional / 1e6, resident / 1e6


def thread_seconds(command: Command, output: Path) -> tuple[float, dict[int, float]]:
    """The CPU time of all its processes, and that of each thread of the first. Linux only.

    The main thread has the key 0. Threads that end before the workers begin are left out.
    """
    clear(output)
    before, process = resource.getrusage(resource.RUSAGE_CHILDREN), start(command)
    threads: dict[int, float] = {}
    has_workers = False
    while process.poll() is None:
        if not has_workers and psutil.Process(process.pid).children():
            has_workers = True
            threads.clear()
        for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
            with suppress(OSError):
                threads[int(path.parent.name) - process.pid] = (
                    int(path.read_text().split()[0]) / 1e9
                )
        time.sleep(0.01)
    finish(process)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, threads


def peak_disk_share(command: Command, output: Path) -> float:
    """The most that its output folder held, as a multiple of what it holds in the end."""

    def held() -> int:
        total = 0
        for folder, _, names in os.walk(output):
            for name in names:
                with suppress(OSError):
                    total += os.stat(os.path.join(folder, name)).st_blocks
        return total

    clear(output)
    process, most = start(command), 0
    while process.poll() is None:
        most = max(most, held())
        time.sleep(0.02)
    finish(process)
    return max(1.0, most / held())


def print_table(title: str, header: list[str], rows: list[list[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def print_ratios(title: str, timings: dict[str, Timing]) -> None:
    """Each wall time as a multiple of the first's in the same round: the median and the range."""
    first = next(iter(timings.values()))
    rows: list[list[object]] = []
    for name, timing in timings.items():
        pairs = zip(timing.walls or [timing.wall], first.walls or [first.wall], strict=True)
        ratios = sorted(own / other for own, other in pairs)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        rows.append([name, timing.wall, timing.cpu, statistics.median(ratios), spread])
    print_table(title, ["Command", "Wall s", "CPU s", "Wall ratio", "Range"], rows)


def print_cpu_ratios(title: str, timings: dict[str, Timing]) -> None:
    first = next(iter(timings.values())).cpu
    rows: list[list[object]] = [
        [name, each.wall, each.cpu, each.cpu / first] for name, each in timings.items()
    ]
    print_table(title, ["Command", "Wall s", "CPU s", "CPU ratio"], rows)


def print_peaks(title: str, commands: dict[str, Command], output: Path) -> None:
    rows: list[list[object]] = [
        [name, *map(round, peak_megabytes(command, output))] for name, command in commands.items()
    ]
    print_table(title, ["Command", "Peak MB (PSS)", "Peak MB (sum of RSS)"], rows)
