"""The README and the manual lead only to what is there."""

import re
from collections import Counter
from functools import cache
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from tests.deploy.compose_runner import CHECKOUT

INDEX = CHECKOUT / "docs/README.md"
PAGES = sorted(INDEX.parent.rglob("*.md"))


@cache
def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def list_links(page):
    """The file and the anchor of each relative link and image."""
    parts = (part for block in parse(page) for part in block.children or ())
    urls = (urlsplit(url) for part in parts if (url := part.attrGet("href") or part.attrGet("src")))
    return [
        ((page.parent / unquote(url.path)).resolve() if url.path else page, unquote(url.fragment))
        for url in urls
        if not url.scheme
    ]


def list_anchors(page):
    """Return a page's anchors as GitHub generates them, with a number for a heading that is repeated."""
    blocks = parse(page)
    headings = (blocks[at + 1].content for at, block in enumerate(blocks) if block.type == "heading_open")
    slugs = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def test_every_relative_link_and_anchor_resolves():
    broken = [
        f"{page.relative_to(CHECKOUT)} -> {target.name}#{anchor}"
        for page in [CHECKOUT / "README.md", *PAGES]
        for target, anchor in list_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]

    assert broken == []


def test_every_page_is_in_the_index():
    assert {target for target, _ in list_links(INDEX)} >= set(PAGES) - {INDEX}
