import ast
import re

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A literal like a code, as the first argument of a call or beside a severity, is one.
CODE = re.compile(r"[a-z]+(-[a-z0-9]+)+")
MAKERS = {"Error", "Finding", "Damaged", "Unreadable", "BadRecord", "Loss", "finding", "_fault"}
MAKERS |= {"damaged", "_damage", "doubt"}


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert all(str(page.relative_to(ROOT)) in PAGES[0].read_text() for page in PAGES[1:])


def test_the_list_of_codes_is_whole_and_current():
    sources = [path.read_text() for path in ROOT.glob("src/**/*.py")]
    calls = [n for text in sources for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Call)]
    given = (
        argument.value
        for call in calls
        if getattr(call.func, "id", getattr(call.func, "attr", None)) in MAKERS
        for argument in call.args[:2]
        if isinstance(argument, ast.Constant) and isinstance(argument.value, str)
    )
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs" / "findings.md").read_text())
    listed, whole = set(re.findall("`(.*?)`", " ".join(rows))), "".join(sources)
    assert sorted(set(filter(CODE.fullmatch, given)) - listed) == []
    # Some codes are put together from a prefix and a name.
    ends = {code: (code, code.partition("-")[2], f"-{code.rpartition('-')[2]}") for code in listed}
    assert [
        code for code in listed if not any(f'{end}"' in whole for end in ends[code] if end)
    ] == []
