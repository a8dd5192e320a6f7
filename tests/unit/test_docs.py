"""The docs against the tree. Their code blocks run beside the tests of what they show."""

import ast
import re

import pytest

from tests.support.servers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each that is relative."""
    found = re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", re.sub(r"`[^`]*`", "code", prose(page)))
    return [((page.parent / target).resolve() if target else page, anchor) for target, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), path


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


def test_pages_that_the_chart_names_exist():
    texts = [path.read_text() for path in (ROOT / "charts").rglob("*") if path.is_file()]
    named = {name for text in texts for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def messages():
    """Every string in the runtime, with an ellipsis for each part that is filled in."""
    for path in (ROOT / "runtime").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def test_troubleshooting_quotes_real_messages():
    tables = re.findall(r"(?s)\| Message \|.*?\n\n", (ROOT / "docs/troubleshooting.md").read_text())
    cells = re.findall(r"^\| (`.*?`) \|", "".join(tables), re.MULTILINE)
    quoted, real = re.findall("`(.*?)`", "".join(cells)), "\n".join(messages())
    assert len(quoted) > 20
    assert [message for message in quoted if message not in real] == []
