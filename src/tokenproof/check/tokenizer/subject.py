"""Everything that is known about the tokenizer under test."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenproof.base.findings import Error, Finding, Severity, Where
from tokenproof.base.wording import listing
from tokenproof.tokenizer.hub import Home
from tokenproof.tokenizer.llama_cpp import FromGguf
from tokenproof.tokenizer.opening import Opened
from tokenproof.tokenizer.templates import declared_templates
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.tokenizer_file import read_settings
from tokenproof.tokenizer.transformers_tokenizer import FromTransformers, load_with

_LOADERS = ("AutoTokenizer", "AutoProcessor")


@dataclass
class Subject:
    """`loaders` are the distinct tokenizers that transformers makes of the same files."""

    name: str
    tokenizer: Tokenizer
    loaders: list[FromTransformers]
    # tokenizer_config.json, config.json (its text part) and generation_config.json.
    settings: dict[str, Any]
    config: dict[str, Any]
    generation: dict[str, Any]
    templates: dict[str, str]

    def finding(
        self, code: str, severity: Severity, stage: str | None, message: str, **more: Any
    ) -> Finding:
        return Finding(code, severity, message, Where(self.name, field=stage), **more)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """With the tokens that a loader adds because the settings name them."""
        merged = dict(self.tokenizer.vocabulary)
        for loader in self.loaders:
            merged |= {
                t: n for t, n in loader.tokenizer.get_added_vocab().items() if t not in merged
            }
        return merged

    def role_token(self, role: str) -> str | None:
        key = f"{role}_token"
        token = self.settings.get(key)
        if key not in self.settings and self.loaders:
            token = getattr(self.loaders[0].tokenizer, key, None)
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) and token else None

    def role_id(self, role: str) -> int | None:
        token = self.role_token(role)
        return None if token is None else self.vocabulary.get(token)


def declared(name: str, opened: Opened) -> Subject:
    """The tokenizer with what its files say about it, and no loaders yet."""
    if isinstance(tokenizer := opened.tokenizer, FromGguf):
        header = tokenizer.header
        ids = {"bos": header.bos_token_id, "eos": header.eos_token_id}
        named = {
            f"{role}_token": tokenizer.tokens.get(n) for role, n in ids.items() if n is not None
        }
        templates = {"default": header.chat_template} if header.chat_template else {}
        return Subject(name, tokenizer, [], named, {}, {}, templates)
    home = opened.home
    config = read_settings(home.path("config.json"))
    settings = read_settings(home.path("special_tokens_map.json")) | read_settings(
        home.path("tokenizer_config.json")
    )
    if opened.loaded and not _has_settings(home):
        names = ("model_max_length", "chat_template")
        settings = {key: getattr(opened.loaded.tokenizer, key, None) for key in names}
    inner = config.get("text_config")
    config |= inner if isinstance(inner, dict) else {}
    generation = read_settings(home.path("generation_config.json"))
    templates = declared_templates(settings, home.path)
    return Subject(name, tokenizer, [], settings, config, generation, templates)


def describe(
    name: str, opened: Opened, trust_remote_code: bool
) -> tuple[Subject, list[str], list[Finding]]:
    """The subject, the loaders that were tried with success, and what went wrong with others."""
    subject, home, findings = declared(name, opened), opened.home, []
    subject.loaders = loaders = [opened.loaded] if opened.loaded else []
    used = [loader.name for loader in loaders]
    untried = _LOADERS[len(loaders) :] if _has_settings(home) else ()
    for loader in untried:
        try:
            loaded = load_with(loader, name, *home.address, trust_remote_code)
        except Error as error:
            findings.append(_not_compared(name, loader, error.finding))
            break
        used.append(loader)
        if not any(_is_same(loaded, other) for other in loaders):
            loaders.append(loaded)
    if home.unreachable:
        message = f"The hub could not be asked for {listing(home.unreachable)}."
        hint = "Checks that need these files did not run. Try again with a connection."
        findings.append(subject.finding("files-unreachable", "warning", None, message, hint=hint))
    return subject, used, findings


def _has_settings(home: Home) -> bool:
    return bool(
        read_settings(home.path("config.json")) or read_settings(home.path("tokenizer_config.json"))
    )


def _is_same(one: FromTransformers, other: FromTransformers) -> bool:
    same_class = type(one.tokenizer) is type(other.tokenizer)
    return same_class and (one.file and one.file.source) == (other.file and other.file.source)


def _not_compared(name: str, loader: str, failure: Finding) -> Finding:
    # A processor also needs image or audio settings, which are not the tokenizer's concern.
    if failure.code == "loader-failed" and loader == "AutoTokenizer":
        return Finding(failure.code, "fault", failure.message, Where(name), hint=failure.hint)
    message = f"{failure.message} Its ids were not compared with the file's."
    return Finding("loader-not-compared", "warning", message, Where(name), hint=failure.hint)
