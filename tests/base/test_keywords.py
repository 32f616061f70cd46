import pickle

import pytest

from tokenproof.base.findings import Error
from tokenproof.base.hints import Hint, Option, subject
from tokenproof.base.report.keywords import hints_name_keywords


@hints_name_keywords
def failing(hint, output=None, on_error="fail", overwrite=False, separator=None, atol=0):
    raise Error("bad-argument", "No.", hint=hint)


@pytest.mark.parametrize(
    ("hint", "in_shell", "in_python"),
    [
        (Hint("Pass {--on-error skip}."), "Pass --on-error skip.", "Pass on_error='skip'."),
        (
            Hint("Pass {--overwrite} or {-o}."),
            "Pass --overwrite or -o.",
            "Pass overwrite=True or `output`.",
        ),
        (
            Hint("{} was {:,}.", subject("--overwrite"), 1000),
            "--overwrite was 1,000.",
            "`overwrite` was 1,000.",
        ),
        (
            "Use " + Hint("{} {!r}", Option("--atol", "0.1"), "a"),
            "Use --atol 0.1 'a'",
            "Use atol=0.1 'a'",
        ),
        (Hint("Prepare with {--val}."), "Prepare with --val.", "Prepare with --val."),
        (
            Hint("In {}.", "{--atol} --overwrite"),
            "In {--atol} --overwrite.",
            "In {--atol} --overwrite.",
        ),
    ],
)
def test_options_become_keywords_and_users_text_stays(hint, in_shell, in_python):
    assert hint == in_shell
    with pytest.raises(Error) as caught:
        failing(pickle.loads(pickle.dumps(hint)))
    assert caught.value.finding.hint == in_python
    assert type(caught.value.finding.hint) is str
