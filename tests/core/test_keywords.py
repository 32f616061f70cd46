import pytest

from tokenproof.core.keywords import hints_name_keywords
from tokenproof.core.report import Error


@hints_name_keywords
def failing(hint, output=None, on_error="fail", overwrite=False, separator=None, atol=0):
    raise Error("bad-argument", "No.", hint=hint)


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("Pass --on-error skip to go on.", "Pass on_error='skip' to go on."),
        ("Pass --overwrite to replace it.", "Pass overwrite=True to replace it."),
        ("It's --separator '--atol', or -o.", "It's separator='--atol', or `output`."),
        ("So --atol 0.13 allows that, or --atol 2.", "So atol=0.13 allows that, or atol=2."),
        ("Run `prepare --overwrite`, with --val.", None),
        ("It stands after '--overwrite' in a/--atol.", None),
    ],
)
def test_flags_become_keywords_and_other_text_stays(flags, keywords):
    with pytest.raises(Error) as caught:
        failing(flags)
    assert caught.value.finding.hint == (keywords or flags)
