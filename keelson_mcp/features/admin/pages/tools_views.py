"""The Tools page's views: the list, one tool with its form, and a call's result."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from keelson_mcp.contract.json import Json, decode, to_text
from keelson_mcp.contract.tool import Call, Spec
from keelson_mcp.contract.views import (
    MAX_ITEMS,
    MAX_PARTS,
    MAX_TEXT,
    MEDIA_TYPE,
    Action,
    Actions,
    Board,
    Card,
    Cards,
    Code,
    Link,
    Media,
    Row,
    Rows,
    Table,
    TableRow,
    Text,
    View,
)
from keelson_mcp.tools.definitions import normalize_definition
from keelson_mcp.tools.policy.approvals import PendingApproval
from keelson_mcp.view_parts import clipped, code, offset_paging, trace_link

_SUMMARY_CHARACTERS = 160
_SHOWN_PARTS = MAX_PARTS - 2
"""The summary and the structured content take a section each."""


def listing(specs: Sequence[Spec], search: str, offset: int) -> Table:
    words = search.casefold().split()
    found = [s for s in specs if all(word in f"{s.name} {_description(s)}".casefold() for word in words)]
    rows = [
        TableRow(
            cells=[code(spec.name), _summary(spec), _effect(spec)],
            link=Link(surface="tools-one", params={"name": spec.name}),
        )
        for spec in found[offset : offset + MAX_ITEMS]
    ]
    return Table(
        columns=["Name", "What it does", "Effect"],
        rows=[*rows],
        empty="No more tools." if offset else "No tools yet.",
        no_match="No tool matches.",
        paging=offset_paging(offset, MAX_ITEMS, len(found)),
    )


def detail(spec: Spec, held: Sequence[PendingApproval]) -> Board:
    """`held` are the calls from the viewer that wait for an approval."""
    about = Card(title=spec.name, badge=_effect(spec), body=_description(spec)[:MAX_TEXT])
    schema = normalize_definition(spec.shown)["inputSchema"]
    call = Action(name="call", arguments={"name": spec.name}, schemas={"arguments": schema})
    sections: list[View] = [Cards(items=[about]), Actions(title="Try it", items=[call])]
    if held:
        sections.append(Rows(items=[*map(_held, held)]))
    return Board(subject=spec.name, sections=[*sections, _text("Input schema", to_text(schema, indent=2))])


def _held(question: PendingApproval) -> Row:
    return Row(
        title=f"{question.tool} waits for your approval: {'; '.join(question.reasons)}",
        badge=Text(text="held", tone="warn"),
        note=Text(text="Answer it", link=Link(surface="approvals")),
        body="Come back here for the result. Reloading or closing this tab withdraws the call.",
    )


def outcome(result: Json, call: Call) -> Board:
    content, structured = result.get("content") or [], result.get("structuredContent")
    parts = content if isinstance(content, list) else [content]
    views = list(_content([part for part in parts if structured is None or not _repeats(part, structured)]))
    title = "Result" if views or structured is not None else "The result is empty"
    if len(views) > _SHOWN_PARTS:
        title = f"The first {_SHOWN_PARTS} of the result's {len(views)} parts"
    summary = Row(
        title=title,
        badge=Text(text="error", tone="error") if result.get("isError") else Text(text="ok", tone="ok"),
        note=Text(text="See it in the ledger", link=trace_link(call.trace, call.intent)),
    )
    sections: list[View] = [Rows(items=[summary]), *views[:_SHOWN_PARTS]]
    if structured is not None:
        sections.append(_text("Structured content", to_text(structured, indent=2)))
    return Board(sections=sections)


def _repeats(part: object, structured: object) -> bool:
    """Whether a part is only the copy of the structured content, for clients that read only text."""
    match part:
        case {"type": "text", "text": str(text)}:
            try:
                return bool(decode(text) == structured)
            except (ValueError, RecursionError):
                return False
    return False


def _content(parts: Sequence[object]) -> Iterator[Code | Media]:
    """Text parts that follow each other are shown as one."""
    for is_text, group in groupby(map(_part, parts), lambda shown: isinstance(shown, str)):
        shown = list(group)
        if is_text:
            yield _text(None, "\n".join(map(str, shown)))
        yield from (view for view in shown if not isinstance(view, str))


def _part(part: object) -> str | Code | Media:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "resource", "resource": {"uri": str(uri), "text": str(text)}}:
            return _text(clipped(uri, _SUMMARY_CHARACTERS), text)
        case {"type": "image" | "audio", "mimeType": str(mime_type), "data": str(data)} | {
            "type": "resource",
            "resource": {"mimeType": str(mime_type), "blob": str(data)},
        } if re.fullmatch(MEDIA_TYPE, essence := mime_type.partition(";")[0]):
            return Media(mime_type=essence, data=data)
    return to_text(part, indent=2)


def _text(title: str | None, text: str) -> Code:
    if len(text) > MAX_TEXT:
        title = f"{title or 'Text'} (the first {MAX_TEXT:,} of {len(text):,} characters)"
    return Code(title=title, text=text[:MAX_TEXT])


def _description(spec: Spec) -> str:
    return str(spec.shown.get("description") or "")


def _summary(spec: Spec) -> str:
    return clipped(_description(spec).strip().partition("\n")[0], _SUMMARY_CHARACTERS)


def _effect(spec: Spec) -> Text:
    return Text(text="reads", tone="muted") if spec.read_only else Text(text="may write", tone="warn")
