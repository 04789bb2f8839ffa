"""Sums the tokens that turns spent and the calls in the ledger. SQLite aggregates, so memory stays flat."""

import heapq
import time
from collections.abc import Collection, Sequence
from itertools import accumulate, groupby
from typing import Literal

import apsw

from keelson_mcp.contract.json import Json, to_text

By = Literal["provider", "model", "workflow", "project", "source"]
MAX_GROUPS = 200
_SPENT = ("input", "output", "cache_read", "cache_write")
_SUMS = f"count(DISTINCT turn), count(*), {', '.join(f'CAST(total({name}) AS INTEGER)' for name in _SPENT)}"
_QUARTER_HOUR = 900
"""Every time zone's offset is a multiple of this."""

# Durations fall into bands 2% wide, so a tool has about a thousand groups at most, however many calls.
# Only a call that ran to its own end says how long the tool takes.
_CALLS = """
    SELECT name, band, count(*), sum(status IN ('error', 'timeout', 'refused', 'interrupted')),
        sum(status = 'denied'), avg(took)
    FROM (
        SELECT name, status, took, round(50 * ln(took)) AS band FROM (
            SELECT o.name, o.status,
                iif(o.status IN ('ok', 'error', 'timeout'), max(o.at - i.at, 1), NULL) AS took
            FROM ledger AS o LEFT JOIN ledger AS i ON i.id = o.closes
            WHERE o.kind = 'outcome' AND o.at >= ? AND instr(o.name, '/') = 0
                AND o.name NOT IN (SELECT value FROM json_each(?))
        )
    )
    GROUP BY name, band ORDER BY name, band
"""


def total(db: apsw.Connection, since: float) -> Json:
    """`unreported` counts the requests that came with no tokens, as one that was stopped does."""
    query = f"SELECT total({' + '.join(_SPENT)} = 0), {_SUMS} FROM usage WHERE at >= ?"
    unreported, *sums = db.execute(query, (since,)).get
    return _spent(sums) | {"unreported": int(unreported)}


def tokens(db: apsw.Connection, since: float, by: By) -> list[Json]:
    """The greatest spenders first. The name None stands for turns with no workflow, or no project."""
    query = f"""SELECT {by}, {_SUMS} FROM usage WHERE at >= ?
        GROUP BY 1 ORDER BY total({" + ".join(_SPENT)}) DESC, 1 LIMIT {MAX_GROUPS}"""
    return [
        {"name": name.removesuffix("/.git") if name and by == "project" else name} | _spent(sums)
        for name, *sums in db.execute(query, (since,))
    ]


def _spent(sums: Sequence[int]) -> Json:
    return dict(zip(("turns", "requests", *_SPENT), sums, strict=True)) | {"total": sum(sums[2:])}


def timeline(db: apsw.Connection, since: float, until: float, label: str) -> dict[str, list[float]]:
    """Input, output and cached tokens, grouped by local time as the `strftime` format `label` shows it."""
    query = f"""SELECT CAST(at / {_QUARTER_HOUR} AS INTEGER), total(input), total(output),
        total(cache_read + cache_write) FROM usage WHERE at >= ? GROUP BY 1"""
    quarters = {quarter: sums for quarter, *sums in db.execute(query, (since,))}
    points: dict[str, list[float]] = {}
    for quarter in range(int(since / _QUARTER_HOUR), int(until / _QUARTER_HOUR) + 1):
        point = points.setdefault(time.strftime(label, time.localtime(quarter * _QUARTER_HOUR)), [0, 0, 0])
        for index, spent in enumerate(quarters.get(quarter, ())):
            point[index] += spent
    return points


def calls(db: apsw.Connection, since: float, excluded: Collection[str]) -> tuple[Json, list[Json]]:
    """The totals of the calls that have ended, and the most called tools. A name with a slash is no tool."""
    totals = {"tools": 0, "calls": 0, "errors": 0, "denied": 0}

    def counted(tool: Json) -> Json:
        for name in totals:
            totals[name] += tool.get(name, 1)
        return tool

    bands = db.execute(_CALLS, (int(since * 1e6), to_text(sorted(excluded))))
    tools = (counted(_tool(name, list(own))) for name, own in groupby(bands, lambda row: row[0]))
    return totals, heapq.nlargest(MAX_GROUPS, tools, key=lambda tool: tool["calls"])


def _tool(name: str, bands: Sequence[Sequence[int]]) -> Json:
    timed = [(band[2], band[5]) for band in bands if band[1] is not None]
    return {
        "name": name,
        "calls": sum(band[2] for band in bands),
        "errors": sum(band[3] for band in bands),
        "denied": sum(band[4] for band in bands),
        "median_ms": _percentile(timed, 50),
        "p95_ms": _percentile(timed, 95),
    }


def _percentile(bands: Sequence[tuple[int, float]], percent: int) -> float | None:
    """By nearest rank, from ascending bands of a count and a mean in microseconds."""
    ranks = accumulate(count for count, _ in bands)
    wanted = sum(count for count, _ in bands) * percent
    reached = (mean for rank, (_, mean) in zip(ranks, bands, strict=True) if rank * 100 >= wanted)
    return next((round(mean / 1000, 3) for mean in reached), None)
