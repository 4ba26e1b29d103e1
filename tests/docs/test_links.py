"""Every relative link and #anchor in the READMEs and in docs/ must resolve."""

import re
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/**/*.md")])


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    spans = [span for block in parse(page) for span in block.children or ()]
    return [url for span in spans if (url := span.attrGet("href") or span.attrGet("src"))]


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = [text for tag, text in pairwise(parse(page)) if tag.type == "heading_open"]
    titles = ["".join(span.content for span in heading.children) for heading in headings]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def resolves(page, link):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    return target.exists() and (not url.fragment or unquote(url.fragment) in anchors(target))


def broken_links(page):
    return [link for link in links(page) if not resolves(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_the_chinese_readme_has_the_same_links_and_speedups():
    def facts(page):
        to_manual = [link for link in links(page) if not link.startswith("README")]
        return to_manual, re.findall(r"[\d.]+×", page.read_text(encoding="utf-8"))

    assert facts(ROOT / "README.zh-CN.md") == facts(ROOT / "README.md")


def test_missing_files_and_anchors_are_found(tmp_path):
    (tmp_path / "other.md").write_text("## `make run` (CPU)\n\n```sh\n# comment\n```\n")
    (page := tmp_path / "page.md").write_text(
        "# Top\n\n[a](#top) [b](other.md#make-run-cpu) [c](https://example.com) `[d](code.md)`\n\n"
        "| [e](gone.md) | ![f](gone.png) |\n| - | - |\n| [g](#gone) | [h](other.md#comment) |\n"
    )
    assert broken_links(page) == ["gone.md", "gone.png", "#gone", "other.md#comment"]
