"""Reads a run's logs in pages: by offset for a model, by number for the viewer, or following them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from keelson_mcp.contract.json import Json

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.logs import StoredLog

FOLLOW_BYTES = 512 * 1024
_HEADING_BYTES = 100
"""What each attempt adds to the offsets, so that a page has room for its name even if it printed nothing."""


def page(logs: Sequence["StoredLog"], offset: int, limit: int) -> Json:
    """Part of the logs, taken as one text. A negative `offset` counts from the end."""
    length = sum(log.size + _HEADING_BYTES for log in logs)
    first = offset = max(length + offset, 0) if offset < 0 else offset
    parts, start = [], 0
    for log in logs:
        end = start + log.size + _HEADING_BYTES
        if offset < end and limit > 0:
            text, reached = log.read(max(offset - start - _HEADING_BYTES, 0), limit)
            parts.append(_part(log, text))
            offset, limit = start + _HEADING_BYTES + reached, limit - len(text.encode()) - _HEADING_BYTES
            if reached < log.size:
                break
        start = end
    more = {"next_offset": offset} if offset < length else {}
    return {"logs": parts, "offset": first, "length": length, **more}


def numbered(logs: Sequence["StoredLog"], number: int, size: int) -> tuple[list[Json], int, int]:
    """Return a page's parts, its number and the number of pages. Pages count from 1, and 0 is the last.

    The last takes up to twice `size`, so it is never nearly empty, and keeps its start while the logs grow.
    """
    length = sum(log.kept + _HEADING_BYTES for log in logs)
    count = max(length // size, 1)
    number = min(number or count, count)
    first, end = (number - 1) * size, number * size if number < count else length
    parts, start = [], 0
    for log in logs:
        skipped = max(first - start, 0)
        if start < end and skipped < max(log.kept, 1):
            text, _ = log.read(log.offset_after(skipped), end - start - skipped)
            parts.append(_part(log, text))
        start += log.kept + _HEADING_BYTES
    return parts, number, count


def unread(logs: Sequence["StoredLog"], positions: Mapping[str, int]) -> Json:
    """What was added since `positions`, which an earlier call gave. -1 stands for a log that is done with."""
    parts, positions, room = [], dict(positions), FOLLOW_BYTES
    for log in logs:
        if (position := positions.get(str(log.number), 0)) < 0 or room <= 0:
            continue
        text, reached = log.read(position, room)
        done = reached >= log.size and log.status != "running"
        if text or done or str(log.number) not in positions:
            parts.append(_part(log, text) | {"number": log.number})
            room -= reached - position + _HEADING_BYTES
        positions[str(log.number)] = -1 if done else reached
    return {"logs": parts, "positions": positions, "more": room <= 0}


def heading(part: Json) -> str:
    item = f"[{part['item']}]" if "item" in part else ""
    code = f" ({part['code']})" if "code" in part else ""
    return f"==> {part['node']}{item}, attempt {part['attempt']}: {part['status']}{code} <=="


def _part(log: "StoredLog", text: str) -> Json:
    part = log.key._asdict() | {"attempt": log.attempt, "status": log.status, "code": log.code, "text": text}
    return {name: value for name, value in part.items() if value is not None}
