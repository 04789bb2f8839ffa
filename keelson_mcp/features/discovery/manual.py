"""The manual by topic: our own pages, and those of ribs and servers."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal, nearest

PAGE_CHARACTERS = 12_000
"""Codex cuts a longer result."""


@cache
def own_pages() -> dict[str, str]:
    """A wheel has the checkout's `docs/` beside this module."""
    here = Path(__file__)
    folder = shipped if (shipped := here.with_name("pages")).is_dir() else here.parents[3] / "docs"
    return {path.stem: path.read_text("utf-8") for path in sorted(folder.glob("*.md"))}


def contents(topics: Mapping[str, str]) -> str:
    lines = (f"- {topic}: {_title(text)}" for topic, text in topics.items())
    return "\n".join(["Call again with one of these as `topic`.", "", *lines])


def page(topics: Mapping[str, str], topic: str, number: int) -> str:
    # Pages link to one another as `ribs.md#blocks`, and such a link is accepted as a topic.
    name = topic if topic in topics else topic.partition("#")[0].removeprefix("docs/").removesuffix(".md")
    if name not in topics:
        alike = [known for known in topics if name and name.lower() in known]
        remedy = f"Did you mean {' or '.join(alike[:5])}?" if alike else nearest(name, topics)
        message = f"The manual has no topic {topic[:100]!r}."
        raise Refusal("unknown_topic", message, remedy or "Call with no topic for the list.")
    pages = _paged(topics[name])
    if number > len(pages):
        raise Refusal("bad_arguments", f"The topic {name} ends at page {len(pages)}.")
    more = f"\n[Page {number} of {len(pages)}. Call again with page {number + 1}.]"
    return pages[number - 1] + (more if number < len(pages) else "")


def _title(text: str) -> str:
    return text.lstrip()[:100].partition("\n")[0].lstrip("# ").strip()


def _paged(text: str) -> list[str]:
    """Split a text into pages, at line ends where possible."""
    pages, at = [], 0
    while len(text) - at > PAGE_CHARACTERS:
        end = text.rfind("\n", at, at + PAGE_CHARACTERS) + 1 or at + PAGE_CHARACTERS
        pages.append(text[at:end])
        at = end
    return [*pages, text[at:]]
