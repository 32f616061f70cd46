"""Counting records and documents in input order, and stopping at bad records and doubts."""

import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import msgspec

from tokenproof.base.arguments import idle_flag
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint, capitalized, joined_hints, options_in
from tokenproof.base.wording import count
from tokenproof.inputs.ambiguities import BAD_EXAMPLE, BINARY, SEPARATOR_UNUSED, ignoring
from tokenproof.inputs.batch import Rejection, Tally
from tokenproof.inputs.chunks import Tallied
from tokenproof.inputs.formats import format_by_name
from tokenproof.inputs.input import Input
from tokenproof.inputs.reader import Reader

Counted = TypeVar("Counted", bound=Tallied)

_HELD_IN_MEMORY_BYTES = 16_000_000
_REPAIR = Hint("pass {--on-error repair} to put U+FFFD there")
_SKIP = Hint("pass {--on-error skip} to go on without it")
# Skipping these would drop a whole class of records, and not a few broken ones.
_ABOUT_THE_DATASET = (BAD_EXAMPLE, "field-unknown")
# How to fix each kind of bad record, other than by skipping it.
_REMEDIES = {
    "bad-utf8": ["save the file as UTF-8", Hint("name its encoding with {--encoding}"), _REPAIR],
    "lone-surrogate": ["mend the record", _REPAIR],
    "missing-field": ["add the field", Hint("choose another with {--text-field}")],
    "not-a-record": ['write each record as {"text": "..."}'],
    "bad-csv": [
        "put cells that hold a separator, a quote or a line break in quotes",
        Hint("pass {--input-format tsv-unquoted} if quotes are ordinary text"),
    ],
}


@dataclass
class Account:
    """For one input. Always: records = documents + rejected + left_out.

    A repaired record is a document. `in_val` counts those left out for being validation data.
    """

    records: int = 0
    documents: int = 0
    rejected: int = 0
    repaired: int = 0
    left_out: int = 0
    in_val: int = 0
    lines: int = 0
    size: int = 0
    first_digest: int = 0


