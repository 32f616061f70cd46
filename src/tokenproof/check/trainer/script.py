"""Runs a training script in a child process, and checks the trainer on which it calls `train`.

The child then exits on the spot. So no `finally` of the script can save the untrained model over
an earlier run's.
"""

import importlib.machinery
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any, NoReturn

from tokenproof.base.arguments import bad_argument
from tokenproof.base.files import StrPath
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.report.report import Report
from tokenproof.jobs.workers.tuning import ONE_THREAD_EACH

_NO_TRACKERS = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


def check_script(given: Sequence[StrPath], is_module: bool, options: tuple[Any, ...]) -> Report:
    """`options` are those of `judge_trainer`."""
    words = list(map(str, given))
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        raise bad_argument("No script is named.", "Name it, followed by its own arguments.")
    if not is_module and not os.path.exists(words[0]):
        other = Hint("Name a script. For a module, as with `python -m`, pass {--module}.")
        raise Error("input-missing", "No such file.", Where(words[0]), other)
    own = {name: value for name, value in os.environ.items() if ONE_THREAD_EACH.get(name) != value}
    with tempfile.TemporaryDirectory(prefix="tokenproof-") as folder:
        request, answer = Path(folder, "request"), Path(folder, "answer")
        request.write_bytes(pickle.dumps((words, is_module, options, answer)))
        command = [sys.executable, "-P", "-m", __name__, str(request)]
        status = subprocess.run(command, env=own | _NO_TRACKERS, stdout=2, check=False).returncode
        result = pickle.loads(answer.read_bytes()) if answer.exists() else None
    if isinstance(result, Report):
        return result
    if result:
        raise Error.of(result)
    message = f"It ended with status {status}, before it called `train` on a Trainer."
    hint = (
        "Its own output is above. If it only launches the training in another process, name the "
        "script or module that it launches."
    )
    raise Error("trainer-failed", message, Where(words[0]), hint)


def _run(words: list[str], is_module: bool, options: tuple[Any, ...], answer: Path) -> None:
    def check(trainer: Any, *_: Any, **__: Any) -> NoReturn:
        from tokenproof.check.trainer.judge import judge_trainer

        del trainer.train
        try:
            answer.write_bytes(pickle.dumps(judge_trainer(trainer, *options)))
        except Error as error:
            answer.write_bytes(pickle.dumps(error.finding))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        sys.stdout.flush()
        os._exit(0 if answer.exists() else 1)

    def intercept(base: Any) -> None:
        construct = base.__init__

        @wraps(construct)
        def constructed(trainer: Any, *arguments: Any, **keywords: Any) -> None:
            construct(trainer, *arguments, **keywords)
            trainer.train = partial(check, trainer)  # On the object, as a subclass may override it.

        base.__init__ = constructed
        base.init_hf_repo = lambda *_, **__: None

    sys.meta_path.insert(0, _OnTrainerImport(intercept))
    sys.argv = words
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0])))
    if is_module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")


class _OnTrainerImport:
    """transformers is not imported ahead of the script, which may first have to set variables."""

    def __init__(self, change: Callable[[Any], None]) -> None:
        self._change = change

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "transformers.trainer":
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def executed(module: Any) -> None:
            execute(module)
            self._change(module.Trainer)

        spec.loader.exec_module = executed
        return spec


if __name__ == "__main__":
    _run(*pickle.loads(Path(sys.argv[1]).read_bytes()))
