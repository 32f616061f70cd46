"""What `trace` and `check overlap` found, document by document."""

from typing import Any

from tokenproof.core.report import Report
from tokenproof.core.source import Source
from tokenproof.core.wording import count, percent, quoted
from tokenproof.render.summary import SideBySide, Summary, Table, amount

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
    source = Source.of(entry)
    source = source._replace(file=source.file and source.file.rpartition("/")[2])
    source = source._replace(id=None) if source.line else source
    document = f"{entry['document']}" + (f" of {entry['dataset']}" if "dataset" in entry else "")
    reason = f"({entry['reason']}) " if "reason" in entry else ""
    text = reason + quoted(" ".join(entry["excerpt"].split()), 40)
    return [f"{entry['start']}:{entry['end']}", document, str(source), text]


def of_check_overlap(report: Report) -> Summary:
    stats = report.stats
    found, examples = stats["documents_found"], stats["examples"]
    rows = [("searched", f"{amount(stats)} of {' and '.join(stats['splits'])}")]
    rows += [("shard", f"only {stats['shard']} was searched")] if "shard" in stats else []
    rows += [("list", f"{stats['list']}, with {count(found, 'document')}")] if stats["list"] else []
    if "benchmarks" not in stats:
        cells = [[_document(each["document"]), _document(each["original"])] for each in examples]
        tables = [Table("Examples", ["copy", "original"], cells)] if cells else []
        headline = f"Found {count(found, 'exact copy', 'exact copies')}."
        return Summary(headline if found else "OK: no exact copies.", rows, tables=tables)
    files = stats["benchmarks"]
    if common := stats["documents_with_only_boilerplate"]:
        rows.append(("apart", f"{count(common, 'document')} with only boilerplate"))
    cells = [
        [
            f["file"],
            f"{f['records']:,}",
            f"{f['found']:,}",
            percent(f["share"]),
            f"{f['boilerplate']:,}",
        ]
        for f in files
    ]
    table = Table("Records", ["file", "all", "found", "share", "only boilerplate"], cells)
    pairs = [_pair(each, f"{count(each['words'], 'word')} in common") for each in examples]
    pairs += (
        _pair(each, f"Boilerplate, in {count(each['documents'], 'document')}")
        for each in stats["boilerplate_examples"]
    )
    records, hit = (sum(each[key] for each in files) for key in ("records", "found"))
    but = ", but for boilerplate" if common else ""
    headline = (
        f"FOUND: {hit:,} of {count(records, 'record')}, in {count(found, 'document')}."
        if found
        else f"OK: none of {count(records, 'record')} was found{but}."
    )
    return Summary(headline, rows, tables=[table], pairs=pairs)


def _document(entry: dict[str, Any]) -> str:
    source = str(Source.of(entry))
    return f"document {entry['document']} of {entry['split']}" + (source and f", from {source}")


def _pair(example: dict[str, Any], title: str) -> SideBySide:
    ours, theirs = example["document"], example["benchmark"]
    record = Source.of(theirs)
    return SideBySide(title, [(str(record), theirs["text"]), (_document(ours), ours["text"])])
