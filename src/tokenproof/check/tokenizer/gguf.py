"""What the header of a GGUF file shows, alone and beside the tokenizer that it was made from."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest

from tokenproof.base.findings import Finding, Severity, Where
from tokenproof.base.wording import count, listing, quoted
from tokenproof.check.tokenizer.chat import Chat
from tokenproof.check.tokenizer.subject import Subject
from tokenproof.tokenizer.gguf_settings import compare_settings
from tokenproof.tokenizer.llama_cpp import INSTALL, Failed, FromGguf
from tokenproof.tokenizer.shrink import shrink
from tokenproof.tokenizer.spelling import WORD_MARK
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.tokenizer_file import merges_of

_CONVERT = "Convert the model again from its own tokenizer, with the newest llama.cpp."
# For other models, the converter respells the vocabulary.
_KEPT_AS_THEY_ARE = ("gpt2", "llama")
# Something in brackets of any kind, such as <|im_end|> or [TOOL_CALLS].
_MARKER = re.compile(r"[^\w\s].*\w.*[^\w\s]", re.DOTALL)
# The converter makes control tokens of these, whatever the tokenizer says.
_MADE_CONTROL = re.compile(r"<[|｜].*[|｜]>|<(pad|mask|2mass|unused\d*)>|\[@BOS@\]")


class GgufChecks:
    """`reference` is what --against named."""

    def __init__(self, subject: Subject, gguf: FromGguf, reference: Subject | None) -> None:
        self._subject, self._gguf, self._reference = subject, gguf, reference
        self._header = gguf.header

    def on_header(self) -> Iterator[Finding]:
        """These need no llama.cpp."""
        if self._gguf.is_byte_level and self._header.pre in (None, "", "default"):
            message = (
                "The file does not say how to split text into words, so llama.cpp uses a default "
                "that suits few models."
            )
            yield self._finding("split-pattern-missing", "pre", message)
        yield from self._ids_in_range()
        yield from self._hidden_words()
        yield from self._ordinary_stops()
        if reference := self._reference:
            if self._header.model in _KEPT_AS_THEY_ARE:
                yield from self._vocabulary(reference.tokenizer)
                yield from self._merges(reference.tokenizer)
            yield from self._token_types(reference.tokenizer)
            yield from self._settings(reference)
            for wrong in compare_settings(self._header.settings, reference.config)[1]:
                yield wrong.finding(Where(self._subject.name), _CONVERT)
        if not self._gguf.program:
            if reference:
                yield from self._bos(reference.tokenizer)
            message = (
                "llama.cpp is not installed, so only the file's header was checked. No text was "
                "encoded: faults in splitting, in the chat template and in stopping cannot show."
            )
            yield self._subject.finding("llama-cpp-missing", "fault", None, message, hint=INSTALL)

    def on_chat(self) -> Iterator[Finding]:
        if not self._subject.templates:
            return
        chat = Chat(self._subject, None)
        yield from chat.findings()
        closer, stops = chat.closer(), self._gguf.stop_ids()
        if closer is not None and closer not in stops:
            token = quoted(self._gguf.tokens[closer])
            message = f"A reply ends with {token}, id {closer}, but llama.cpp does not stop there."
            hint = f"Set tokenizer.ggml.eos_token_id to {closer}."
            yield self._finding("stop-token-missing", "eos_token_id", message, hint=hint)

    def failure(self, failed: Failed) -> Finding:
        """Report a crash of llama.cpp with the shortest text that causes it, unless all do."""

        def stops(text: str) -> bool:
            with suppress(Failed):
                self._gguf.encode(text)
                return False
            return True

        message = failed.finding.message
        if not stops(""):
            message += f" It cannot encode {quoted(shrink(failed.text, stops, is_slow=True))}."
        message += " The checks on text ended there."
        hint = failed.finding.hint
        return self._subject.finding("llama-cpp-failed", "fault", None, message, hint=hint)

    def _ids_in_range(self) -> Iterator[Finding]:
        header, size = self._header, len(self._header.tokens)
        for key in ("bos_token_id", "eos_token_id", "padding_token_id"):
            if (number := getattr(header, key)) is not None and number >= size:
                message = f"{key} is {number}, but there are only {size:,} tokens."
                yield self._finding("id-out-of-range", key, message)
        if header.embedding_rows is not None and size > header.embedding_rows:
            message = f"There are {size:,} tokens, but {header.embedding_rows:,} embedding rows."
            yield self._finding("id-out-of-range", "tokens", message)

    def _hidden_words(self) -> Iterator[Finding]:
        """llama.cpp prints no control token, so one that is text vanishes from every reply."""
        ends = {self._subject.role_token(role) for role in ("bos", "eos")}
        control = [token for token in self._gguf.special if token not in ends]
        words = [token for token in control if not _MARKER.fullmatch(token)]
        if self._reference:
            theirs = self._reference.tokenizer
            printed = set(theirs.added) - set(theirs.special)
            words = [token for token in words if token not in theirs.special]
            words += [t for t in control if t in printed and not _MADE_CONTROL.fullmatch(t)]
        if words:
            shown = listing(map(quoted, dict.fromkeys(words)))
            message = f"These are marked as control tokens, which llama.cpp never prints: {shown}."
            yield self._finding("token-type-wrong", "token_type", message)

    def _ordinary_stops(self) -> Iterator[Finding]:
        for key in ("eos_token_id", "eot_token_id", "eom_token_id"):
            token = self._gguf.tokens.get(number := getattr(self._header, key))
            if token is not None and token not in self._gguf.added and not _MARKER.fullmatch(token):
                text = quoted(self._gguf.decode([number]))
                message = (
                    f"llama.cpp ends every reply at {text}, id {number}, which is ordinary text."
                )
                yield self._finding("special-id-differs", key, message)

    def _vocabulary(self, reference: Tokenizer) -> Iterator[Finding]:
        """The converter fills spare rows with placeholders, and writes some marks as spaces."""
        ours = dict(enumerate(self._header.tokens))
        wrong = [
            number
            for number, token in sorted(reference.tokens.items())
            if ours.get(number) not in (token, token.replace(WORD_MARK, " "))
        ]
        if wrong:
            theirs, own = reference.tokens[wrong[0]], ours.get(wrong[0])
            message = (
                f"Id {wrong[0]} is {quoted(theirs)} in the reference, and "
                f"{'missing' if own is None else quoted(own)} here. In all, that is so for "
                f"{count(len(wrong), 'id')}."
            )
            yield self._finding("vocabulary-differs", "tokens", message)

    def _merges(self, reference: Tokenizer) -> Iterator[Finding]:
        if not (self._gguf.is_byte_level and reference.file):
            return
        theirs = list(map(" ".join, merges_of(reference.file.section("model"))))
        pairs = zip_longest(theirs, self._header.merges, fillvalue="")
        if not (first := next(((n, p) for n, p in enumerate(pairs) if p[0] != p[1]), None)):
            return
        rank, (expected, actual) = first
        message = f"Merge {rank} is {quoted(expected)} in the reference, and {quoted(actual)} here."
        # Converters list different merges for the same vocabulary, which may give the same ids.
        built = {merge.replace(" ", "") for merge in self._header.merges}
        lost = [token for merge in theirs if (token := merge.replace(" ", "")) not in built]
        message += f" No merge here builds {quoted(lost[0])}." if lost else ""
        yield self._finding("merges-differ", "merges", message, "fault" if lost else "warning")

    def _token_types(self, reference: Tokenizer) -> Iterator[Finding]:
        whole = {self._gguf.vocabulary[token] for token in self._gguf.added}
        ids = {reference.vocabulary.get(token, -1): token for token in reference.added}
        plain = [quoted(t) for n, t in ids.items() if n in self._gguf.tokens and n not in whole]
        if plain:
            message = (
                f"The reference matches {listing(plain)} whole, but the file marks "
                f"{'it' if len(plain) == 1 else 'them'} as ordinary, to be cut up like any text."
            )
            yield self._finding("token-type-wrong", "token_type", message)

    def _settings(self, reference: Subject) -> Iterator[Finding]:
        for role in ("bos", "eos"):
            ours, theirs = self._subject.role_token(role), reference.role_token(role)
            if ours and theirs and ours != theirs:
                message = (
                    f"The {role} token is {quoted(ours)}, and the reference's {quoted(theirs)}."
                )
                is_unknown_end = role == "eos" and not self._stops_at(reference.role_id(role))
                # A chat model ends its replies with the template's token, which has its own check.
                is_fault = is_unknown_end and not self._subject.templates
                key = f"{role}_token_id"
                yield self._finding(
                    "special-id-differs", key, message, "fault" if is_fault else "warning"
                )
        if theirs := reference.templates.get("default", "").strip():
            ours = (self._header.chat_template or "").strip()
            if ours != theirs:
                severity: Severity = "fault"
                if not ours:
                    message = "The reference has a chat template, and this file has none."
                elif Chat(self._subject, None).renderings != Chat(reference, None).renderings:
                    message = "The chat template renders a conversation unlike the reference's."
                else:
                    message = "The chat template is not the reference's, but agrees on all probes."
                    severity = "warning"
                yield self._subject.finding(
                    "template-differs", severity, "chat_template", message, hint=_CONVERT
                )

    def _stops_at(self, number: int | None) -> bool:
        if number in (self._header.eot_token_id, self._header.eom_token_id):
            return True
        with suppress(Failed):
            return bool(self._gguf.program) and number in self._gguf.stop_ids()
        return False

    def _bos(self, reference: Tokenizer) -> Iterator[Finding]:
        """With llama.cpp, what it really puts around a text is compared instead."""
        adds, ids = self._header.add_bos_token, reference.wrapped("a")
        if adds is not None and ids and adds != (ids[0] != reference.encode("a")[0]):
            message = f"Only {'this file' if adds else 'the reference'} puts BOS before a text."
            yield self._finding("wrapping-differs", "add_bos_token", message)

    def _finding(
        self, code: str, key: str, message: str, severity: Severity = "fault", hint: str = _CONVERT
    ) -> Finding:
        return self._subject.finding(code, severity, f"tokenizer.ggml.{key}", message, hint=hint)
