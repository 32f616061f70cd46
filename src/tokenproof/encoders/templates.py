"""Rendering a chat template, which is a stranger's program.

Jinja's sandbox keeps it from Python's objects, and a process of its own bounds its time and
memory. The filters and functions are those that transformers offers to templates.
"""

import json
import resource
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

_MOST_SECONDS = 5
_MOST_MEMORY_BYTES = 1 << 30
_MOST_CHARACTERS = 1_000_000


class Rendered(NamedTuple):
    text: str | None
    failure: str | None = None


def render(template: str, contexts: list[dict[str, Any]]) -> list[Rendered]:
    code = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {__name__} as m; m.serve()"
    )
    request = json.dumps([template, contexts]).encode()
    done = subprocess.run([sys.executable, "-P", "-c", code], input=request, capture_output=True)
    if done.returncode:
        return [Rendered(None, f"it takes more than {_MOST_SECONDS} s or 1 GB")] * len(contexts)
    return [Rendered(*each) for each in json.loads(done.stdout)]


def serve() -> None:
    environment = _environment()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_MOST_SECONDS, _MOST_SECONDS))
    with suppress(ValueError, OSError):  # macOS does not take this one.
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY_BYTES, _MOST_MEMORY_BYTES))
    template, contexts = json.load(sys.stdin)
    json.dump([_attempt(environment, template, context) for context in contexts], sys.stdout)


def _attempt(environment: Any, template: str, context: dict[str, Any]) -> Rendered:
    try:
        text = environment.from_string(template).render(context)
        if len(text.encode()) > _MOST_CHARACTERS:
            return Rendered(None, "it makes more than 1 MB of a short conversation")
    except Exception as error:  # Whatever the template's own code raises.
        return Rendered(None, f"{type(error).__name__}: {str(error)[:200]}")
    return Rendered(text)


def _environment() -> Any:
    from jinja2 import TemplateError, ext, nodes, parser, sandbox

    class Generation(ext.Extension):
        """Marks the assistant's part for training masks, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **more: json.dumps(
        value, **{"ensure_ascii": False, **more}
    )
    environment.globals.update(raise_exception=refuse, strftime_now=datetime.now().strftime)
    return environment
