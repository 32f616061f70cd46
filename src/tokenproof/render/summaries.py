"""What each command's figures say, in words."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from typing import Any

from tokenproof.core.report import Report
from tokenproof.core.wording import clip, count, listing, percent, size
from tokenproof.render import patches
from tokenproof.render.terminal import Summary, table

_BAR_WIDTH = 40


def summary_of(command: str, report: Report) -> Summary:
    stats = report.stats
    if waiting := stats.get("waiting_for"):
        rows = [
            ("pieces", f"{stats['pieces']:,}, of which {stats['reused_pieces']:,} were reused"),
            ("not yet done", f"{count(len(waiting), 'share')}: {listing(waiting)}"),
        ]
        return Summary(f"Share {stats['shard']} of {stats['output']} is done.", rows)
    summary: Summary = globals()[f"of_{command}"](report)
    if command == "verify" and "shard" in stats:
        summary.rows.append(("share", f"only {stats['shard']} was checked"))
    return summary


def of_prepare_tokens(report: Report) -> Summary:
    stats = report.stats
    density = f", {stats['bytes_per_token']:.2f} bytes per token" if stats["tokens"] else ""
    rows = [
        ("documents", f"{stats['documents']:,}{_by_split(stats, 'documents')}"),
        ("tokens", f"{stats['tokens']:,}{_by_split(stats, 'tokens')}{density}"),
        ("tokenizer", f"{_artifact(stats)}, stored as {stats['dtype']}"),
    ]
    if not stats["up_to_date"]:
        speed = f"{size(stats['text_bytes'])} of text in {stats['seconds']:.1f} s"
        rows.append(("speed", f"{speed}, {size(stats['text_bytes_per_second'])}/s"))
        rows += [("engine", stats["engine"]), ("proof", _proof(stats))]
    return _prepared(stats, rows)


def of_prepare_bert(report: Report) -> Summary:
    stats = report.stats
    shape = (
        f"length {stats['max_seq_length']}, up to {stats['max_predictions_per_seq']} predictions"
    )
    rows = [
        ("text", _amount(stats)),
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
        ("scored", _amount(stats)),
        ("model", f"{_artifact(stats, 'model')}, in {stats['precision']} on {stats['device']}"),
    ]
    if not stats["up_to_date"]:
        rows.append(
            ("speed", f"{stats['seconds']:.1f} s, {size(stats['tokens'] / stats['seconds'])}/s")
        )
    return _prepared(stats, rows)


def of_patch_stats(report: Report) -> Summary:
    stats = report.stats
    bands: Counter[str] = Counter()
    for entry in stats["histogram"]:
        power = 1 << (entry["length"] - 1).bit_length()
        bands[f"length {entry['length']}" if power <= 8 else f"length <= {power:,}"] += entry[
            "patches"
        ]
    rule = (
        f"{stats['mode']} mode"
        if stats["threshold"] is None
        else f"threshold {stats['threshold']:.8g}"
    )
    rows = [("data", _amount(stats)), ("patches", f"{stats['patches']:,}"), *_bars(bands)]
    return Summary(f"Mean patch size {stats['mean_patch_size']:.3f} at {rule}.", rows)


of_patch_calibrate = of_patch_stats


def of_patch_view(report: Report) -> Summary:
    stats = report.stats
    headline = (
        f"Document {stats['document']} ({clip(stats['sample_id'])}): "
        f"{stats['tokens']:,} tokens in {stats['patches']:,} patches, "
        f"{stats['mean_patch_size']:.2f} on average."
    )
    rows = [("key", "| starts a patch; a bar is the uncertainty about the character above it")]
    if len(stats["entropies"]) < stats["tokens"]:
        rows.append(("shown", f"the first {count(len(stats['entropies']), 'token')}"))
    return Summary(headline, rows, patches.as_text(stats))


def _bars(counts: Mapping[str, int]) -> list[tuple[str, str]]:
    most = max(counts.values())
    return [
        (name, f"{'#' * math.ceil(_BAR_WIDTH * n / most)} {n:,}".lstrip())
        for name, n in counts.items()
    ]


def of_written_files(report: Report) -> Summary:
    files = report.stats["files"]
    headline = f"Wrote {count(report.stats['samples'], 'sample')} in {count(len(files), 'file')}."
    return Summary(headline, [("files", listing(files))] if files else [])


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


def of_check_tokenizer(report: Report) -> Summary:
    stats, models = report.stats, report.stats["models"]
    rows = [("your text", count(stats["documents"], "document"))] if stats["documents"] else []
    rows += [("ignored", listing(stats["ignored"]))] if stats["ignored"] else []
    bodies = [_token_table(model) for model in models if "tokens" in model]
    if "name" in stats:
        sides = [*stats["loaders"], _at(stats["against"], stats["against_commit"])]
        rows[:0] = [
            (
                "tokenizer",
                f"{_at(stats['name'], stats['commit'])}, {stats['vocabulary_size']:,} tokens",
            ),
            ("tried", f"{count(stats['probes'], 'probe')} in {stats['reference']}"),
            ("compared with", listing(filter(None, sides)) or "nothing"),
        ]
        if report.ok and not stats["against"]:
            alone = "A wrong split, normalizer or end token shows only --against a reference."
            rows.append(("not shown", alone))
        return Summary(_verdict(report), rows, "\n".join(bodies) or None)
    verdicts = Counter(model["verdict"] for model in models)
    outcome = ", ".join(f"{number:,} {verdict}" for verdict, number in verdicts.items())
    headline = (
        f"{'OK' if report.ok else 'FAILED'}: of {count(len(models), 'tokenizer')}, {outcome}."
    )
    lines = [
        (
            model["name"],
            (model["commit"] or "")[:12],
            model["verdict"],
            ", ".join([*model["faults"], *(f"{code} (waived)" for code in model["waived"])]),
        )
        for model in models
    ]
    bodies.append(table([("tokenizer", "commit", "verdict", "faults"), *lines]))
    return Summary(headline, rows, "\n\n".join(bodies), shows_notes=False)


def of_check_model(report: Report) -> Summary:
    stats = report.stats
    shape = (
        f", {stats['heads']} heads, hidden size {stats['hidden_size']}" if stats["heads"] else ""
    )
    rows = [
        ("model", f"{_at(stats['model'], stats['commit'])}: {stats['class']}{shape}"),
        (
            "tried",
            f"{count(stats['samples'], 'sample')} of {stats['source']}, in {stats['reference']}",
        ),
    ]
    rows += [("matched", text) for text in dict.fromkeys(map(_matched, stats["engines"])) if text]
    rows.append(("timed on", " x ".join(map(str, stats["timed_shape"]))))
    lines = [
        ("engine", "precision", "verdict", "error", "limit", "median", "p95", "speed-up"),
        ("PyTorch", "", "", "", "", *_times(stats["latency"]), "1.00"),
    ]
    for engine in stats["engines"]:
        errors = (engine["smallest_tolerance"], engine["tolerance"])
        lines.append(
            (
                *(engine[key] for key in ("name", "precision", "verdict")),
                *("-" if error is None else f"{error:.2g}" for error in errors),
                *_times(engine["latency"]),
                f"{engine['speed_up']:.2f}" if engine["speed_up"] else "-",
            )
        )
    return Summary(_verdict(report), rows, table(lines))


def _matched(engine: dict[str, Any]) -> str:
    ways: dict[str, list[str]] = {}
    for theirs, ours in [*engine["inputs"].items(), *engine["outputs"].items()]:
        way = engine["matched_by"].get(theirs, "name")
        ways.setdefault(way, []).append(ours if ours == theirs else f"{theirs} = {ours}")
    parts = [f"by {way}: {listing(names)}" for way, names in ways.items()]
    cache = engine["cache_tensors"]
    return "; ".join(parts + [f"a cache of {count(cache, 'tensor')}"] * bool(cache))


def _times(latency: dict[str, float] | None) -> list[str]:
    return [f"{latency[key]:.1f} ms" if latency else "-" for key in ("median_ms", "p95_ms")]


def _token_table(model: dict[str, Any]) -> str:
    lines = [(str(t["id"]), repr(t["token"]), repr(t["text"])) for t in model["tokens"]]
    return f"{model['name']}, token by token:\n{table([('id', 'token', 'decoded'), *lines])}"


def _verdict(report: Report) -> str:
    faults = sum(finding.severity == "fault" for finding in report.findings)
    return f"FAILED: {count(faults, 'fault')}." if faults else "OK: no fault found."


def _at(name: str | None, commit: str | None) -> str:
    return (name or "") + (f" at {commit[:12]}" if commit else "")


def _prepared(stats: dict[str, Any], rows: list[tuple[str, str]]) -> Summary:
    if stats["rejected"] or stats["repaired"]:
        bad = f"{stats['rejected']:,} skipped, {stats['repaired']:,} repaired"
        rows.insert(0, ("records", f"{stats['records']:,} read, {bad}"))
    if stats["reused_pieces"]:
        rows.append(("resumed", f"{stats['reused_pieces']:,} of {stats['pieces']:,} pieces reused"))
    rows.append(("files", listing(["manifest.json", *stats["files"]])))
    output = stats["output"]
    return Summary(
        f"{output} is already up to date." if stats["up_to_date"] else f"Prepared {output}.", rows
    )


def _artifact(stats: dict[str, Any], kind: str = "tokenizer") -> str:
    return _at(stats[kind], stats["commit"])


def of_verify(report: Report) -> Summary:
    stats = report.stats
    rows = []
    if "tokens" in stats:
        rows.append(("data", _amount(stats)))
        rows.append(("layout", f"{stats['layout']}, {stats['dtype']}"))
    if "format" in stats:
        files = count(stats["files"], f"{stats['format']} file")
        rows.append(("data", f"{count(stats['records'], 'record')} in {files}"))
    if "files_hashed" in stats:
        rows.append(("hashed", count(stats["files_hashed"], "file")))
    if "files_hashed" in stats or "rows_recomputed" in stats:
        rows.append(("recomputed", _recomputed(stats)))
    if "largest_error" in stats:
        worst = (
            f"{stats['largest_error']:.4f} at most, {stats['largest_mean_error']:.4f} on average"
        )
        rows.append(
            ("worst row", f"{worst} (limits {stats['max_error']} and {stats['mean_error']})")
        )
    if "checked" in stats:
        rows.append(("checked", ", ".join(stats["checked"])))
    return Summary(_verdict(report), rows)


def of_inspect(report: Report) -> Summary:
    stats, shown = report.stats, report.stats["document"]
    rows = [("tokenizer", stats["tokenizer"])] if stats["tokenizer"] else []
    for name, split in stats["splits"].items():
        rows.append((name, f"{_amount(split)}, {count(split['files'], 'file')}"))
        if lengths := split["lengths"]:
            figures = (
                f"{key} {lengths[key]:,.0f}" for key in ("min", "median", "mean", "p95", "max")
            )
            rows.append(("  lengths", ", ".join(figures)))
    if lengths := stats["splits"][shown["split"]]["lengths"]:
        bands = {
            f"{shown['split']} <= {b['up_to']:,}": b["documents"] for b in lengths["histogram"]
        }
        rows += _bars(bands)
    what = "The start" if shown["number"] is None else f"Document {shown['number']}"
    part = f"the first {len(shown['ids']):,} of " if len(shown["ids"]) < shown["tokens"] else ""
    content = " ".join(map(str, shown["ids"])) if shown["text"] is None else shown["text"]
    body = f"{what} of {shown['split']}, {part}{count(shown['tokens'], 'token')}:\n{content}"
    return Summary(f"{stats['path']}: {stats['layout']}, {stats['dtype']}", rows, body)


def _amount(figures: dict[str, Any]) -> str:
    tokens, documents = count(figures["tokens"], "token"), figures["documents"]
    return tokens if documents is None else f"{tokens} in {count(documents, 'document')}"


def _by_split(stats: dict[str, Any], figure: str) -> str:
    splits = [f"{name} {counts[figure]:,}" for name, counts in stats["splits"].items()]
    return f" ({', '.join(splits)})" if len(splits) > 1 else ""


def _proof(stats: dict[str, Any]) -> str:
    if stats["engine"] == stats["reference"]:
        return "not needed: the reference itself gave every id"
    if stats["prove"] == "all":
        return f"all of the text gave the same ids in {stats['reference']}"
    return (
        f"the probes and {percent(stats['compared_share'])} of the text, with each new character, "
        f"gave the same ids in {stats['reference']}"
    )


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
