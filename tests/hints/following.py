"""Running into a hint, and then doing what it says."""

import io
import json
import re
import shlex
import shutil
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.helpers import write
from tokenproof.cli.main import main

FLAG = re.compile(r"(?<![\w-])(?:--[a-z][\w-]+|-o\b)")


def findings_of(command):
    with redirect_stdout(printed := io.StringIO()):
        status = main([*shlex.split(command), "--json"])
    return status, json.loads(printed.getvalue())["findings"]


def take(steps):
    """A step is files to write, a command that must succeed, or a function to call."""
    for step in steps:
        if isinstance(step, dict):
            for name, data in step.items():
                write(Path(name), data)
        elif isinstance(step, str):
            status, findings = findings_of(step)
            assert status == 0, findings
        else:
            step()


@dataclass
class Case:
    """After `setup`, `command` gives a hint that holds `hint`. Each remedy is tried by itself.

    A remedy is more flags, or a whole command, or a function of the hint that does something and
    returns either. Afterwards the command must succeed, and give that hint no more.
    """

    hint: str
    setup: list
    command: str
    remedies: list
    # Module attributes to set, such as a limit that would take gigabytes to reach.
    patches: dict = field(default_factory=dict)
    # Flags that the hint names, but that no remedy here can try.
    untried: tuple = ()

    def follow(self, folder, monkeypatch):
        for name, value in self.patches.items():
            monkeypatch.setattr(f"tokenproof.{name}", value)
        tried = set(self.untried)
        for remedy in self.remedies:
            shutil.rmtree(folder)
            folder.mkdir()
            with chdir(folder):
                take(self.setup)
                hint, *_ = self._hints(findings_of(self.command)[1])
                words = remedy(hint) if callable(remedy) else remedy
                command = words
                if words[:1] in ("", "-"):
                    assert set(FLAG.findall(words)) <= set(FLAG.findall(hint)), hint
                    command = f"{self.command} {words}"
                status, findings = findings_of(command)
                assert (status, self._hints(findings)) == (0, []), (command, findings)
            tried.update(FLAG.findall(f"{self.command} {command}"))
        assert set(FLAG.findall(hint)) <= tried, hint

    def _hints(self, findings):
        return [each["hint"] for each in findings if self.hint in (each["hint"] or "")]


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.hint[:40])


def after(*steps, then=""):
    """A remedy that takes some steps first."""

    def remedy(_):
        take(steps)
        return then

    return remedy
