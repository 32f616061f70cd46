"""What `load` refuses, by code."""

import pytest

import tokenproof
from tests.helpers import write


@pytest.fixture
def data(out):
    """Ten tokens."""
    tokenproof.prepare_tokens([{"text": "nine long"}], out, workers=1)
    return out


def refusal(*arguments, **options):
    with pytest.raises(tokenproof.Error) as caught:
        next(iter(tokenproof.load(*arguments, **options)))
    return caught.value.finding


def test_too_few_tokens_for_one_sample(data):
    finding = refusal(data, 10, 1)
    assert (finding.code, finding.where.file) == ("dataset-too-small", str(data))
    assert len(tokenproof.load(data, 9, 1, epochs=1)) == 1


def test_several_processes_and_no_rank(data, monkeypatch):
    assert refusal(data, 2, 1, world_size=2).code == "rank-missing"
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert refusal(data, 2, 1).code == "rank-missing"
    assert next(iter(tokenproof.load(data, 2, 1, rank="env"))).x.shape == (1, 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[[phase]", "not valid TOML"), ("[[phase]]\ntoken = 8", "Phase 1, token: there is no such")],
)
def test_a_plan_with_a_mistake(text, cause, tmp_path):
    finding = refusal(plan := write(tmp_path / "plan.toml", text))
    assert (finding.code, finding.where.file) == ("bad-plan", str(plan))
    assert cause in finding.message
