"""Warns if the tokens around each document are not those that the model or the trainer expects."""

from collections.abc import Iterator

from tokenproof.base.findings import Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.prepare.tokens.document_format import DocumentFormat
from tokenproof.tokenizer.tokenizer_file import TokenizerFile


def framing_findings(stored: DocumentFormat) -> Iterator[Finding]:
    if stored.file is None:
        return
    if stored.end_of_turn:
        delimiter = stored.token(stored.vocabulary.delimiter)
        message = (
            f"Documents end with {delimiter}, since the tokenizer's own end token, "
            f"{stored.end_of_turn}, ends a chat turn."
        )
        yield Finding("delimiter-ends-turn", "note", message, Where(stored.file.name))
    yield from _start_token(stored, stored.file)
    if stored.layout.name == "llmc" and stored.dtype.itemsize > 2:
        message = (
            "These shards hold uint32 ids. llm.c's Llama script in Python reads them, but its "
            "loader in C takes only uint16."
        )
        yield Finding("reader-unsuited", "warning", message)


def _start_token(stored: DocumentFormat, file: TokenizerFile) -> Iterator[Finding]:
    vocabulary, layout = stored.vocabulary, stored.layout.name
    wanted = file.settings("tokenizer_config.json").get("add_bos_token")
    if not vocabulary.prefix:
        if wanted is True and not stored.settings.no_bos:
            message = (
                "tokenizer_config.json sets add_bos_token, but the template in tokenizer.json "
                "adds none, so documents have no BOS."
            )
            hint = "If the model expects one, add it to the post_processor in tokenizer.json."
            yield Finding("bos-differs", "warning", message, Where(file.name), hint=hint)
        return
    start = stored.token(vocabulary.prefix[0])
    if wanted is False:
        cause, hint = "tokenizer_config.json sets add_bos_token to false", Hint("Pass {--no-bos}.")
    elif layout == "llmc" and vocabulary.delimiter is not None:
        cause = "it follows the delimiter, where llm.c's scripts write one token only"
        hint = Hint(
            "Pass {--eot none} for BOS alone, as they do, or {--no-bos} for the delimiter alone."
        )
    elif layout in ("megatron", "datatrove") and not vocabulary.suffix:
        cause = f"{layout}'s own tokenizing adds none by default"
        hint = Hint("To match it, pass {--no-bos}.")
    else:
        return
    message = f"Each document begins with {start}, but {cause}."
    yield Finding("bos-differs", "warning", message, Where(file.name), hint=hint)
