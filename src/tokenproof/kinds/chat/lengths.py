"""What --max-length does to a conversation's sequences."""

from tokenproof.core.hints import Hint
from tokenproof.kinds.chat.reference import Sequence
from tokenproof.kinds.chat.settings import ChatSettings
from tokenproof.records.batch import BadRecord


def within_limit(sequences: list[Sequence], settings: ChatSettings) -> tuple[list[Sequence], int]:
    """Those that are stored, and how many replies lost their stop token. Raises BadRecord."""
    limit = settings.max_length
    if limit is None or (longest := max(len(each.ids) for each in sequences)) <= limit:
        return sequences, 0
    cause = Hint("A sequence has {:,} tokens, and {--max-length} is {:,}.", longest, limit)
    if settings.too_long != "truncate":
        remedy = Hint("pass a larger {--max-length} or {--too-long truncate}")
        raise BadRecord("too-long", cause, remedy=remedy, is_allowed=settings.too_long == "skip")
    cut = [_truncated(each, limit) for each in sequences]
    if not (kept := [each for each in cut if each.replies]):
        cause += " The prompt alone is that long, so nothing would be trained."
        raise BadRecord(
            "too-long", cause, remedy=Hint("pass a larger {--max-length}"), is_allowed=True
        )
    return kept, sum(end > limit for each in sequences for _, end in each.replies)


def _truncated(sequence: Sequence, limit: int) -> Sequence:
    replies = [(start, min(end, limit)) for start, end in sequence.replies if start < limit]
    return sequence._replace(ids=sequence.ids[:limit], replies=replies)
