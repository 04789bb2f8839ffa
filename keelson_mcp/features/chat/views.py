"""The views of the Chat page."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.views import (
    MAX_ROWS,
    MAX_TEXT,
    Action,
    Actions,
    Board,
    Link,
    Paging,
    Row,
    Rows,
    Table,
    TableRow,
    Text,
    Tone,
    View,
)
from keelson_mcp.features.chat.store import MAX_LISTED, StoredTurn
from keelson_mcp.view_parts import clipped, fenced, moment, offset_paging, trace_link

PAGE_TURNS = 20
_TURN_ROWS = MAX_ROWS // PAGE_TURNS
_TONES: dict[str, Tone] = {
    "running": "busy",
    "failed": "error",
    "cancelled": "warn",
    "interrupted": "warn",
    "unfinished": "warn",
}


def link(id: str) -> Link:
    return Link(surface="chat-one", params={"id": id})


def listing(conversations: Sequence[Json], running: Collection[str], offset: int, total: int) -> Board:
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
        paging=offset_paging(offset, MAX_LISTED, total),
    )
    return Board(sections=[Actions(items=[Action(name="begin")]), earlier])


def conversation(id: str, title: str, turns: Sequence[StoredTurn], skip: int, *, running: bool) -> Board:
    """`turns` are followed by `skip` later ones. If they are more than a page, the first are left out."""
    paging = Paging(
        previous={"skip": skip + PAGE_TURNS} if len(turns) > PAGE_TURNS else {},
        next={"skip": max(0, skip - PAGE_TURNS)} if skip else {},
    )
    rows = Rows(
        items=[row for turn in turns[-PAGE_TURNS:] for row in _fitted(list(_rows(turn)), id)],
        paging=paging if paging.previous or paging.next else None,
        follow=not skip,
    )
    sections: list[View] = [rows]
    if not skip:
        sections.append(Actions(items=[Action(name="send", arguments={"id": id})]))
    if running:
        sections.append(Actions(items=[Action(name="stop", arguments={"id": id})], pinned=True))
    return Board(subject=title, sections=sections)


def _fitted(rows: list[Row], id: str) -> list[Row]:
    if len(rows) <= _TURN_ROWS:
        return rows
    gap = Row(title="Steps are left out here", body=f"`keelson-mcp chat --show {id}` prints them.")
    return [rows[0], gap, *rows[2 - _TURN_ROWS :]]


def _rows(turn: StoredTurn) -> Iterator[Row]:
    """The turn's status and tokens go on the model's last row, where a reader of a long answer is."""
    yield Row(title="You", note=moment(turn.at), body=_verbatim(turn.prompt))
    speaker = f"{turn.provider} · {turn.model}" if turn.model else turn.provider
    ends_in_text = turn.steps and "text" in turn.steps[-1]
    *steps, last = turn.steps if ends_in_text else [*turn.steps, {"text": ""}]
    for step, same in groupby(steps):
        if "text" in step:
            yield Row(title=speaker, body=_prose(step["text"]))
        else:
            note = f"{times} calls" if (times := len(list(same))) > 1 else None
            badge = _badge(turn.call_status(step))
            yield Row(title=step["name"], badge=badge, note=note, depth=1, link=trace_link(turn.trace))
    note = f"{tokens:,} tokens" if (tokens := sum(turn.usage.values())) else None
    yield Row(title=speaker, badge=_badge(turn.status), note=note, body=_prose(last["text"]))
    for text in dict.fromkeys(filter(None, [*turn.notices, turn.error])):
        yield Row(title="Error" if text == turn.error else "Note", body=_verbatim(text), depth=1)


def _badge(status: str) -> Text | None:
    return Text(text=status, tone=_TONES[status]) if status in _TONES else None


def _prose(text: str) -> str | None:
    return clipped(text, MAX_TEXT - 1) or None


def _verbatim(text: str) -> str:
    """Markdown that shows the text as it was typed."""
    return fenced(clipped(text, MAX_TEXT // 4))
