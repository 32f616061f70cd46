import re
import shutil

import pytest

from tests.helpers import ROOT
from tests.manual.guides import matches, steps_of

WITH_REAL_MODELS = ("release", "trainer")
GUIDES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem in WITH_REAL_MODELS))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md")))
    if page.stem not in ("serve", "weights")  # They need llama.cpp, so tests/check has them.
]


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_shows_what_is_printed(page, hub, tmp_path, monkeypatch):
    hub("openai-community/gpt2")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    steps = list(steps_of(page))
    assert steps
    for command, shown, printed in steps:
        assert matches(shown, printed), f"{command}\n{printed}"
        assert "error [" in shown or "error [" not in printed


def test_other_output_is_noticed():
    printed = "Prepared data.\n  tokens  12\n  speed   0.3 s\n  files   a\n"
    assert matches("Prepared data.\n  ...\n  speed   9.9 s\n  ...\n", printed)
    assert not matches("Prepared data.\n  tokens  13\n  ...\n", printed)
    assert not matches("Prepared data.\n", printed)


def test_the_guides_can_be_followed_in_one_folder():
    """Two different commands with one output would refuse to run."""
    pages = (ROOT / "README.md", *ROOT.glob("docs/guides/*.md"))
    found = {
        each for page in pages for each in re.findall(r"(?m)^\$ (.* -o (\S+).*)", page.read_text())
    }
    outputs = [output for _, output in found]
    assert len(set(outputs)) == len(outputs) > 5
