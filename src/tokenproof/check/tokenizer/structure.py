"""What a tokenizer's own file says: its vocabulary, its merges and its stored settings."""

import re
from bisect import bisect_left
from collections.abc import Iterator

from tokenproof.base.findings import Finding
from tokenproof.base.wording import count, listing, quoted
from tokenproof.check.tokenizer.subject import Subject
from tokenproof.tokenizer.json_tokenizer import JsonTokenizer
from tokenproof.tokenizer.spelling import spelling
from tokenproof.tokenizer.tokenizer_file import merges_of

_PLACEHOLDER = re.compile(r"<.*>|\[.*\]|madeupword\d+|")
_MANY_UNBUILT = 10
_MOST_WORDS_TRIED = 200_000


def empty_vocabulary(subject: Subject) -> Finding | None:
    tokenizer = subject.tokenizer
    if len(tokenizer.vocabulary.keys() - set(tokenizer.added)) > 1:
        return None
    return subject.finding(
        "vocabulary-empty",
        "fault",
        "model",
        "The vocabulary holds only special tokens, so no text can be encoded.",
        actual=tokenizer.example("a"),
        hint="It was probably saved from a folder that lacked the vocabulary. Get a whole copy.",
    )


def shared_ids(subject: Subject, tokenizer: JsonTokenizer) -> Iterator[Finding]:
    model = tokenizer.file.model_setting("vocab")
    declared = {
        entry["content"]: entry["id"] for entry in tokenizer.file.section("added_tokens") or []
    }
    owners: dict[int, str] = {}
    for token, number in ((model if isinstance(model, dict) else {}) | declared).items():
        if (other := owners.setdefault(number, token)) != token:
            text = spelling(tokenizer, token) or token
            yield subject.finding(
                "id-shared",
                "fault",
                "model",
                f"{quoted(token)} and {quoted(other)} both have id {number}.",
                actual=tokenizer.example(text),
                hint="Give each token the id of its own embedding row.",
            )
            return
    for token, number in declared.items():
        if (given := tokenizer.vocabulary.get(token, number)) != number:
            yield subject.finding(
                "id-renumbered",
                "fault",
                "added_tokens",
                f"The file gives {quoted(token)} id {number}, but the library loads it as {given}.",
                expected={"text": token, "ids": [number], "tokens": [token]},
                actual=tokenizer.example(token),
                hint="Added ids must follow the vocabulary without a gap. Placeholders fill one.",
            )
            return


def unbuilt_tokens(subject: Subject, tokenizer: JsonTokenizer) -> Iterator[Finding]:
    model = tokenizer.file.section("model")
    if "merges" not in model:
        return
    prefix, suffix = (
        model.get(k) or "" for k in ("continuing_subword_prefix", "end_of_word_suffix")
    )
    merges = merges_of(model)
    built = {left + right.removeprefix(prefix) for left, right in merges} | set(tokenizer.added)
    unbuilt = [
        token
        for token in model["vocab"]
        if token not in built
        and len(token.removeprefix(prefix).removesuffix(suffix)) != 1
        and not re.fullmatch("<0x[0-9A-F]{2}>", token)
    ]
    lost = {
        token: text
        for token in unbuilt
        if not _PLACEHOLDER.fullmatch(token)
        and (text := spelling(tokenizer, token))
        and not (model.get("ignore_merges") and model["vocab"][token] in tokenizer.encode(text))
    }
    # No later merge uses a placeholder. So one unbuilt token that a merge needs proves that merges
    # are lost.
    needed = lost.keys() & {part for merge in merges for part in merge}
    if needed or len(lost) >= _MANY_UNBUILT:
        token = min(sorted(needed or lost), key=len)
        yield subject.finding(
            "merges-missing",
            "fault",
            "model",
            f"No merge builds {count(len(lost), 'token')}, such as {quoted(lost[token])}.",
            expected=tokenizer.example(lost[token], [model["vocab"][token]]),
            actual=tokenizer.example(lost[token]),
            hint="The list of merges is cut, or belongs to another vocabulary. Get a whole copy.",
        )
    elif unbuilt and not model.get("ignore_merges"):
        message = (
            f"No merge builds {listing(map(quoted, unbuilt), 5)}, as is usual for placeholders."
        )
        yield subject.finding("placeholder-tokens", "note", "model", message)


def _shortest_beyond(tokenizer: JsonTokenizer, limit: int) -> str:
    more = bisect_left(
        range(limit), limit + 1, key=lambda n: len(tokenizer.encode_in_template("a" + " a" * n))
    )
    return "a" + " a" * more


def stored_settings(subject: Subject, tokenizer: JsonTokenizer) -> Iterator[Finding]:
    """Truncation, padding and dropout, which every other check has switched off."""
    for setting, stored in tokenizer.file.switched_off.items():
        code = f"stored-{setting}"
        hint = f'Set "{setting}" to null in tokenizer.json.'
        if setting == "dropout":
            if stored:
                message = (
                    f"The file stores BPE dropout of {stored}, so its ids vary from call to call."
                )
                yield subject.finding(code, "fault", "model", message, hint=hint)
            continue
        as_stored = JsonTokenizer(
            tokenizer.file.with_sections(**{setting: stored}), name=subject.name
        )
        words = min(stored.get("max_length", 0), _MOST_WORDS_TRIED)
        text = _shortest_beyond(tokenizer, words)
        ids, changed = tokenizer.encode_in_template(text), as_stored.encode_in_template(text)
        effect = (
            f"{quoted(text, 12)} has {count(len(ids), 'id')}, and they get {len(changed):,}"
            if ids != changed
            else "a batch is padded to its longest text"
        )
        yield subject.finding(
            code,
            "fault",
            setting,
            f"The file stores {setting}, which applies to all who read it directly: {effect}.",
            expected=tokenizer.example(text, ids),
            actual=tokenizer.example(text, changed),
            hint=f"{hint} AutoTokenizer and `prepare tokens` ignore it.",
        )
