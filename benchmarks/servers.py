"""`check server` on GGUF files of one model under llama-server: the figures behind its limits."""

import argparse
import sys
from functools import cache
from pathlib import Path

from measure import print_table

import tokenproof
from tokenproof.check.server import probabilities

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.check.server.running import llama_server


def row(file: Path, original: str, data: Path | None) -> list[object]:
    with llama_server(file) as url:
        report = tokenproof.check_server(url, original, data=data)
    stats = report.stats
    nearest = max(reply["kl_divergence"] / reply["limit"] for reply in stats["replies"])
    faults = sorted({each.code for each in report.findings if each.severity == "fault"})
    figures = f"{stats['kl_divergence']:.2g}", stats["top1_agreement"], nearest
    print(file.stem, *figures, faults, file=sys.stderr)
    return [file.stem, stats["precision"], *figures, ", ".join(faults)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", help="a hub name or a folder")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    probabilities.load_original = cache(probabilities.load_original)
    header = ["File", "Precision", "KL", "Top-1", "Worst conversation / its limit", "Faults"]
    rows = [row(file, arguments.original, arguments.data) for file in arguments.files]
    print_table(arguments.original, header, rows)
