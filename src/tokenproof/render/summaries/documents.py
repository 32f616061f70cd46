"""What `trace` found, document by document."""

from typing import Any

from tokenproof.core.report import Report
from tokenproof.core.wording import count, quoted
from tokenproof.datasets.provenance import Source
from tokenproof.render.summary import Summary, Table

_MOST_ROWS_SHOWN = 500
_SHUFFLES = {True: "shuffled", False: "in order", "block": "shuffled in blocks"}


def of_trace(report: Report) -> Summary:
    stats = report.stats
    (first, stop), documents, odd = stats["steps"], stats["documents"], stats["odd_documents"]
    steps = f"Step {first:,}" if stop == first + 1 else f"Steps {first:,} to {stop - 1:,}"
    verdict = f"{odd:,} stand{'s' * (odd == 1)} out" if odd else "none stands out"
    samples = f"{stats['first_sample']:,}"
    samples += f" to {stats['first_sample'] + stats['rows'] - 1:,}" if stats["rows"] > 1 else ""
    rows = [
        ("rows", f"{stats['rows']:,}, on {count(stats['world_size'], 'rank')}"),
        (
            "samples",
            f"{samples} of the stream, {_SHUFFLES[stats['shuffle']]}, seed {stats['seed']}",
        ),
    ]
    if stats["counted_from"]:
        rows.append(("steps", f"count from the saved state, at sample {stats['counted_from']:,}"))
    rows += [("list", stats["list"])] if stats["list"] else []
    columns = ["step"] * (stop > first + 1) + ["rank"] * (stats["world_size"] > 1) + ["row"]
    shown = sorted(documents, key=lambda entry: "reason" not in entry)[:_MOST_ROWS_SHOWN]
    title = "Documents" + ", the odd ones first" * bool(odd)
    if len(shown) < len(documents):
        title += f" ({len(shown)} of {len(documents):,}; --json and --list have all)"
    cells = [[*(str(entry[name]) for name in columns), *_cells(entry)] for entry in shown]
    table = Table(title, [*columns, "tokens", "document", "source", "text"], cells)
    headline = f"{steps}: {count(stats['distinct_documents'], 'document')}; {verdict}."
    return Summary(headline, rows, tables=[table])


def _cells(entry: dict[str, Any]) -> list[str]:
    source = Source(*(entry.get(name) for name in Source._fields))
    source = source._replace(file=source.file and source.file.rpartition("/")[2])
    source = source._replace(id=None) if source.line else source
    document = f"{entry['document']}" + (f" of {entry['dataset']}" if "dataset" in entry else "")
    reason = f"({entry['reason']}) " if "reason" in entry else ""
    text = reason + quoted(" ".join(entry["excerpt"].split()), 40)
    return [f"{entry['start']}:{entry['end']}", document, str(source), text]
