"""What each recipe made."""

from typing import Any

from tokenproof.core.report import Report
from tokenproof.core.wording import count, listing, percent, size
from tokenproof.encoders.fastokens_engine import Fastokens
from tokenproof.render.summary import Summary, amount, pinned


def of_prepare_tokens(report: Report) -> Summary:
    stats = report.stats
    density = f", {stats['bytes_per_token']:.2f} bytes per token" if stats["tokens"] else ""
    rows = [
        ("documents", f"{stats['documents']:,}{_by_split(stats, 'documents')}"),
        ("tokens", f"{stats['tokens']:,}{_by_split(stats, 'tokens')}{density}"),
        ("tokenizer", f"{_artifact(stats)}, stored as {stats['dtype']}"),
        ("document", _document(stats)),
    ]
    if not stats["up_to_date"]:
        speed = f"{size(stats['text_bytes'])} of text in {stats['seconds']:.1f} s"
        rows.append(("speed", f"{speed}, {size(stats['text_bytes_per_second'])}/s"))
        rows += [("engine", stats["engine"]), ("proof", _proof(stats))]
    return _prepared(stats, rows)


def of_prepare_chat(report: Report) -> Summary:
    stats = report.stats
    replies = count(stats["replies"], "reply", "replies")
    trained = percent(stats["trained_tokens"] / stats["tokens"])
    sequences = f"{stats['sequences']:,}"
    if stats["extra_sequences"]:
        sequences += (
            f", of which {stats['extra_sequences']:,} ({count(stats['extra_tokens'], 'token')}) "
            "are extra, where the history that a server sends has changed"
        )
    fill = "" if stats["fill"] is None else f", {percent(stats['fill'])} full"
    rows = [
        (
            "conversations",
            f"{stats['conversations']:,}{_by_split(stats, 'conversations')}, with {replies}",
        ),
        ("sequences", sequences),
        ("rows", f"{stats['rows']:,}{fill}, the longest of {count(stats['longest_row'], 'token')}"),
        (
            "tokens",
            f"{stats['tokens']:,}{_by_split(stats, 'tokens')}, of which {trained} are trained",
        ),
        ("tokenizer", _artifact(stats)),
        ("stop tokens", listing(stats["stop_tokens"])),
    ]
    if options := stats["template_options"]:
        rows.append(("template", listing(f"{name}={value}" for name, value in options.items())))
    if not stats["up_to_date"]:
        proven = count(stats["conversations_proven"], "conversation")
        rows += [
            ("speed", f"{stats['seconds']:.1f} s, with {stats['engine']}"),
            ("proof", f"The plain rule, in {stats['reference']}, gave the same ids for {proven}."),
        ]
    return _prepared(stats, rows)


def of_prepare_bert(report: Report) -> Summary:
    stats = report.stats
    shape = (
        f"length {stats['max_seq_length']}, up to {stats['max_predictions_per_seq']} predictions"
    )
    rows = [
        ("text", amount(stats)),
        ("samples", f"{stats['samples']:,}, {shape}"),
        ("vocabulary", _artifact(stats)),
    ]
    if not stats["up_to_date"]:
        rows.append(
            (
                "speed",
                f"{stats['seconds']:.1f} s, {stats['samples'] / stats['seconds']:,.0f} samples/s",
            )
        )
    return _prepared(stats, rows)


def of_prepare_entropy(report: Report) -> Summary:
    stats = report.stats
    rows = [
        ("scored", amount(stats)),
        ("model", f"{_artifact(stats, 'model')}, in {stats['precision']} on {stats['device']}"),
    ]
    if not stats["up_to_date"]:
        rows.append(
            ("speed", f"{stats['seconds']:.1f} s, {size(stats['tokens'] / stats['seconds'])}/s")
        )
    return _prepared(stats, rows)


def of_convert(report: Report) -> Summary:
    stats = report.stats
    kind = "sequences" if "pad_id" in stats else "documents"
    dropped = f"; {stats['excluded']:,} excluded" if stats["excluded"] else ""
    rows = [
        ("from", listing(stats["datasets"])),
        (kind, f"{stats['documents']:,}{_by_split(stats, kind)}{dropped}"),
        ("tokens", f"{stats['tokens']:,}{_by_split(stats, 'tokens')}"),
        ("tokenizer", _artifact(stats)),
        ("layout", f"{stats['layout']}, {stats['dtype']}"),
    ]
    return _prepared(stats, rows, "Converted into")


def of_written_files(report: Report) -> Summary:
    files = report.stats["files"]
    headline = f"Wrote {count(report.stats['samples'], 'sample')} in {count(len(files), 'file')}."
    return Summary(headline, [("files", listing(files))] if files else [])


def _prepared(
    stats: dict[str, Any], rows: list[tuple[str, str]], done: str = "Prepared"
) -> Summary:
    if stats["rejected"] or stats["repaired"]:
        bad = f"{stats['rejected']:,} skipped, {stats['repaired']:,} repaired"
        rows.insert(0, ("records", f"{stats['records']:,} read, {bad}"))
    if stats["reused_pieces"]:
        rows.append(
            (
                "resumed",
                f"{stats['reused_pieces']:,} of {stats['pieces']:,} tasks reused",
            )
        )
    rows.append(("files", listing(["manifest.json", *stats["files"]])))
    output = stats["output"]
    return Summary(
        f"{output} is already up to date." if stats["up_to_date"] else f"{done} {output}.", rows
    )


def _artifact(stats: dict[str, Any], kind: str = "tokenizer") -> str:
    return pinned(stats[kind], stats["commit"])


def _document(stats: dict[str, Any]) -> str:
    end = "no delimiter" if stats["end_id"] is None else f"the delimiter is id {stats['end_id']}"
    return f"{' '.join([*stats['before_text'], 'TEXT', *stats['after_text']])}; {end}"


def _by_split(stats: dict[str, Any], figure: str) -> str:
    splits = [f"{name} {counts[figure]:,}" for name, counts in stats["splits"].items()]
    return f" ({', '.join(splits)})" if len(splits) > 1 else ""


def _proof(stats: dict[str, Any]) -> str:
    """What is certain, in one sentence."""
    reference = stats["reference"]
    if stats["engine"] == reference:
        return f"The reference, {reference}, gave every id itself."
    if stats["engine"] == Fastokens.name:
        certain = (
            f"The engine got only characters that it splits and normalizes as {reference} does"
        )
    else:
        certain = f"The engine applies the merges of {reference}, and never cuts across one"
    referred = stats["referred_documents"]
    rest = f"; {count(referred, 'document')} went to the reference instead" if referred else ""
    return f"{certain}{rest}, and {percent(stats['compared_share'])} was compared id by id."
