import json
import os

import pytest

import tokenproof
from tests.helpers import ROOT, command, write
from tests.loader.torchrun import under_torchrun

pytest.importorskip("trl")
SCRIPT = "tests.check.trainer.train"


def test_a_script_is_run_up_to_train_and_no_further(tmp_path):
    saved, page = tmp_path / "saved", tmp_path / "page.html"
    script = ROOT / "tests/check/trainer/train.py"
    flags = ["--html", page, script, saved, "--json"]
    result = command("check", "trainer", *flags, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert result.returncode == 1
    assert result.stdout.startswith("FAILED: 1 fault.")  # The script's --json is its own.
    assert "own output" in result.stderr
    assert "Each batch of the step is averaged alone" in page.read_text()
    assert not saved.exists()


def test_a_script_that_never_trains(tmp_path):
    script = write(tmp_path / "launch.py", "import sys; print(sys.argv[1:]); sys.exit(3)")
    result = command("check", "trainer", "--json", script, "--text", "a", "b", "-m", "--help")
    assert result.returncode == 2
    assert "['--text', 'a', 'b', '-m', '--help']" in result.stderr
    [finding] = json.loads(result.stdout)["findings"]
    assert finding["code"] == "trainer-failed"
    assert "status 3, before it called `train`" in finding["message"]


@pytest.mark.parametrize(("words", "cause"), [([], "No script"), (["trl.sft"], "module=True")])
def test_no_script(words, cause):
    with pytest.raises(tokenproof.Error, match=cause):
        tokenproof.check_trainer(words)


@pytest.mark.slow
def test_two_ranks(tmp_path):
    under_torchrun("tests.check.trainer.two_ranks", tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert first["is_same"]
    assert first["sound"]["findings"] == []
    assert (first["sound"]["stats"]["ranks"], first["sound"]["stats"]["sequences"]) == (2, 12)
    [finding] = first["means"]["findings"]
    assert finding["code"] == "loss-differs"
    assert finding["message"].startswith("Each rank averages its own tokens")


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "is_ok"), [([], True), (["--means"], False)])
def test_the_command_under_torchrun_gives_one_report(flags, is_ok, tmp_path):
    words = ["check", "trainer", "--json", "-m", SCRIPT, tmp_path / "saved", *flags]
    result = under_torchrun("tokenproof", *words, check=False, capture_output=True)
    assert json.loads(result.stdout)["ok"] == (result.returncode == 0) == is_ok
