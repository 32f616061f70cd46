"""Whether chat data suits its model's embeddings, added tokens and template markers."""

import re

from tokenproof.base.findings import Error, Finding, Severity, Where
from tokenproof.base.wording import listing, quoted
from tokenproof.prepare.chat.chat_format import ChatFormat
from tokenproof.tokenizer.tokenizer_file import FILENAME, TokenizerFile

# What looks like a model's own marker, and not like a tag that text may hold.
_MARKER = re.compile(r"<[|｜][^<>\s]{1,60}>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")


def embedding_count(file: TokenizerFile) -> int | None:
    """The model's `vocab_size`, from the config.json beside the tokenizer, if there is one."""
    config = file.settings("config.json")
    inner = config.get("text_config")
    size = (inner if isinstance(inner, dict) else config).get("vocab_size")
    return size if isinstance(size, int) and size > 0 else None


def beyond_embeddings(file: TokenizerFile, largest_id: int, severity: Severity) -> list[Finding]:
    size = embedding_count(file)
    if size is None or largest_id < size:
        return []
    message = f"The data holds the id {largest_id:,}, but the model has only {size:,} embeddings."
    hint = "A token was added. Call the model's resize_token_embeddings before you train it."
    return [Finding("id-out-of-range", severity, message, Where(file.name), hint=hint)]


class TextWatch:
    """Looks at rendered text for tokens that the tokenizer would spell out."""

    def __init__(self, chat: ChatFormat) -> None:
        self._file = chat.file
        declared = chat.file.settings("tokenizer_config.json").get("added_tokens_decoder")
        entries = declared.values() if isinstance(declared, dict) else ()
        tokens = (each.get("content") for each in entries if isinstance(each, dict))
        has_id = chat.tokenizer.token_to_id
        self._unlisted = [t for t in tokens if isinstance(t, str) and t and has_id(t) is None]
        markers = dict.fromkeys(_MARKER.findall(chat.settings.template))
        self._split_markers = [marker for marker in markers if has_id(marker) is None]

    def require_listed_tokens(self, texts: list[str]) -> None:
        for token in self._unlisted:
            if any(token in text for text in texts):
                cause = (
                    f"Only tokenizer_config.json adds the token {quoted(token)}. A server gives it "
                    f"one id, but {FILENAME} would spell it out."
                )
                hint = "Load the tokenizer with AutoTokenizer, and save it with save_pretrained."
                raise Error("loader-differs", cause, Where(self._file.name), hint)

    def split_markers(self, texts: list[str]) -> list[str]:
        """The template's markers that are not tokens, and that occur in the first text."""
        return [marker for marker in self._split_markers if texts and marker in texts[0]]


def split_marker_finding(markers: list[str], is_own_template: bool) -> Finding:
    message = f"These markers of the template are no tokens, and are spelt out: {listing(markers)}."
    if is_own_template:  # The model was trained that way.
        return Finding("template-marker-split", "note", message)
    hint = "Use a template made for this tokenizer, or add them to it and resize the embeddings."
    return Finding("template-marker-split", "warning", message, hint=hint)
