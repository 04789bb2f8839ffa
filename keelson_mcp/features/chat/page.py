"""What the Chat page looks like."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.views import (
    MAX_TEXT,
    Action,
    Actions,
    Board,
    Link,
    Row,
    Rows,
    Table,
    TableRow,
    Text,
    Tone,
)
from keelson_mcp.features.chat.store import StoredTurn
from keelson_mcp.view_parts import moment, trace_link

_TONES: dict[str, Tone] = {"running": "busy", "failed": "error", "cancelled": "warn", "interrupted": "warn"}


def link(id: str) -> Link:
    return Link(surface="chat-one", params={"id": id})


def listing(conversations: Sequence[Json], running: Collection[str]) -> Board:
    def row(found: Json) -> TableRow:
        id = found["id"]
        when = Text(text="running", tone="busy") if id in running else moment(found["updated"])
        delete = Action(name="chat/delete", arguments={"id": id})
        return TableRow(cells=[found["title"], found["turns"], when], link=link(id), actions=[delete])

    earlier = Table(
        title="In this project",
        columns=["Conversation", "Turns", "Last"],
        rows=list(map(row, conversations)),
        empty="No conversations yet.",
    )
    return Board(sections=[Actions(items=[Action(name="begin")]), earlier])


def conversation(id: str, exchanges: Sequence[StoredTurn], *, whole: bool) -> Board:
    rows = [] if whole else [Row(title="Earlier turns", body=f"`keelson-mcp chat --show {id}` prints them.")]
    rows += (row for exchange in exchanges for row in _rows(exchange))
    offered = ["send", "stop"] if exchanges[-1].status == "running" else ["send"]
    controls = Actions(items=[Action(name=name, arguments={"id": id}) for name in offered])
    return Board(sections=[Rows(items=rows), controls])


def _rows(exchange: StoredTurn) -> Iterator[Row]:
    yield Row(title="You", note=moment(exchange.at), body=_verbatim(exchange.prompt))
    tone, tokens = _TONES.get(exchange.status), sum(exchange.usage.values())
    yield Row(
        title=exchange.provider,
        badge=Text(text=exchange.status, tone=tone) if tone else None,
        note=f"{tokens:,} tokens" if tokens else None,
        body=exchange.text[:MAX_TEXT] or None,
    )
    trace = trace_link(exchange.trace)
    for (name, ok), times in Counter((use["name"], use["ok"]) for use in exchange.tools).items():
        badge = None if ok else Text(text="failed", tone="error")
        yield Row(title=name, badge=badge, note=f"{times} calls" if times > 1 else None, depth=1, link=trace)
    for remark in dict.fromkeys(filter(None, [*exchange.notices, exchange.error])):
        yield Row(title="Error" if remark == exchange.error else "Note", body=_verbatim(remark), depth=1)


def _verbatim(text: str) -> str:
    """Markdown that shows the text as it was typed."""
    text = text[: MAX_TEXT // 4]
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"
