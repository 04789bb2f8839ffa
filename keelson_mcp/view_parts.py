"""View parts that the built-in pages share, so that times, names and traces look the same on each."""

import re
from datetime import UTC, datetime

from keelson_mcp.contract.views import MAX_TEXT, Link, Paging, Text
from keelson_mcp.ledger.chain import printable

MAX_VERBATIM = MAX_TEXT // 4
"""Leaves room for two fences, each of which may be as long as the text."""


def moment(at: float | str) -> Text:
    """From seconds since the epoch, or an ISO date."""
    text = at if isinstance(at, str) else datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds")
    return Text(text=text, style="time")


def code(text: str | None) -> Text | None:
    return Text(text=text[-MAX_TEXT:], style="code") if text else None


def verbatim(text: str) -> str:
    """Markdown that shows the text exactly, with an escape for each invisible or reordering character."""
    whole = re.sub(r"[^\n\t]+", lambda run: printable(run[0]), text)
    shown = whole[:MAX_VERBATIM].removesuffix("\n")
    note = f"**Only the first {MAX_VERBATIM:,} of {len(whole):,} characters are shown.**\n\n"
    return f"{note if len(whole) > MAX_VERBATIM else ''}{fenced(shown)}"


def fenced(text: str) -> str:
    """A Markdown code block, whose fence is longer than any run of backticks in the text."""
    fence = "`" + max(["``", *re.findall(r"`+", text)], key=len)
    return f"{fence}\n{text}\n{fence}"


def clipped(text: str, characters: int) -> str:
    return text if len(text) <= characters else f"{text[:characters]}…"


def trace_link(trace: str, call: int | None = None) -> Link:
    """A link to a trace on the Ledger page. `call` is the id of an intent to select."""
    return Link(surface="ledger-trace", params={"trace": trace, "call": call} if call else {"trace": trace})


def offset_paging(offset: int, size: int, total: int) -> Paging | None:
    """For a page of up to `size` items, from a read that takes `offset: Cursor = 0`. None if it holds all."""
    if not offset and total <= size:
        return None
    return Paging(
        start=offset,
        total=total,
        previous={"offset": max(0, min(offset, total) - size)} if offset else {},
        next={"offset": offset + size} if offset + size < total else {},
    )
