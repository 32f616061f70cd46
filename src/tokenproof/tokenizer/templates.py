"""Finding a chat template, and trying it on a few conversations."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenproof.base.confined import LIMITS, Confined, Stopped
from tokenproof.base.findings import Error, Where
from tokenproof.tokenizer.tokenizer_file import read_bounded, read_settings

_MOST_BYTES = 1_000_000


class Rendered(NamedTuple):
    text: str | None
    failure: str | None = None


def declared_templates(
    settings: dict[str, Any], path_of: Callable[[str], Path | None]
) -> dict[str, str]:
    """The templates by name. As in transformers, a .jinja file wins over tokenizer_config.json."""
    if path := path_of("chat_template.jinja"):
        return {"default": read_template(path)}
    return templates_in(settings) or templates_in(read_settings(path_of("chat_template.json")))


def read_template(path: Path) -> str:
    """As transformers reads it: a byte order mark stays, and goes into every prompt."""
    try:
        return read_bounded(path).decode()
    except UnicodeDecodeError as error:
        cause = f"Byte {error.start} of the chat template is not valid UTF-8."
        raise Error("template-broken", cause, Where(str(path)), "Save it as UTF-8.") from None


def templates_in(settings: dict[str, Any]) -> dict[str, str]:
    given = settings.get("chat_template")
    if isinstance(given, list):
        given = {each.get("name"): each.get("template") for each in given if isinstance(each, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    return {str(name): text for name, text in named.items() if isinstance(text, str) and text}


def render(template: str, contexts: list[dict[str, Any]]) -> list[Rendered]:
    """Each context holds all of the template's variables, for a short conversation."""
    try:
        return Confined(partial(_attempts, template))(contexts)
    except Stopped:
        return [Rendered(None, f"it takes more than {LIMITS}")] * len(contexts)


def _attempts(source: str, contexts: list[dict[str, Any]]) -> list[Rendered]:
    from tokenproof.tokenizer.sandbox import Refused, Template

    template, rendered = Template(source), []
    for context in contexts:
        try:
            data = template.render(context).encode(errors="replace")
            if len(data) > _MOST_BYTES:
                raise Refused("it makes more than 1 MB of a short conversation")
            rendered.append(Rendered(data.decode()))
        except Refused as refusal:
            rendered.append(Rendered(None, str(refusal)))
    return rendered
