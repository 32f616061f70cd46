"""`ChatFormat`: a job's tokenizer, chat template and stop tokens, read from the model's files."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from tokenproof.base.arguments import bad_argument
from tokenproof.base.files import StrPath
from tokenproof.base.findings import Error, Where
from tokenproof.prepare.chat.markers import Markers
from tokenproof.prepare.chat.reference import PlainRule
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.tokenizer.json_tokenizer import JsonTokenizer, tokenizer_of
from tokenproof.tokenizer.templates import declared_templates, read_template, templates_in
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.tokenizer_file import FILENAME, ROLES, TokenizerFile, read_settings
from tokenproof.tokenizer.vocabulary import ids_in, named_id


@dataclass
class ChatFormat:
    file: TokenizerFile
    settings: ChatSettings

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatFormat, (self.file, self.settings)

    @property
    def tokenizer(self) -> Tokenizer:
        return tokenizer_of(self.file, parse_special=True)

    @cached_property
    def stops(self) -> dict[int, str]:
        added = {self.tokenizer.token_to_id(token): token for token in self.file.added_tokens()}
        return {n: added.get(n) or self.tokenizer.decode([n]) for n in self.settings.eot}

    @cached_property
    def markers(self) -> Markers:
        """The tokens that a message must not be able to forge."""
        special = {*self.file.added_tokens(special_only=True), *self.stops.values()}
        return Markers(t for t in self.file.added_tokens() if t in special and t.strip())

    @property
    def pad_id(self) -> int:
        token = self.settings.template_tokens.get("pad_token")
        found = None if token is None else self.tokenizer.token_to_id(token)
        return self.settings.eot[0] if found is None else found

    def rule(self, has_placeholders: bool) -> PlainRule:
        encode = self._ids_with_placeholders if has_placeholders else self.tokenizer.encode
        return PlainRule(encode, self.tokenizer.decode, self.stops)

    def _ids_with_placeholders(self, text: str) -> list[int]:
        tokenizer, real_ids = self._renamed
        ids = tokenizer.encode(self.markers.swapped(text))
        return [real_ids.get(number, number) for number in ids]

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[int, int]]:
        """The tokenizer with placeholders for its markers, and a map back to the real ids."""
        entries, names = self.file.section("added_tokens"), self.markers.placeholders
        first_free = self.tokenizer.size
        renamed = [
            entry | {"content": names[entry["content"]], "id": first_free + number}
            if entry["content"] in names
            else entry
            for number, entry in enumerate(entries)
        ]
        file = self.file.with_sections(added_tokens=renamed, post_processor=None)
        tokenizer = JsonTokenizer(file, parse_special=True)
        pairs = (
            (tokenizer.token_to_id(new["content"]), self.tokenizer.token_to_id(old["content"]))
            for new, old in zip(renamed, entries, strict=True)
        )
        return tokenizer, {new: old for new, old in pairs if new is not None and old is not None}


def with_model_settings(
    settings: ChatSettings, file: TokenizerFile, template: StrPath | None, eot: str | int | None
) -> ChatSettings:
    """Adds the template, its tokens and the stop ids. There may be no template, or no stop id."""
    if file.maker:
        hint = f"Pass the model's folder or hub name, which has a {FILENAME} and a chat template."
        cause = "A maker's own file has no chat template or special tokens in text."
        raise bad_argument(cause, hint)
    config = file.settings("special_tokens_map.json") | file.settings("tokenizer_config.json")
    templates = declared_templates(config, file.beside) if template is None else _given(template)
    if template is None and file.beside("chat_template.jinja"):
        path = file.beside("additional_chat_templates/tool_use.jinja")
        templates |= {"tool_use": read_template(path)} if path else {}
    tokens = _named_tokens(config, " ".join(templates.values()))

    tokenizer = tokenizer_of(file, parse_special=True)
    stops = [tokenizer.token_to_id(tokens["eos_token"])] if "eos_token" in tokens else []
    stops += _generation_stops(file)
    if eot is not None:
        stops.append(named_id(file, tokenizer, eot))
    known = (n for n in stops if n is not None and n < 2**32 and tokenizer.id_to_token(n))
    return msgspec.structs.replace(
        settings,
        template=templates.get("default", ""),
        tool_template=templates.get("tool_use"),
        template_tokens=tokens,
        eot=list(dict.fromkeys(known)),
    )


def served_stops(file: TokenizerFile, own: ChatSettings) -> set[int]:
    """The ids at which transformers' `generate` stops: its config's, or else `eos_token`."""
    return set(own.eot).intersection(_generation_stops(file) or own.eot)


def _generation_stops(file: TokenizerFile) -> list[int]:
    """As in transformers, the model's own config counts only if there is none for generation."""
    return ids_in(file.settings("generation_config.json") or file.settings("config.json"), "eos")


def _named_tokens(config: dict[str, Any], templates: str) -> dict[str, str]:
    """The usual named tokens, such as `bos_token`, and any others that a template mentions."""
    own = {key: value for key, value in config.items() if key.endswith("_token")}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(config.get(key), dict):
            own |= config[key]
    words = set(re.findall(r"\w+", templates))
    names = [*(f"{role}_token" for role in ROLES), *(name for name in own if name in words)]
    tokens = {}
    for name in names:
        token = own.get(name)
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str):
            tokens[name] = token
    return tokens


def _given(template: StrPath) -> dict[str, str]:
    if not (path := Path(template).expanduser()).exists():
        hint = "Name a file that holds the template."
        raise Error("input-missing", "There is no such template.", Where(str(path)[:200]), hint)
    if path.suffix == ".json":
        return templates_in(read_settings(path))
    # An editor may have added a byte order mark, which is not meant as part of the template.
    return {"default": read_template(path).removeprefix("\ufeff")}
