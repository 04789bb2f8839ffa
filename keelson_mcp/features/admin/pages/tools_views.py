"""The Tools page's views: the list, one tool with its form, and a call's result."""

from collections.abc import Sequence

from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.tool import Call, Spec
from keelson_mcp.contract.views import (
    MAX_ITEMS,
    MAX_TEXT,
    Action,
    Actions,
    Board,
    Card,
    Cards,
    Link,
    Log,
    Row,
    Rows,
    Table,
    TableRow,
    Text,
)
from keelson_mcp.tools.definitions import normalize_definition
from keelson_mcp.view_parts import clipped, code, trace_link

_SUMMARY_CHARACTERS = 160


def listing(specs: Sequence[Spec], search: str) -> Table:
    words = search.casefold().split()
    found = [s for s in specs if all(word in f"{s.name} {_description(s)}".casefold() for word in words)]
    rows = [
        TableRow(
            cells=[code(spec.name), _summary(spec), _effect(spec)],
            link=Link(surface="tools-one", params={"name": spec.name}),
        )
        for spec in found[:MAX_ITEMS]
    ]
    return Table(
        title=f"The first {len(rows)} of {len(found)}; search for the rest" if found[MAX_ITEMS:] else None,
        columns=["Name", "What it does", "Effect"],
        rows=[*rows],
        empty="No tool matches.",
    )


def detail(spec: Spec) -> Board:
    about = Card(title=spec.name, badge=_effect(spec), body=_description(spec)[:MAX_TEXT])
    schema = normalize_definition(spec.shown)["inputSchema"]
    call = Action(name="call", arguments={"name": spec.name}, schemas={"arguments": schema})
    return Board(sections=[Cards(items=[about]), Actions(title="Try it", items=[call])])


def outcome(result: Json, call: Call) -> Board:
    text = "\n".join(map(_part, result.get("content") or ()))
    if not text and "structuredContent" in result:
        text = to_text(result["structuredContent"], indent=2)
    record = trace_link(call.trace, call.intent)
    summary = Row(
        title=f"The first {MAX_TEXT:,} characters of the result" if len(text) > MAX_TEXT else "Result",
        badge=Text(text="error", tone="error") if result.get("isError") else Text(text="ok", tone="ok"),
        note=Text(text="See it in the ledger", link=record),
    )
    return Board(sections=[Rows(items=[summary]), Log(text=text[:MAX_TEXT])])


def _part(part: Json) -> str:
    if part.get("type") == "text":
        return str(part.get("text"))
    if part.get("type") in ("image", "audio"):
        return f"[{part['type']}: {part.get('mimeType')}]"
    return to_text(part, indent=2)


def _description(spec: Spec) -> str:
    return str(spec.shown.get("description") or "")


def _summary(spec: Spec) -> str:
    return clipped(_description(spec).strip().partition("\n")[0], _SUMMARY_CHARACTERS)


def _effect(spec: Spec) -> Text:
    return Text(text="reads", tone="muted") if spec.read_only else Text(text="may write", tone="warn")
