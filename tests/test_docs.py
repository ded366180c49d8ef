"""The manual's links, and the source files that it names, exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PACKAGE = ROOT / "src/lowroll"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@each_page
def test_every_source_path_exists(page):
    folders = {path.name: path for path in PACKAGE.iterdir() if path.is_dir()}
    folders |= {name: ROOT / name for name in ("src", "tests", "benchmarks", "examples")}
    for folder, rest in re.findall(r"`(\w+)/([\w/]+\.py|[\w/]+/|)`", prose(page)):
        if folder in folders:
            assert (folders[folder] / rest).exists(), f"{folder}/{rest}"
