"""--include and --ignore: choosing among a folder's files by their path inside it."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import TypeAlias

from tokenproof.base.arguments import bad_argument, idle_flag
from tokenproof.base.findings import Finding
from tokenproof.base.hints import Hint, subject
from tokenproof.inputs.input import Input

Globs: TypeAlias = str | Iterable[str] | None
# As the value of --include, it also says that held-out files and files of both kinds are meant.
EVERY_FILE = "*"


class Selection:
    """The globs of both flags. It remembers which have matched, to report a misspelt one."""

    def __init__(self, include: Globs = None, ignore: Globs = None) -> None:
        self.include = _as_list("--include", include)
        self._ignore = _as_list("--ignore", ignore)
        self._used: set[tuple[str, str]] = set()

    @property
    def is_given(self) -> bool:
        return bool(self.include or self._ignore)

    def ignores(self, path: str) -> bool:
        return bool(self._matching("--ignore", self._ignore, path))

    def ignores_named(self, file: Input) -> bool:
        """Whether --ignore matches a named file, as typed or without the folder that all share."""
        with_slash = [glob for glob in self._ignore if "/" in glob]
        as_typed = self._matching("--ignore", with_slash, file.name)
        return file.path is not None and (self.ignores(file.inner_path or "") or bool(as_typed))

    def mark_used(self, glob: str) -> None:
        self._used.add(("--include", glob))

    def including(self, path: str) -> list[str]:
        """The globs of --include that match."""
        return self._matching("--include", self.include, path)

    def findings(self) -> Iterator[Finding]:
        for flag, globs in (("--include", self.include), ("--ignore", self._ignore)):
            for glob in globs:
                if (flag, glob) not in self._used:
                    yield idle_flag(flag, f"{glob!r} matches no file")

    def _matching(self, flag: str, globs: list[str], path: str) -> list[str]:
        found = [glob for glob in globs if matches(glob, path)]
        self._used.update((flag, glob) for glob in found)
        return found


def matches(glob: str, path: str) -> bool:
    """Whether the glob matches the path or a folder above it. `*` also matches a slash.

    A glob without a slash matches a name at any depth, as in .gitignore.
    """
    glob = glob.rstrip("/")
    if "/" not in glob and any(fnmatchcase(name, glob) for name in path.split("/")):
        return True
    glob = glob.removeprefix("./").lstrip("/")
    # `**/` may stand for no folder at all.
    spellings = (glob, glob.replace("**/", ""))
    return any(fnmatchcase(path, each) or fnmatchcase(path, f"{each}/*") for each in spellings)


def _as_list(flag: str, globs: Globs) -> list[str]:
    if globs is None:
        return []
    listed = list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
    if not all(isinstance(glob, str) and glob for glob in listed):
        raise bad_argument(
            Hint("{} must be a glob such as '*.txt', or several; got {!r}.", subject(flag), globs)
        )
    return listed
