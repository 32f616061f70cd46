"""What `verify`, `diff`, `inspect` and `patch` found in stored data."""

from collections import Counter
from itertools import islice
from typing import Any

from tokenproof.core.report import Report
from tokenproof.core.source import Source
from tokenproof.core.wording import clip, count, listing, percent
from tokenproof.render.summary import Bars, Marked, Summary, amount, verdict

_CHAT_COUNTS = (("token", "token"), ("document", "sequence"), ("row", "row"))


def of_verify(report: Report) -> Summary:
    stats = report.stats
    rows = []
    if "tokens" in stats:
        rows.append(("data", amount(stats)))
        rows.append(("layout", f"{stats['layout']}, {stats['dtype']}"))
    by_split = stats.get("files_by_split", {})
    rows += [(split, listing(names, 4)) for split, names in by_split.items() if len(by_split) > 1]
    if "format" in stats:
        files = count(stats["files"], f"{stats['format']} file")
        rows.append(("data", f"{count(stats['records'], 'record')} in {files}"))
    if "files_hashed" in stats:
        rows.append(("hashed", count(stats["files_hashed"], "file")))
    if "files_hashed" in stats or "rows_recomputed" in stats:
        done = "compared" if stats.get("reference") == "the sources" else "recomputed"
        rows.append((done, _recomputed(stats)))
    if "largest_error" in stats:
        worst = (
            f"{stats['largest_error']:.4f} at most, {stats['largest_mean_error']:.4f} on average"
        )
        rows.append(
            ("worst row", f"{worst} (limits {stats['max_error']} and {stats['mean_error']})")
        )
    if "checked" in stats:
        rows.append(("checked", ", ".join(stats["checked"])))
    if "shard" in stats:
        rows.append(("shard", f"only {stats['shard']} was checked"))
    counts = [stats[key] for key in stats if key.endswith("_recomputed")]
    if report.ok and counts and not any(counts):
        return Summary("OK: the files are whole. Nothing was recomputed.", rows)
    return Summary(verdict(report), rows)


def _recomputed(stats: dict[str, Any]) -> str:
    if "rows_recomputed" in stats:
        share = percent(stats.get("share_recomputed", 0))
        rows = count(stats["rows_recomputed"], "row")
        return f"{rows} ({share} of the tokens) with the plain reference"
    if "samples_recomputed" in stats:
        share = percent(stats["samples_recomputed"] / max(1, stats["records"]))
        return f"{count(stats['samples_recomputed'], 'sample')} ({share}) with the plain reference"
    if not stats["reference"]:
        return "nothing"
    share = percent(stats["tokens_recomputed"] / stats["tokens"] if stats["tokens"] else 1)
    documents = count(stats["documents_recomputed"], "document")
    return f"{documents} ({share} of the tokens) with {stats['reference']}"


def of_diff(report: Report) -> Summary:
    stats = report.stats
    sides = zip("AB", stats["formats"], stats["records"], strict=True)
    rows = [(label, f"{kind}, {count(records, 'record')}") for label, kind, records in sides]
    fields = stats["differing_by_field"]
    if report.ok:
        return Summary(
            f"SAME: all {stats['records_compared']:,} records are equal.",
            [*rows, ("fields", listing(fields))],
        )
    rows += [
        (clip(name, 40), f"differs in {count(n, 'record')}" if n else "same")
        for name, n in islice(fields.items(), 40)
    ]
    return Summary("DIFFERENT: expected values are A's, actual ones B's.", rows)


def of_inspect(report: Report) -> Summary:
    stats, shown = report.stats, report.stats["document"]
    rows = [("tokenizer", stats["tokenizer"])] if stats["tokenizer"] else []
    for name, split in stats["splits"].items():
        if "rows" in split:
            sizes = (count(split[f"{key}s"], noun) for key, noun in _CHAT_COUNTS)
            rows.append((name, "{} in {}, in {}".format(*sizes)))
            rows += [("  trained", _trained(split))] if split["tokens"] else []
        else:
            rows.append((name, f"{amount(split)}, {count(split['files'], 'file')}"))
        if lengths := split["lengths"]:
            figures = (
                f"{key} {lengths[key]:,.0f}" for key in ("min", "median", "mean", "p95", "max")
            )
            rows.append(("  lengths", ", ".join(figures)))
    what = "The start" if shown["number"] is None else f"Document {shown['number']}"
    part = f"the first {len(shown['ids']):,} of " if len(shown["ids"]) < shown["tokens"] else ""
    source = str(Source(**shown.get("source", {})))
    place = f"{shown['split']}, from {source}" if source else shown["split"]
    if "trained" in shown:
        title = (
            f"Sequence {shown['number']} of {place}: "
            f"{part}{count(shown['tokens'], 'token')}, {shown['trained_tokens']:,} trained"
        )
        marked, headline = (
            Marked(title, shown["pieces"]),
            f"{stats['path']}: chat, {stats['layout']}",
        )
        return Summary(headline, rows, bars=length_bars(stats), marked=marked)
    content = " ".join(map(str, shown["ids"])) if shown["text"] is None else shown["text"]
    body = f"{what} of {place}, {part}{count(shown['tokens'], 'token')}:\n{content}"
    headline = f"{stats['path']}: {stats['layout']}, {stats['dtype']}"
    return Summary(headline, rows, body, length_bars(stats), tokens=shown["pieces"])


def _trained(split: dict[str, Any]) -> str:
    share = percent(split["trained_tokens"] / split["tokens"])
    return f"{count(split['trained_tokens'], 'token')}, {share}"


def length_bars(inspected: dict[str, Any]) -> Bars | None:
    split = inspected["document"]["split"]
    if not (lengths := inspected["splits"][split]["lengths"]):
        return None
    bands = {f"<= {band['up_to']:,}": band["documents"] for band in lengths["histogram"]}
    what = "Sequences" if "trained_tokens" in inspected else "Documents"
    return Bars(f"{what} of {split} by their tokens", bands)


def of_patch_stats(report: Report) -> Summary:
    stats = report.stats
    bands: Counter[str] = Counter()
    for entry in stats["histogram"]:
        power = 1 << (entry["length"] - 1).bit_length()
        bands[str(entry["length"]) if power <= 8 else f"<= {power:,}"] += entry["patches"]
    rule = (
        f"{stats['mode']} mode"
        if stats["threshold"] is None
        else f"threshold {stats['threshold']:.8g}"
    )
    rows = [("data", amount(stats)), ("patches", f"{stats['patches']:,}")]
    return Summary(
        f"Mean patch size {stats['mean_patch_size']:.3f} at {rule}.",
        rows,
        bars=Bars("Patches by their tokens", bands),
    )


def of_patch_view(report: Report) -> Summary:
    stats = report.stats
    headline = (
        f"Document {stats['document']} ({clip(stats['sample_id'])}): "
        f"{stats['tokens']:,} tokens in {stats['patches']:,} patches, "
        f"{stats['mean_patch_size']:.2f} on average."
    )
    rows = []
    if len(stats["entropies"]) < stats["tokens"]:
        rows.append(("shown", f"the first {count(len(stats['entropies']), 'token')}"))
    return Summary(headline, rows, entropies=stats)
