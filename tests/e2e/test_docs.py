"""The README and docs/: their links lead somewhere, and the files and flags that they name exist."""

import re

import pytest
from help_text import FLAG, commands, flags
from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```.*?^```", re.M | re.S)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text())


def code(page):
    """The lines of fenced blocks without their comments, and the spans between backticks."""
    blocks = "\n".join(FENCED.findall(page.read_text())).replace("\\\n", " ")
    return [line.split(" #")[0] for line in blocks.splitlines()] + re.findall("`([^`]+)`", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub("`[^`]+`", "", prose(page))):
        path, _, anchor = target.partition("#")
        if "://" not in target:
            yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    assert [
        (path, anchor)
        for path, anchor in links(page)
        if not path.exists() or anchor and anchor not in anchors(path)
    ] == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [PAGES[0]]
    for page in reached:
        reached += {path for path, _ in links(page) if path in PAGES} - set(reached)
    assert set(PAGES) - set(reached) == set()


@each_page
def test_named_files_exist(page):
    pattern = r"(?<![\w/])(?:src|tests|bench|scripts|examples|include|cmake)/[\w/.*-]*[\w*]"
    assert [
        name for text in code(page) for name in re.findall(pattern, text) if not any(ROOT.glob(name))
    ] == []


@each_page
def test_commands_have_their_flags(page):
    for text in code(page):
        for name, rest in re.findall(r"(?:^|[ /])ingot ([a-z]+)\b((?:(?! [|:] ).)*)", text):
            assert name in commands(), text
            unquoted = re.sub("'.*?'|\".*?\"", "", rest)
            assert set(re.findall(FLAG, unquoted)) <= set(flags(name)), text
