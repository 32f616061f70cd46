"""Rendering a chat template, which is untrusted code.

Jinja's sandbox keeps it from Python's objects. Render only in a `base.confined` process, which
bounds its time and memory. The filters and functions are those that transformers offers.
"""

import json
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox, utils
from jinja2.runtime import Context, LoopContext

from tokenproof.base.confined import allow_more_time

_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_ATTRIBUTES: dict[type, set[str]] = {
    dict: {"get", "items"},
    str: {"startswith", "endswith", "split", "strip", "lstrip", "rstrip"},
    LoopContext: {"first", "last", "index", "index0"},
}


class Refused(Exception):
    """The template raised an error. Its text says which."""


class Template:
    """`now` is what the template gets when it asks for the date."""

    def __init__(self, source: str, now: datetime | None = None) -> None:
        self._source = source
        self._environment = _Environment()
        self._globals = {
            **self._environment.globals,
            "dict": _DictFunction(),
            "namespace": _namespace,
            "raise_exception": _refuse,
            "strftime_now": (now or datetime.now()).strftime,
        }

    def render(self, variables: dict[str, Any]) -> str:
        allow_more_time()
        try:
            # `Template.render` would merge the globals slowly, and rewrite each traceback.
            compiled = self._compiled
            context = Context(self._environment, self._globals | variables, None, compiled.blocks)
            return "".join(compiled.root_render_func(context))
        except MemoryError:
            raise
        except Exception as error:  # Whatever the template's own code raises.
            raise Refused(_described(error)) from None

    @cached_property
    def names(self) -> set[str]:
        """The variables and functions that it reads. Parsing runs none of its code."""
        return {node.name for node in self._tree.find_all(nodes.Name) if node.ctx == "load"}

    @cached_property
    def undeclared(self) -> set[str]:
        """The variables that it takes from outside."""
        return meta.find_undeclared_variables(self._tree) - self._globals.keys()

    @cached_property
    def texts(self) -> list[str]:
        """Its string constants."""
        values = (node.value for node in self._tree.find_all(nodes.Const))
        return list(dict.fromkeys(value for value in values if isinstance(value, str)))

    @cached_property
    def counts_far(self) -> bool:
        """Whether it has a number that could single out a message far into a conversation."""
        for node in self._tree.find_all((nodes.Compare, nodes.Slice, nodes.Mod, nodes.Test)):
            is_cycle = isinstance(node, nodes.Mod | nodes.Test)
            numbers = (constant.value for constant in node.find_all(nodes.Const))
            if any(type(n) is int and n > (2 if is_cycle else 9) for n in numbers):
                return True
        return False

    @cached_property
    def _tree(self) -> nodes.Template:
        try:
            return self._environment.parse(self._source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise Refused(_described(error)) from None

    @cached_property
    def _compiled(self) -> jinja2.Template:
        return self._environment.from_string(self._source)


class _Environment(sandbox.ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
        )
        self.filters["tojson"] = _to_json

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Skip Jinja's checks for common lookups that are always safe. They take half its time."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is _Namespace and not attribute.startswith("_"):
            with suppress(AttributeError):
                return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _Generation(ext.Extension):
    """Marks the assistant's part for other trainers' masks, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _DictFunction:
    """Stands in for `dict`, whose methods would let a template change a message."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, *given: Any, **named: Any) -> dict[Any, Any]:
        return dict(*given, **named)


class _Namespace(utils.Namespace):
    """Refuses names such as `__html__`, which Python and Jinja call outside the sandbox."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise jinja2.TemplateRuntimeError(f"a namespace may not hold {name!r}")
        super().__setitem__(name, value)


def _namespace(*given: Any, **named: Any) -> _Namespace:
    namespace = _Namespace()
    for name, value in dict(*given, **named).items():
        _Namespace.__setitem__(namespace, name, value)
    return namespace


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _described(error: Exception) -> str:
    line = f" on line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
    text = error.message if isinstance(error, jinja2.TemplateError) else error
    return f"{type(error).__name__}{line}: {str(text)[:200]}"
