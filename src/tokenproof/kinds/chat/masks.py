"""`verify` on other tools' tokenized conversations: the faults that their masks are known for."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.core.findings import Damaged, Finding, Where
from tokenproof.core.hints import Hint
from tokenproof.core.wording import quoted
from tokenproof.dataset.layouts.columns import mask_fields, rows_of_table
from tokenproof.kinds.chat.turns import Reply, TurnMarks
from tokenproof.kinds.verification import TableFigures
from tokenproof.tables.columns import Records
from tokenproof.tables.files import TableFile, read_table
from tokenproof.tokenizer.tokenizer import Tokenizer

_MASK_IT = "Make the mask from the model's template, as `prepare chat` does."
# What each fault is, and the way out.
_FAULTS = {
    "labels-shifted": (
        "have labels that are already moved on by one token, which trainers do again",
        "Store the ids themselves as labels.",
    ),
    "labels-differ": ("have a label that is not its own id", "Store the ids themselves as labels."),
    "id-out-of-range": ("hold an id that the tokenizer lacks", "Check that this is its tokenizer."),
    "nothing-trained": (
        "have nothing to train",
        "Look for a prompt that fills the length limit, or a mask that missed the reply.",
    ),
    "padding-trained": ("train their padding", "Set the labels of padding to -100."),
    "double-bos": (
        "begin with BOS twice",
        "Encode the rendered text with add_special_tokens=False.",
    ),
    "bos-missing": (
        "lack the BOS token that the template puts first, and that a server will send",
        "Encode the whole text that the template renders.",
    ),
    "mask-off-by-one": ("have a mask that is off by one token", _MASK_IT),
    "mask-starts-late": ("leave the start of a reply untrained", _MASK_IT),
    "prompt-trained": ("train a user's turn or a role marker", _MASK_IT),
    "stop-not-trained": (
        "train a reply but not its stop token, so the model does not learn to stop",
        "If the stop token is also the pad token, mask padding by its place and not by its id.",
    ),
    "replies-cut": (
        "end inside a reply, all at the same length",
        "Raise the length limit, or leave such conversations out.",
    ),
}
_AROUND = 6
_MOST_CLASSES = 200


def check_masks(
    tables: list[TableFile],
    tokenizer: Tokenizer | None,
    eot: str | int | None,
    findings: list[Finding],
) -> TableFigures:
    check = _MaskCheck(TurnMarks.of(tokenizer.file, eot) if tokenizer and tokenizer.file else None)
    figures = TableFigures(format=tables[0].format, files=len(tables))
    for table in tables:
        first = 0
        try:
            for batch in read_table(*table):
                check.add(table.path, batch, first)
                first += batch.count
        except Damaged as damage:
            findings.append(damage.finding)
        figures.records += first
    findings += check.findings()
    figures.replies = check.replies
    figures.checked = ["structure"]
    if check.is_causal:
        figures.checked.append("labels")
    if check.replies:
        figures.checked.append("replies")
    return figures


class _MaskCheck:
    def __init__(self, marks: TurnMarks | None) -> None:
        self._marks = marks
        self._counts: Counter[str] = Counter()
        # For each fault, the first place and the ids around it.
        self._examples: dict[str, tuple[Where, list[int], list[bool]]] = {}
        # The sequences that end inside a trained reply, by their length.
        self._open_ends: Counter[int] = Counter()
        self._sequences = self._longest = self._labels = self._own_labels = self.replies = 0
        self._largest_label = 0
        self._ids_under_other_labels: Counter[int] = Counter()
        tokens = marks.chat.settings.template_tokens if marks else {}
        self._bos, self._pad = (
            marks.chat.tokenizer.token_to_id(tokens[key]) if marks and key in tokens else None
            for key in ("bos_token", "pad_token")
        )
        self._largest_id = marks.chat.tokenizer.largest_id() if marks else 2**32 - 1

    @property
    def is_causal(self) -> bool:
        """False for the labels of a masked language model, and for classes such as a tagger's."""
        if self._own_labels >= self._labels / 2:
            return True
        is_masked = max(self._ids_under_other_labels.values()) >= self._labels / 2
        return not is_masked and self._largest_label >= _MOST_CLASSES

    def add(self, path: Any, records: Records, first: int) -> None:
        rows, columns = rows_of_table(path, records, first), records.columns
        labels = columns["labels"].values if "labels" in mask_fields(records) else None
        attended = columns["attention_mask"].values != 0 if "attention_mask" in columns else None
        for source, (start, stop) in zip(
            rows.sources.tolist(), pairwise(rows.offsets), strict=True
        ):
            ids, mask = rows.ids[start:stop], rows.mask[start:stop]
            own = (None if each is None else each[start:stop] for each in (labels, attended))
            self._sequences += 1
            for code, place in dict(reversed([*self._faults(ids, mask, *own)])).items():
                self._counts[code] += 1
                around = slice(max(0, place - _AROUND), place + _AROUND)
                where = Where(str(path), record=source, position=place)
                self._examples.setdefault(
                    code, (where, ids[around].tolist(), mask[around].tolist())
                )

    def findings(self) -> Iterator[Finding]:
        if not self.is_causal:
            message = "The labels are not next tokens, so only the table's structure was checked."
            yield Finding("not-checked", "note", message)
            return
        counts, examples = self._counts, self._examples
        if open_ends := counts.pop("open-end", 0):
            is_cut = self._open_ends[self._longest] >= 0.9 * open_ends and counts["stops"]
            is_cut = is_cut or self._open_ends[self._longest] == open_ends > 1
            counts[code := "replies-cut" if is_cut else "stop-not-trained"] += open_ends
            examples.setdefault(code, examples["open-end"])
        for code, (what, hint) in _FAULTS.items():
            if counts[code]:
                where, ids, mask = examples[code]
                length = f" of {self._longest:,} tokens" * (code == "replies-cut")
                message = f"{counts[code]:,} of {self._sequences:,} sequences {what}{length}."
                yield Finding(code, "fault", message, where, None, self._shown(ids, mask), hint)
        if self._marks is None:
            message = "Without a tokenizer, the mask was not compared with the replies."
            hint = Hint("Pass {--tokenizer} with the model's own.")
            yield Finding("not-checked", "note", message, hint=hint)
        elif not self._marks.opening:
            message = "The tokenizer has no chat template, so the mask was not compared with one."
            yield Finding("not-checked", "warning", message, Where(self._marks.chat.file.name))
        elif not (self.replies or any(counts[code] for code in _FAULTS)):
            message = "No row has this model's marker of a reply, so no mask could be checked."
            hint = Hint("If the rows have another format on purpose, leave out {--tokenizer}.")
            yield Finding(
                "not-checked", "fault", message, Where(self._marks.chat.file.name), hint=hint
            )

    def _faults(
        self,
        ids: NDArray[Any],
        mask: NDArray[np.bool_],
        labels: NDArray[Any] | None,
        attended: NDArray[np.bool_] | None,
    ) -> Iterator[tuple[str, int]]:
        """Each with its place in the sequence."""
        if (outside := (ids < 0) | (ids > self._largest_id)).any():
            yield "id-out-of-range", int(outside.argmax())
            return
        if labels is not None:
            other = mask & (labels != ids)
            other_than_next = mask[:-1] & (labels[:-1] != ids[1:])
            self._labels += int(mask.sum())
            self._own_labels += int(mask.sum() - min(other.sum(), other_than_next.sum()))
            if other.any():
                self._largest_label = max(self._largest_label, int(labels.max()))
                self._ids_under_other_labels.update(ids[other].tolist())
                yield (
                    "labels-differ" if other_than_next.any() else "labels-shifted",
                    int(other.argmax()),
                )
                return
        is_real = self._without_padding(ids) if attended is None else attended
        if (padding := mask & ~is_real).any():
            yield "padding-trained", int(padding.argmax())
        first = int(is_real.argmax()) if len(ids) else 0
        ids, mask = ids[is_real], mask[is_real]
        self._longest = max(self._longest, len(ids))
        if not mask[1:].any():
            yield "nothing-trained", 0
        if ids[:2].tolist() == [self._bos] * 2:
            yield "double-bos", first
        if self._marks and self._marks.opening and (replies := self._marks.replies(ids)):
            self.replies += len(replies)
            if self._bos is not None and self._marks.first_id == self._bos != ids[0]:
                yield "bos-missing", first
            yield from ((code, first + n) for code, n in self._turn_faults(ids, mask, replies))

    def _without_padding(self, ids: NDArray[Any]) -> NDArray[np.bool_]:
        """Padding is a run of pad or stop tokens at either end. Two stop tokens may end a text."""
        stops = self._marks.stops if self._marks else []
        fillers = stops if self._pad is None else [*stops, self._pad]
        others = np.flatnonzero(~np.isin(ids, fillers))
        first, end = (int(others[0]), int(others[-1]) + 1) if len(others) else (0, 0)
        tail = ids[end:].tolist()
        closing = next((n for n, each in enumerate(tail) if each not in stops or n == 2), len(tail))
        closing = 1 if len(tail) > 2 and closing == 2 and tail[0] == tail[1] else closing
        places = np.arange(len(ids))
        return (places >= (first if first > 2 else 0)) & (places < end + closing)

    def _turn_faults(
        self, ids: NDArray[Any], mask: NDArray[np.bool_], replies: list[Reply]
    ) -> Iterator[tuple[str, int]]:
        assert self._marks
        decode, stray = self._marks.chat.tokenizer.decode, mask.copy()
        for marker, start, stop, end in replies:
            # Trainers differ on the white space beside a reply, and it does no harm.
            stray[marker + len(self._marks.opening) : end] = False
            for place in range(end, min(end + 3, len(ids))):
                if decode([int(ids[place])]).strip() and ids[place] not in self._marks.stops:
                    break
                stray[place] = False
            if not mask[start:end].any():
                continue
            if stop is None and end == len(ids):
                self._open_ends[len(ids)] += 1
                yield "open-end", end - 1
            elif stop is None:
                yield "stop-not-trained", end - 1
            elif not mask[stop]:
                is_early = mask[start - 1] and not mask[max(0, start - 2)]
                stray[start - 1] &= not is_early
                yield "mask-off-by-one" if is_early else "stop-not-trained", stop
            else:
                yield "stops", stop
            if late := self._untrained_start(ids[start:end], mask[start:end]):
                stray[end : end + late] = False
                yield "mask-off-by-one" if late == 1 else "mask-starts-late", start
        if stray.any():
            yield "prompt-trained", int(stray[1:].argmax()) + 1 if stray[1:].any() else 0

    def _untrained_start(self, reply: NDArray[Any], mask: NDArray[np.bool_]) -> int:
        """How many tokens of a reply come before its first trained one, unless that is right."""
        assert self._marks
        untrained = reply[: int(mask.argmax())].tolist()
        text = self._marks.chat.tokenizer.decode(untrained).strip()
        # A prompt may end with <think>, an empty block of reasoning, or a channel's header.
        is_prompt = not self._marks.added.isdisjoint(untrained) or text in self._marks.prompt_end
        return 0 if is_prompt else len(untrained)

    def _shown(self, ids: list[int], mask: list[bool]) -> str:
        """The tokens, with the trained ones in brackets."""
        name = self._marks.chat.tokenizer.id_to_token if self._marks else str
        tokens = (quoted(name(n) or str(n)) if 0 <= n <= self._largest_id else str(n) for n in ids)
        return " ".join(
            f"⟦{t}⟧" if is_trained else t for t, is_trained in zip(tokens, mask, strict=True)
        )
