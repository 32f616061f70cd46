"""How much of their margin the greedy replies of sound GGUF files use."""

import argparse
import re
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from measure import print_table

import tokenproof
from tokenproof.check.server import greedy, probabilities

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.check.server.running import llama_server, ollama

SHARES = (0.1, 0.25, 0.5, 0.75, 1)
used = []
parting = greedy.Follower.parting


def parting_at_the_least_margin(follower, *arguments):
    for share in SHARES:
        if (
            found := parting(replace(follower, margin=share * follower.margin), *arguments)
        ) is None:
            used.append(share)
            break
    return found


@contextmanager
def mended_ollama(file, original):
    """With the template of the check's own hint, and without Ollama's penalty."""
    with tempfile.TemporaryDirectory() as home, ollama(Path(home)) as (url, create):
        lines = f"FROM {file.absolute()}\nPARAMETER repeat_penalty 1\n"
        create("model", lines)
        hint = tokenproof.check_server(url, original, only="prompt").findings[0].hint
        create("model", lines + re.search("TEMPLATE .*", hint)[0])
        yield url


def row(name, file, running, original, data):
    used.clear()
    with running as url:
        report = tokenproof.check_server(url, original, data=data, limit=200, only="replies")
    faults = [each.message for each in report.findings if each.severity == "fault"]
    cells = [name, file.stem, report.stats["compared"]["replies"], max(used), " ".join(faults)]
    print(*cells, sorted(used)[-5:], file=sys.stderr)
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", help="a hub name or a folder")
    parser.add_argument("data", help="200 conversations, of which a quarter are answered")
    parser.add_argument("files", nargs="+", type=Path)
    given = parser.parse_args()
    probabilities.load_original = cache(probabilities.load_original)
    greedy.Follower.parting = parting_at_the_least_margin
    rows = []
    for file in given.files:
        servers = {
            "llama-server": llama_server(file),
            "Ollama": mended_ollama(file, given.original),
        }
        rows += [row(name, file, own, given.original, given.data) for name, own in servers.items()]
    header = ["Server", "File", "Conversations", "Share of the margin used", "Faults"]
    print_table(given.original, header, rows)
