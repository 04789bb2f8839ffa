"""View parts that the built-in pages share, so that times, names and traces look the same on each."""

from datetime import UTC, datetime

from keelson_mcp.contract.views import MAX_TEXT, Link, Text


def moment(at: float | str) -> Text:
    """From seconds since the epoch, or an ISO date."""
    text = at if isinstance(at, str) else datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds")
    return Text(text=text, style="time")


def code(text: str | None) -> Text | None:
    return Text(text=text[-MAX_TEXT:], style="code") if text else None


def clipped(text: str, characters: int) -> str:
    return text if len(text) <= characters else f"{text[:characters]}…"


def trace_link(trace: str, call: int | None = None) -> Link:
    """A link to a trace on the Ledger page. `call` is the id of an intent to select."""
    return Link(surface="ledger-trace", params={"trace": trace, "call": call} if call else {"trace": trace})
