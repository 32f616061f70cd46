"""Whether a tokenizer fits its model: embedding rows, positions, and the ids of special roles."""

from collections.abc import Iterator

from tokenproof.base.findings import Finding
from tokenproof.base.wording import count, quoted
from tokenproof.check.tokenizer.subject import Subject
from tokenproof.tokenizer.pretrained import position_limit
from tokenproof.tokenizer.spelling import spelling
from tokenproof.tokenizer.tokenizer_file import ROLES
from tokenproof.tokenizer.vocabulary import ids_in

_UNSET_LENGTH = 10**12


def embedding_rows(subject: Subject) -> Iterator[Finding]:
    rows, tokenizer = subject.config.get("vocab_size"), subject.tokenizer
    if not isinstance(rows, int):
        return
    tokens = {number: token for token, number in subject.vocabulary.items()}
    uses = dict.fromkeys(tokenizer.wrapped("") or [], "around every text")
    for role in ("bos", "eos", "pad"):
        named = [*ids_in(subject.config, role), *ids_in(subject.generation, role)]
        for number in [subject.role_id(role), *named]:
            if number is not None:
                uses.setdefault(number, f"as the {role} token")
    beyond = sorted(number for number in tokens.keys() | uses.keys() if number >= rows)
    if not beyond:
        if spare := rows - 1 - max(tokens):
            message = f"The embedding table has {count(spare, 'spare row')}, which does no harm."
            yield subject.finding("spare-rows", "note", "vocab_size", message)
        return
    number = next((number for number in beyond if number in uses), beyond[0])
    token = tokens.get(number)
    text = token if token is None or token in tokenizer.added else spelling(tokenizer, token)
    what = f"Id {number}" if token is None else f"{quoted(token)} has id {number}, which"
    use = (
        f"It is used {uses[number]}." if number in uses else "Text that holds it breaks the model."
    )
    others = f" So it is with {count(len(beyond) - 1, 'other id')}." if len(beyond) > 1 else ""
    yield subject.finding(
        "id-out-of-range",
        "fault",
        "vocab_size",
        f"{what} has no row among the model's {rows:,}. {use}{others}",
        expected=f"an id below {rows}",
        actual={"text": text, "ids": [number], "tokens": [token]},
        hint="Resize the embeddings and vocab_size, or use a token that has a row.",
    )


def special_roles(subject: Subject) -> Iterator[Finding]:
    tokenizer = subject.tokenizer
    for role in ROLES:
        token = subject.role_token(role)
        if token and f"{role}_token" in subject.settings and token not in tokenizer.vocabulary:
            yield subject.finding(
                "special-token-unknown",
                "warning" if token in subject.vocabulary else "fault",
                f"{role}_token",
                f"The settings name {quoted(token)} as the {role} token, but the file lacks it.",
                actual=tokenizer.example(token),
                hint="Add it to tokenizer.json, or name a token that is there.",
            )
    for role in ("bos", "pad"):
        number, named = subject.role_id(role), ids_in(subject.config, role)
        if number is not None and named and number not in named:
            message = (
                f"The tokenizer's {role} token has id {number}, but config.json says {named[0]}."
            )
            yield subject.finding(
                "special-id-differs",
                "warning",
                f"{role}_token_id",
                message,
                expected=named,
                actual=[number],
                hint="Make both name the one that the model was trained with.",
            )
    yield from _template_ids(subject)
    absent = [role for role in ("bos", "eos", "pad") if not subject.role_token(role)]
    if absent and (subject.settings or subject.loaders):
        message = f"It declares no {' or '.join(absent)} token, as many healthy tokenizers do not."
        yield subject.finding("role-unset", "note", None, message)


def _template_ids(subject: Subject) -> Iterator[Finding]:
    """A post-processor holds its own copy of each id that it adds."""
    tokenizer = subject.tokenizer
    if tokenizer.file is None:
        return
    for stage in tokenizer.file.stages("post_processor"):
        pairs = [tuple(stage[key]) for key in ("cls", "sep") if key in stage]
        for entry in stage.get("special_tokens", {}).values():
            pairs += zip(entry["tokens"], entry["ids"], strict=False)
        for token, number in pairs:
            if (own := tokenizer.vocabulary.get(token)) != number:
                yield subject.finding(
                    "template-id-wrong",
                    "fault",
                    "post_processor",
                    f"The post-processor adds {quoted(token)} as id {number}, but "
                    + ("the vocabulary lacks it." if own is None else f"its id is {own}."),
                    expected=tokenizer.example(token),
                    actual=tokenizer.example("a", tokenizer.wrapped("a")),
                    hint="Correct the id in tokenizer.json's post_processor.",
                )


def length_limit(subject: Subject) -> Iterator[Finding]:
    if (positions := position_limit(subject.config)) is None:
        return
    limit = subject.settings.get("model_max_length")
    hint = f"Set model_max_length to {positions} in tokenizer_config.json."
    if not isinstance(limit, int | float) or limit > _UNSET_LENGTH:
        message = "No length limit is set, so truncation=True cuts nothing."
        yield subject.finding("length-limit-unset", "note", "model_max_length", message, hint=hint)
    elif limit > positions:
        yield subject.finding(
            "length-limit-too-high",
            "fault",
            "model_max_length",
            f"Truncation leaves {limit:,.0f} tokens, but the model has {positions:,} positions.",
            expected=positions,
            actual=limit,
            hint=hint,
        )


def stop_ids(subject: Subject, closer: int | None) -> Iterator[Finding]:
    """`closer` ends a reply in the chat template. Without one, the end token does."""
    eos = subject.role_id("eos")
    if (last := eos if closer is None else closer) is None:
        return
    by_generate, by_config = ids_in(subject.generation, "eos"), ids_in(subject.config, "eos")
    stops = by_generate or by_config or ([] if eos is None else [eos])
    if last in stops:
        return
    # Without a generation_config.json, servers also stop at the tokenizer's end token.
    is_named = closer is not None and not by_generate and closer == eos
    token = subject.tokenizer.tokens.get(last, "")
    yield subject.finding(
        "stop-token-missing",
        "warning" if is_named else "fault",
        "eos_token_id",
        f"A reply ends with {quoted(token)}, id {last}, but generate() does not stop there.",
        expected=subject.tokenizer.example(token, [last]),
        actual=stops,
        hint=f"Add {last} to eos_token_id in generation_config.json.",
    )


def pad_is_end(subject: Subject, closer: int | None) -> Iterator[Finding]:
    pad = subject.role_id("pad")
    pad = next(iter(ids_in(subject.config, "pad")), None) if pad is None else pad
    if pad is None or pad not in (closer, subject.role_id("eos")):
        return
    token = subject.tokenizer.tokens.get(pad, "")
    yield subject.finding(
        "pad-is-eos",
        "fault" if pad == closer else "note",
        "pad_token",
        f"{quoted(token)} both pads and ends a {'reply' if pad == closer else 'text'}. Training "
        "that masks labels by the pad id never learns to stop. Serving is not harmed.",
        actual=subject.tokenizer.example(token, [pad]),
        hint="Before training, choose another pad token, or mask by the attention mask.",
    )
