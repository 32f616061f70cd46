"""Following a guide as a reader would, and comparing what is printed with what it shows."""

import io
import re
import shlex
from contextlib import redirect_stderr, redirect_stdout

from tokenproof.cli.main import main

# What differs from one run or installation to the next.
VARYING = re.compile(r"[\d.]+ s\b|[\d.]+ [kMG]?B/s|tokenizers \d[\d.]+|at [0-9a-f]{12}")


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())


def printed_by(call, *arguments):
    """Of stderr only the errors count, since progress lines depend on the machine's speed."""
    with redirect_stdout(printed := io.StringIO()), redirect_stderr(other := io.StringIO()):
        call(*arguments)
    return printed.getvalue() + "".join(re.findall(r"(?m)^error \[.*\n", other.getvalue()))


def steps_of(page, shell=None):
    """Each command or program that the page shows, with its output there and now.

    `shell` is called with each line that is another program's.
    """
    names = {}
    for language, block in blocks(page):
        for line in block.splitlines() if shell and language == "sh" else ():
            shell(line)
        if language == "python":
            shown = "".join(re.findall(r"(?m)^# (.*\n)", block))
            yield block, shown, printed_by(exec, block, names)
        for step in re.split(r"(?m)^\$ ", block)[1:] if language == "console" else ():
            command, _, shown = step.partition("\n")
            yield command, shown, printed_by(main, shlex.split(command)[1:])


def matches(shown, printed):
    """A line of three dots stands for any lines."""
    shown, printed = (VARYING.sub("_", text) for text in (shown, printed))
    parts = map(re.escape, re.split(r"(?m)^ *\.\.\.\n", shown))
    return re.fullmatch(r"(?:.*\n)*?".join(parts), printed) is not None
