"""The manual's pages, as a Markdown parser sees them."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@dataclass
class Block:
    page: Path
    line: int  # of its first line of text
    language: str
    text: str
    not_run: str | None  # the reason

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def file_name(self):
        named = re.match(r"# (\w+\.(?:py|toml))\n", self.text)
        return named and named[1]


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def _inline(page, *kinds):
    return [child for t in _tokens(page) for child in t.children or () if child.type in kinds]


def blocks(page):
    found, before = [], ""
    for token in _tokens(page):
        if token.type in ("fence", "code_block"):
            marker = re.fullmatch(r"<!-- not run: (\S.*) -->\s*", before)
            language, line = token.info.strip(), token.map[0] + 2
            found.append(Block(page, line, language, token.content, marker and marker[1]))
        before = token.content if token.type == "html_block" else ""
    return found


def code_spans(page):
    return [span.content for span in _inline(page, "code_inline")]


def links(page):
    return [t.attrs.get("href") or t.attrs["src"] for t in _inline(page, "link_open", "image")]


def anchors(page):
    """The headings' ids, as GitHub makes them."""
    tokens, found = _tokens(page), set()
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            words = "".join(child.content for child in heading.children)
            anchor = first = re.sub(r"[^\w -]", "", words.lower()).replace(" ", "-")
            repeats = 0
            while anchor in found:
                anchor = f"{first}-{(repeats := repeats + 1)}"
            found.add(anchor)
    return found
