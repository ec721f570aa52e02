import re

import pytest

from docs import generate
from tests.support.harness import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_reference_is_current():
    stored = {path.name: path.read_text() for path in generate.FOLDER.glob("*.md")}
    assert stored == generate.pages(), "run `make reference`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)", re.sub("`.*?`", "", page.read_text()))
    assert [link for link in links if not leads_somewhere(link)] == []


def test_the_plugin_page_shows_the_example_that_is_tested():
    example = (REPOSITORY / "examples/plugin/gcm_otel_fans.py").read_text()
    assert example in (REPOSITORY / "docs/plugins.md").read_text()
