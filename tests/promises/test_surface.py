"""A program written against a release keeps working in every later one."""

from pathlib import Path

import tokenproof
from tests.promises.surface import surface

PINNED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def test_nothing_public_is_gone_or_changed():
    assert sorted(PINNED - set(surface())) == []


def test_nothing_becomes_public_by_accident():
    assert sorted(set(surface()) - PINNED) == [], "If that is meant, see surface.py."


def test_the_json_report_keeps_its_keys():
    report = tokenproof.Report([tokenproof.Finding("code", "fault", "Message.")]).to_dict()
    empty = dict.fromkeys(["location", "where", "expected", "actual", "hint"])
    finding = {"code": "code", "severity": "fault", "message": "Message.", **empty}
    assert report == {"version": 1, "ok": False, "findings": [finding], "stats": {}}
