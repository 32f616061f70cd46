"""Where what we store differs from what the model or the layout's own tool expects."""

import re
from collections.abc import Iterator

from tokenproof.core.report import Finding, Where
from tokenproof.encoders.tokenizer_file import TokenizerFile
from tokenproof.encoders.vocabulary import added_tokens, declared_token
from tokenproof.recipes.tokens.document_format import DocumentFormat

_END_OF_TURN = re.compile(r"<\|(eot_id|eot|im_end|end|return|END_OF_TURN_TOKEN)\|>|<end_of_turn>")
_END_OF_TEXT = ("<|end_of_text|>", "<|endoftext|>", "<eos>", "</s>", "<EOS_TOKEN>")


def habit_findings(stored: DocumentFormat, has_val: bool, is_eot_given: bool) -> Iterator[Finding]:
    if has_val and stored.layout.name == "datatrove":
        message = "datatrove's folder reader takes every .ds file, so it would train on val too."
        hint = 'Give DatatroveFolderDataset filename_pattern="train*.ds".'
        yield Finding("val-beside-train", "warning", message, hint=hint)
    if stored.file is None:
        return
    if not is_eot_given:
        yield from _end_of_turn(stored, stored.file)
    yield from _start_token(stored, stored.file)


def _end_of_turn(stored: DocumentFormat, file: TokenizerFile) -> Iterator[Finding]:
    token, special = (
        stored.token(stored.vocabulary.delimiter),
        added_tokens(file, special_only=True),
    )
    better = next((each for each in _END_OF_TEXT if each in special), None)
    if token and better and _END_OF_TURN.fullmatch(token):
        # Where the tokenizer has given that token another role, it is less surely the right one.
        is_free = better != declared_token(file, "unk_token")
        yield Finding(
            "delimiter-ends-turn",
            "warning" if is_free else "note",
            f"The delimiter is {token}, which ends a chat turn. Between documents, this family of "
            f"models usually has {better}.",
            Where(file.name),
            hint=f"Pass --eot '{better}', or keep this one with --eot '{token}'.",
        )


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
        cause, hint = "tokenizer_config.json sets add_bos_token to false", "Pass --no-bos."
    elif layout == "llmc" and vocabulary.delimiter is not None:
        cause = "it follows the delimiter, where llm.c's scripts write one token only"
        hint = "Pass --eot none for BOS alone, as they do, or --no-bos for the delimiter alone."
    elif layout in ("megatron", "datatrove") and not vocabulary.suffix:
        cause, hint = (
            f"{layout}'s own tokenizing adds none by default",
            "To match it, pass --no-bos.",
        )
    else:
        return
    message = f"Each document begins with {start}, but {cause}."
    yield Finding("bos-differs", "warning", message, Where(file.name), hint=hint)
