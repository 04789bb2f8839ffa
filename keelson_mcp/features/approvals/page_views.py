"""Builds the Approvals page: the held calls, then what other features have waiting."""

from collections.abc import Iterator, Mapping, Sequence

from keelson_mcp.contract.json import to_text
from keelson_mcp.contract.views import MAX_ITEMS, Action, Board, Card, Cards, Cell, Paging, Text, View
from keelson_mcp.tools.policy.approvals import PendingApproval
from keelson_mcp.view_parts import moment, verbatim

_MAX_INDENTS = 4
_INLINE_CHARACTERS = 60


def board(calls: Sequence[PendingApproval], others: Mapping[str, Sequence[Card]]) -> Board:
    groups = {"Calls": [*map(_card, calls)], **others}
    sections: list[View] = [_section(title, cards) for title, cards in groups.items() if cards]
    empty = Cards(items=[], empty="No call waits for your answer, and no run or sandbox request.")
    return Board(sections=sections or [empty])


def _section(title: str, cards: Sequence[Card]) -> Cards:
    paging = Paging(start=0, total=len(cards)) if len(cards) > MAX_ITEMS else None
    return Cards(title=title, items=list(cards[:MAX_ITEMS]), paging=paging)


def _card(pending: PendingApproval) -> Card:
    fields: dict[str, Cell] = {
        "Caller": " → ".join(pending.callers),
        "Project": pending.project,
        "Asked by": "\n".join(pending.reasons),
        "Findings": ", ".join(pending.findings),
        "Expires": moment(pending.expires),
    }
    arguments = "\n".join(
        line for name, value in pending.arguments.items() for line in _lines(_label(name), value, 0)
    )
    return Card(
        title=pending.tool,
        badge=Text(text=pending.id, style="code"),
        body=verbatim(arguments) if arguments else "No arguments.",
        fields={name: value for name, value in fields.items() if value},
        actions=[Action(name=f"answers/{n}", arguments={"id": pending.id}) for n in ("approve", "reject")],
    )


def _lines(label: str, value: object, depth: int) -> Iterator[str]:
    """A value as an outline. Each line of a long text follows a bar, so none can pose as an argument."""
    indent, unfolds = "  " * depth, bool(value) and depth < _MAX_INDENTS
    if isinstance(value, str) and ("\n" in value or len(value) > _INLINE_CHARACTERS):
        yield indent + label
        yield from (f"{indent}  │ {line}" for line in value.split("\n"))
    elif unfolds and isinstance(value, dict):
        yield indent + label
        for name, member in value.items():
            yield from _lines(_label(name), member, depth + 1)
    elif unfolds and isinstance(value, list):
        yield indent + label
        for item in value:
            yield from _lines("-", item, depth + 1)
    else:
        yield f"{indent}{label} {to_text(value)}"


def _label(name: str) -> str:
    return f"{name if name.isidentifier() else to_text(name)}:"
