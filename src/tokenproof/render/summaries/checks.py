"""What `check tokenizer` and `check model` found."""

from collections import Counter
from typing import Any

from tokenproof.core.report import Report
from tokenproof.core.wording import count, listing
from tokenproof.render.summary import Summary, Table, pinned, verdict

_DENSITIES = ("tokens_per_word", "tokens_per_byte")


def of_check_tokenizer(report: Report) -> Summary:
    stats, models = report.stats, report.stats["models"]
    rows = [("your text", count(stats["documents"], "document"))] if stats["documents"] else []
    rows += [("ignored", listing(stats["ignored"]))] if stats["ignored"] else []
    tables = [_token_table(model) for model in models if "tokens" in model]
    tables += _density_tables(models)
    if "name" in stats:
        sides = [*stats["loaders"], pinned(stats["against"], stats["against_commit"])]
        probes = count(stats["probes"], "probe")
        rows[:0] = [
            (
                "tokenizer",
                f"{pinned(stats['name'], stats['commit'])}, {stats['vocabulary_size']:,} tokens",
            ),
            ("tried", f"{probes} in {stats['engine']}" if stats["engine"] else "no text"),
            ("compared with", listing(filter(None, sides)) or "nothing"),
        ]
        if report.ok and not stats["against"]:
            alone = "A wrong split, normalizer or end token shows only --against a reference."
            rows.append(("not shown", alone))
        return Summary(verdict(report), rows, tables=tables)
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
    tables.append(Table("Tokenizers", ("tokenizer", "commit", "verdict", "faults"), lines))
    return Summary(headline, rows, tables=tables, shows_notes=False)


def _density_tables(models: list[dict[str, Any]]) -> list[Table]:
    measured = {model["name"]: model.get("density") for model in models}
    for model in models:
        if model.get("against_density"):
            measured.setdefault(model["against"], model["against_density"])
    lines = [
        (name, f"{each['tokens']:,}", *(f"{each[key] or 0:.3f}" for key in _DENSITIES))
        for name, each in measured.items()
        if each
    ]
    header = ("tokenizer", "tokens", "per word", "per byte")
    return [Table("Tokens for your text", header, lines)] if lines else []


def _token_table(model: dict[str, Any]) -> Table:
    lines = [(str(t["id"]), repr(t["token"]), repr(t["text"])) for t in model["tokens"]]
    return Table(f"{model['name']}, token by token", ("id", "token", "decoded"), lines)


def of_check_model(report: Report) -> Summary:
    stats = report.stats
    shape = (
        f", {stats['heads']} heads, hidden size {stats['hidden_size']}" if stats["heads"] else ""
    )
    rows = [
        ("model", f"{pinned(stats['model'], stats['commit'])}: {stats['class']}{shape}"),
        (
            "tried",
            f"{count(stats['samples'], 'sample')} of {stats['source']}, in {stats['reference']}",
        ),
    ]
    rows += [("matched", text) for text in dict.fromkeys(map(_matched, stats["engines"])) if text]
    rows.append(("timed on", " x ".join(map(str, stats["timed_shape"]))))
    header = ("engine", "precision", "verdict", "error", "limit", "median", "p95", "speed-up")
    lines = [("PyTorch", "", "", "", "", *_times(stats["latency"]), "1.00")]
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
    return Summary(verdict(report), rows, tables=[Table("Engines", header, lines)])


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
