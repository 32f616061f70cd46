"""What each command's figures say, in words."""

from tokenproof.core.report import Report
from tokenproof.core.wording import count, listing
from tokenproof.render.summaries import checks, datasets, documents, preparing
from tokenproof.render.summary import Summary

_BY_COMMAND = {
    "check_model": checks.of_check_model,
    "check_overlap": documents.of_check_overlap,
    "check_tokenizer": checks.of_check_tokenizer,
    "convert": preparing.of_convert,
    "diff": datasets.of_diff,
    "inspect": datasets.of_inspect,
    "patch_calibrate": datasets.of_patch_stats,
    "patch_stats": datasets.of_patch_stats,
    "patch_view": datasets.of_patch_view,
    "prepare_bert": preparing.of_prepare_bert,
    "prepare_chat": preparing.of_prepare_chat,
    "prepare_entropy": preparing.of_prepare_entropy,
    "prepare_tokens": preparing.of_prepare_tokens,
    "trace": documents.of_trace,
    "verify": datasets.of_verify,
    "written_files": preparing.of_written_files,
}


def summary_of(command: str, report: Report) -> Summary:
    """`command` is the name of the function that made the report."""
    stats = report.stats
    if waiting := stats.get("waiting_for"):
        rows = [
            ("tasks", f"{stats['pieces']:,}, of which {stats['reused_pieces']:,} were reused"),
            ("not yet done", f"{count(len(waiting), 'shard')}: {listing(waiting)}"),
        ]
        return Summary(f"Shard {stats['shard']} of {stats['output']} is done.", rows)
    return _BY_COMMAND[command](report)
