"""The entry point: parse the flags, call the command's function, show its report."""

import io
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout, suppress
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

import tokenproof
from tokenproof.cli.commands import COMMANDS, build_parser
from tokenproof.cli.flags.common import UsageError, see_help
from tokenproof.jobs.workers.tuning import tune_process

if TYPE_CHECKING:
    from tokenproof.base.findings import Error
    from tokenproof.base.report.report import Report

# Flags that take one input and may be repeated.
_INPUT_FLAGS = ("--val-input", "--text", "--exclude", "--include")
_INTERRUPTED = 130


def console(command: Callable[[Sequence[str]], int] | None = None) -> NoReturn:
    """Run a command as the whole process: set up its threads and streams, then exit."""
    tune_process()
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        elif stream is None:  # It was closed, and the next file to be opened would get its number.
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            setattr(sys, name, open(descriptor, "w", errors="ignore"))  # noqa: SIM115
    try:
        status = (command or main)(sys.argv[1:])
        sys.stdout.flush()
    except OSError as error:
        status = 2  # Not 1, which would say that the data is wrong.
        # A broken pipe only means that the reader of our output, such as `head`, has had enough.
        if not isinstance(error, BrokenPipeError):
            with suppress(OSError):
                print(f"error [system-error] {error.strerror or error}.", file=sys.stderr)
    with suppress(OSError):
        sys.stderr.flush()
    # Everything is closed and on disk; freeing the tokenizers would only add a tenth of a second.
    os._exit(status)


def main(argv: Sequence[str]) -> int:
    try:
        arguments = _parse(argv)
    except UsageError as error:
        return _fail(_as_error(error), as_json="--json" in argv)
    name, as_json = arguments.pop("function"), arguments.pop("json", False)
    html = arguments.pop("html", None)
    if name == "check_trainer" and os.environ.get("RANK", "0") != "0":
        # All ranks have the same report. If another failed first, torchrun would kill rank 0.
        with redirect_stdout(io.StringIO()):
            status = present(lambda: _call(name, arguments), name, as_json=False)
        return 0 if status == 1 else status
    return present(lambda: _call(name, arguments), name, as_json, html, arguments.values())


def present(
    call: Callable[[], "Report"],
    command: str,
    as_json: bool,
    html: str | None = None,
    inputs: Iterable[object] = (),
) -> int:
    """Run a command, show its report or its error, and return the exit status."""
    page, status = None, 2
    try:
        if html is not None:
            from tokenproof.cli.page_file import PageFile

            page = PageFile(html, command, inputs)
        report = call()
        if page:
            page.write(report)
    except UsageError as error:
        failure = _as_error(error)
    except tokenproof.Error as error:
        failure = error
    except MemoryError:
        fewer = "Run the same command again with fewer --workers."
        failure = tokenproof.Error("out-of-memory", "Memory ran out.", hint=fewer)
    except KeyboardInterrupt:
        resumes = command in COMMANDS and COMMANDS[command].resumes
        hint = "Run the same command again to go on." if resumes else None
        failure, status = tokenproof.Error("interrupted", "Interrupted.", hint=hint), _INTERRUPTED
    else:
        print(_as_json(report) if as_json else report.as_text(_has_colour(sys.stdout)))
        return 0 if report.ok else 1
    if page:
        page.write_failure(failure)
    _fail(failure, as_json)
    return status


def _as_error(error: UsageError) -> "Error":
    from tokenproof.base.storage.store import redacted

    return tokenproof.Error("bad-argument", f"{redacted(str(error))}.", hint=redacted(error.hint))


def _parse(argv: Sequence[str]) -> dict[str, Any]:
    parser = build_parser()
    namespace, rest = parser.parse_known_args(argv or ["--help"])
    arguments = vars(namespace)
    # argparse takes only one run of positional arguments, but inputs may stand between flags.
    listed = COMMANDS[arguments["function"]].positionals
    if listed and all(map(_is_positional, rest)):
        arguments[listed], rest = [*arguments.get(listed, []), *rest], []
    _refuse_expanded_glob(argv, len(arguments[listed]) if listed in arguments else 1 + len(rest))
    if rest:
        command = arguments["function"].replace("_", " ")
        # The value of an unknown flag is not shown: after --api-key, it is a secret.
        flags = [word.partition("=")[0] for word in rest if word.startswith("--")]
        cause = f"unrecognized arguments: {' '.join(flags or rest)}"
        raise UsageError(cause, see_help(f"tokenproof {command}"))
    return arguments


def _is_positional(word: str) -> bool:
    return word == "-" or not word.startswith("-")


def _refuse_expanded_glob(argv: Sequence[str], positionals: int) -> None:
    """The shell turns `--val-input va/*` into many words, of which the flag takes only the first.

    If the others are the only positional arguments, they are meant as such.
    """
    flags = [*_INPUT_FLAGS, "--ignore"] if argv[0] == "prepare" else _INPUT_FLAGS
    for place, flag in enumerate(argv):
        words = list(takewhile(_is_positional, argv[place + 1 :])) if flag in flags else []
        if len(words) > 1 and len(words) <= positionals:
            value, *after = map(shlex.quote, words[:3])
            more = " ..." if len(words) > 3 else ""
            repeated = " ".join(f"{flag} {word}" for word in (value, *after))
            raise UsageError(
                f"{flag} takes one value, so it is not clear what {after[0]} is for",
                f"If it belongs to the flag, quote the glob or write `{repeated}{more}`. "
                f"If not, write `{' '.join(after)}{more} {flag} {value}`.",
            )


def _call(name: str, arguments: dict[str, Any]) -> "Report":
    from tokenproof.base.report.progress import ProgressLine

    # What a model's own code prints must not mix with the result.
    with ProgressLine(sys.stderr) as progress, redirect_stdout(sys.stderr):
        function = getattr(tokenproof, name)
        if "progress" in function.__signature__.parameters:
            arguments["progress"] = progress
        report: Report = function.__wrapped__(**arguments)
    return report


def _as_json(report: "Report") -> str:
    return json.dumps(report.to_dict())


def _fail(error: "Error", as_json: bool) -> int:
    from tokenproof.base.report.terminal import render_finding

    print(render_finding(error.finding, _has_colour(sys.stderr), "error"), file=sys.stderr)
    if as_json:
        print(_as_json(tokenproof.Report([error.finding])))
    return 2


def _has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")
