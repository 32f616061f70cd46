"""The public surface, one line for each thing that a program can depend on.

After adding to it on purpose: python -m tests.promises.surface >tests/promises/surface.txt
"""

import argparse
import enum
import importlib
import inspect

from tokenproof.cli.commands import build_parser
from tokenproof.compat.mlperf.flags import _parser

MODULES = ["", ".testing", ".compat.blt", ".compat.kronllm", ".compat.transformer_deploy"]


def signature_lines(name, function):
    yield f"{name}()"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        is_plain = isinstance(each.default, str | int | float | tuple | None)
        default = (
            "" if each.default is each.empty else f" = {each.default!r}" if is_plain else " = ..."
        )
        position = f" at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({each.name}{default}){position}"


def object_lines(name, thing):
    if inspect.isfunction(thing):
        yield from signature_lines(name, thing)
        return
    yield name
    if isinstance(thing, enum.EnumType):
        yield from (f"{name}.{member}" for member in thing.__members__)
    elif inspect.isclass(thing):
        fields = [*getattr(thing, "model_fields", ()), *vars(thing).get("__annotations__", ())]
        own = {
            key: value for key, value in vars(thing).items() if not key.startswith(("_", "model_"))
        }
        for key in dict.fromkeys([*(each for each in fields if each[0] != "_"), *own]):
            yield from object_lines(
                f"{name}.{key}", own.get(key) if callable(own.get(key)) else None
            )


def flag_lines(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from flag_lines(child)
            continue
        for flag in action.option_strings or [action.metavar or action.dest]:
            yield f"{parser.prog} {flag}{' (required)' * action.required}"
            yield from (f"{parser.prog} {flag} {choice}" for choice in action.choices or ())


def surface():
    lines = [*flag_lines(build_parser()), *flag_lines(_parser())]
    for module in (importlib.import_module(f"tokenproof{name}") for name in MODULES):
        for name in module.__all__:
            lines += object_lines(f"{module.__name__}.{name}", getattr(module, name))
    return sorted(line for line in set(lines) if not line.endswith((" -h", " --help")))


if __name__ == "__main__":
    print("\n".join(surface()))