class Ledger:
    """Takes every block's tally in order. `on_rejection` gets each line of rejected.jsonl."""

    def __init__(
        self,
        inputs: list[Input],
        reader: Reader,
        on_rejection: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        self.accounts = [Account() for _ in inputs]
        self.total = Account()
        # Whether the long document that the last fragment belongs to is being left out.
        self._is_dropping = False
        self._inputs = inputs
        self._options, self._on_error = reader.options, reader.options.on_error
        self._settled = reader.settled
        self._forms: set[str] = set()
        self._missing_flags = reader.missing_flags
        self._on_rejection = on_rejection
        self._first_rejection: Finding | None = None
        self._long_document_is_bad = False
        self._findings: dict[str, Finding] = {}
        self._files_with: dict[str, set[int]] = {}

    def accepted(self, items: Iterable[Counted]) -> Iterator[Counted]:
        """Add each item, and pass on those whose records belong in the output."""
        return without_skipped_documents(map(self.add, items), self._on_error)

    def add(self, item: Counted) -> Counted:
        """Raises, with the file and the line, if the item ends the job."""
        item.first_record = self.total.records
        for number, tally in item.tallies:
            self._add_tally(number, tally)
        if item.failure:
            number, failure = item.failure
            line = None if failure.line is None else self.accounts[number].lines + failure.line
            record = (
                None if failure.record is None else self.accounts[number].records + failure.record
            )
            where = Where(self._inputs[number].name, line, record)
            raise self._refusal(number, failure.code, failure.cause, where, failure.hint)
        return item

    def _add_tally(self, number: int, tally: Tally) -> None:
        self._require_no_doubt(number, tally)
        if tally.fragment in (None, "first"):
            self._is_dropping = self._long_document_is_bad = False
        if tally.records or tally.lines:
            self._forms.add("table" if self._inputs[number].records is not None else tally.form)
        for rejection in tally.rejections:
            if not self._long_document_is_bad:
                self._reject(number, rejection)
            if tally.fragment:
                self._long_document_is_bad = True
                self._is_dropping = not rejection.repaired
        for account in (self.accounts[number], self.total):
            account.lines += tally.lines
            account.size += tally.size
            account.left_out += len(tally.left_out)
            account.in_val += tally.in_val
            account.first_digest = account.first_digest or tally.first_digest
            if tally.fragment is None:
                account.records += tally.records
                account.documents += tally.documents
            elif tally.fragment == "last":
                account.records += 1
                account.documents += not self._is_dropping
        for finding in tally.findings:
            if finding.severity == "fault":  # A doubt that an option has settled.
                continue
            self._files_with.setdefault(finding.code, set()).add(number)
            if finding.code not in self._findings:
                where = Where(self._inputs[number].name)
                self._findings[finding.code] = msgspec.structs.replace(finding, where=where)

    def _require_no_doubt(self, number: int, tally: Tally) -> None:
        file = self._inputs[number]
        for doubt in tally.findings:
            # A program in a source tree may hold a control character, or quote a separator.
            is_program = file.is_text and format_by_name(file.name) != "text"
            is_settled = doubt.code in self._settled or (
                is_program and doubt.code in (BINARY, SEPARATOR_UNUSED)
            )
            if doubt.severity == "fault" and not is_settled:
                line = doubt.where.line if doubt.where else None
                where = Where(file.name, line and self.accounts[number].lines + line)
                raise self._refusal(number, doubt.code, doubt.message, where, doubt.hint)

    def _refusal(self, number: int, code: str, cause: str, where: Where, hint: str | None) -> Error:
        """Make the error. If a folder's file fails at its very start, also suggest ignoring it."""
        file = self._inputs[number]
        is_at_start = not self.accounts[number].records and (where.line or 1) == 1
        if file.folder and is_at_start and "--include" not in self._missing_flags:
            hint = Hint(
                "{} If it is no data, pass {}, or choose files with {--include}.",
                hint,
                ignoring(file),
            )
        return Error(code, cause, where, hint)

    def require_no_repeats(self) -> None:
        """Raise if two files of a folder hold the same documents, as in CSV and Parquet."""
        first_with: dict[object, Input] = {}
        for file, own in zip(self._inputs, self.accounts, strict=True):
            if file.folder and not file.is_chosen and own.documents > 1 and own.size:
                key = file.folder, own.documents, own.size, own.first_digest
                if (first := first_with.setdefault(key, file)) is not file:
                    cause = f"This file seems to hold the same documents as {first.name}."
                    hint = Hint(
                        "Leave one out, as {} does. To read both, pass {--include '*'}.",
                        ignoring(file),
                    )
                    raise Error("input-repeated", cause, Where(file.name), hint)

    def require_documents(self) -> None:
        for split in dict.fromkeys(each.split for each in self._inputs):
            self._require_documents_in(
                [n for n, each in enumerate(self._inputs) if each.split == split]
            )

    def _require_documents_in(self, ours: list[int]) -> None:
        # An empty file counts as an empty document, but only empty files is surely a mistake.
        if any(self.accounts[n].documents and self._inputs[n].size != 0 for n in ours):
            return
        where = Where(self._inputs[ours[0]].name) if len(ours) == 1 else None
        if any(self.accounts[n].left_out for n in ours):
            is_val = any(self.accounts[n].in_val for n in ours)
            cause = "is validation data too" if is_val else "fails a condition"
            hint = "Check the validation inputs." if is_val else Hint("Check {--where}.")
            raise Error(
                "no-documents", f"There are no documents: every record {cause}.", where, hint
            )
        if any(self.accounts[n].rejected for n in ours):
            message = f"There are no documents: every record is bad. {self._first_rejection}"
            raise Error("no-documents", message, where)
        hint = "Check that the right files were named, and that they are not empty."
        raise Error("no-documents", "There are no documents in the input.", where, hint)

    def findings(self) -> list[Finding]:
        found = []
        for code, finding in self._findings.items():
            if others := len(self._files_with[code]) - 1:
                message = f"{finding.message} The same holds in {count(others, 'other file')}."
                finding = msgspec.structs.replace(finding, message=message)
            found.append(finding)
        if first := self._first_rejection:
            actions = Counter(skipped=self.total.rejected, repaired=self.total.repaired)
            done = " and ".join(
                f"{action} {count(n, 'record')}" for action, n in (+actions).items()
            )
            message = f"{done.capitalize()}. The first is here: {first.message}"
            hint = "Each is listed in rejected.jsonl."
            found.append(Finding("records-rejected", "warning", message, first.where, hint=hint))
        if self.total.in_val:
            copies = count(self.total.in_val, "document")
            message = f"Left {copies} out of training, since the validation inputs have them too."
            found.append(Finding("splits-separated", "note", message))
        return found + list(self._idle_flags())

    def _idle_flags(self) -> Iterator[Finding]:
        options, forms = self._options, self._forms
        has_plain, has_text = bool(forms & {"plain", "separated"}), bool(forms - {"table"})
        only_plain = "it cuts only plain text, and each record is a document"
        if options.documents != "file" and not has_plain:
            yield idle_flag("--documents", only_plain)
        if options.separator is not None and "separated" not in forms:
            absent = f"{options.separator!r} occurs in no input"
            yield idle_flag("--separator", absent if has_plain else only_plain)
        if options.text_field is not None and not forms & {"fields", "table"}:
            yield idle_flag("--text-field", "every input was read as plain text")
        for flag, value in (
            ("--encoding", options.encoding),
            ("--input-format", options.input_format),
        ):
            if value is not None and not has_text:
                yield idle_flag(flag, "no input is a text file")

    def _hint(self, rejection: Rejection) -> str:
        own = [rejection.remedy] if rejection.remedy else _REMEDIES.get(rejection.code)
        remedies = list(own or ["mend the record"])
        if rejection.code not in _ABOUT_THE_DATASET:
            remedies.append(_SKIP)
        possible = [
            remedy
            for remedy in remedies
            if not any(option.flag in self._missing_flags for option in options_in(remedy))
        ]
        *first, last = possible
        return capitalized(joined_hints(", ", [*first, "or " + last] if first else [last]) + ".")

    def _reject(self, number: int, rejection: Rejection) -> None:
        account, name = self.accounts[number], self._inputs[number].name
        line = None if rejection.line is None else account.lines + rejection.line
        record = account.records + rejection.record
        where = Where(name, line, record if line is None else None)
        is_verdict = rejection.code == BAD_EXAMPLE and BAD_EXAMPLE not in self._settled
        if is_verdict or (self._on_error == "fail" and not rejection.is_allowed):
            raise self._refusal(
                number, rejection.code, rejection.cause, where, self._hint(rejection)
            )
        if self._first_rejection is None:
            hint = rejection.remedy and Hint("To keep it, {}.", rejection.remedy)
            self._first_rejection = Finding(
                rejection.code, "warning", rejection.cause, where, hint=hint
            )
        for counts in (account, self.total):
            counts.repaired += rejection.repaired
            counts.rejected += not rejection.repaired
        entry = {
            "file": name,
            "line": line,
            "record": record,
            "action": "repaired" if rejection.repaired else "skipped",
            "code": rejection.code,
            "cause": rejection.cause,
            "excerpt": rejection.excerpt,
        }
        self._on_rejection(msgspec.json.encode(entry, enc_hook=str) + b"\n")


def without_skipped_documents(items: Iterable[Counted], on_error: str) -> Iterator[Counted]:
    """Under `skip`, one bad fragment of a long document takes all its other fragments with it."""
    items = iter(items)
    for item in items:
        if on_error != "skip" or item.fragment is None:
            yield item
            continue
        # The document may be larger than memory. Only this process can reach the nameless file.
        with tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY_BYTES) as held:
            fragments, is_bad = 0, False
            for fragment in chain([item], items):
                pickle.dump(fragment, held)
                fragments, is_bad = fragments + 1, is_bad or fragment.has_bad_record
                if fragment.fragment == "last":
                    break
            held.seek(0)
            for _ in range(0 if is_bad else fragments):
                yield pickle.load(held)
