"""The views of the Usage page."""

from collections.abc import Sequence

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.views import (
    MAX_ITEMS,
    Bar,
    Bars,
    Board,
    Chart,
    Link,
    Paging,
    Stat,
    Stats,
    Table,
    TableRow,
    View,
)
from keelson_mcp.system.plural import count

MAX_BARS = 10
_NO_CALLS = "No tool was called in this window."


def board(report: Json) -> Board:
    spending = [_timeline(report["timeline"]), *(_bars(by, rows) for by, rows in report["by"].items())]
    return Board(
        sections=[
            _totals(report["tokens"], report["calls"], report["context"]),
            *(spending if report["tokens"]["requests"] else ()),
            _tools(report["tools"], report["calls"]["tools"]),
            _context(report["context"]),
        ]
    )


def _totals(tokens: Json, calls: Json, costs: Sequence[Json]) -> View:
    listed = sum(cost["estimated_tokens"] or 0 for cost in costs)
    requests = f"{tokens['requests']:,} requests"
    if tokens["unreported"]:
        requests += f", {tokens['unreported']:,} with no count of tokens"
    return Stats(
        items=[
            Stat(label="Tokens", value=f"{tokens['total']:,}", note=f"{tokens['output']:,} of them output"),
            Stat(label="Turns", value=f"{tokens['turns']:,}", note=requests),
            Stat(
                label="Tool calls",
                value=f"{calls['calls']:,}",
                note=f"{calls['errors']:,} failed, {calls['denied']:,} denied",
            ),
            Stat(label="Tool lists", value=f"{listed:,}", note="tokens of context, estimated"),
        ]
    )


def _timeline(points: dict[str, list[float]]) -> View:
    columns = map(list, zip(*points.values(), strict=True))
    series = dict(zip(("Input", "Output", "Cached"), columns, strict=True))
    return Chart(title="Tokens over time", labels=list(points), series=series)


def _bars(by: str, rows: Sequence[Json]) -> View:
    bars = [
        Bar(label=row["name"] or f"(no {by})", value=row["total"], note=f"{row['total']:,}")
        for row in rows[:MAX_BARS]
    ]
    return Bars(title=f"Tokens by {by}{f', the top {MAX_BARS}' if rows[MAX_BARS:] else ''}", items=bars)


def _tools(tools: Sequence[Json], total: int) -> View:
    rows = [
        TableRow(
            cells=[tool[key] for key in ("name", "calls", "errors", "denied", "median_ms", "p95_ms")],
            link=Link(surface="ledger", params={"tool": tool["name"]}),
        )
        for tool in tools
    ]
    return Table(
        title="Calls by tool" + (f", the top {len(tools)} of {total:,}" if total > len(tools) else ""),
        columns=["Tool", "Calls", "Errors", "Denied", "Median, ms", "p95, ms"],
        rows=list(rows),
        empty=_NO_CALLS,
        no_match=_NO_CALLS,
    )


def _context(costs: Sequence[Json]) -> View:
    def bar(cost: Json) -> Bar:
        if cost["bytes"] is None:
            return Bar(label=cost["id"], value=0, note="not listed here")
        tools = count(cost["tools"], "tool")
        note = f"≈ {cost['estimated_tokens']:,} tokens, {cost['bytes']:,} bytes, {tools}"
        return Bar(label=cost["id"], value=cost["bytes"], note=note)

    return Bars(
        title="What each tool list costs in context (an estimate)",
        items=list(map(bar, costs[:MAX_ITEMS])),
        paging=Paging(start=0, total=len(costs)) if costs[MAX_ITEMS:] else None,
    )
