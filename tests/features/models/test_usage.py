"""The usage report, over rows that the test writes."""

import math
import random
import time

import pytest

from keelson_mcp import Host
from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.tool import Call
from keelson_mcp.ledger import ledger
from keelson_mcp.ledger.chain import summarize
from keelson_mcp.projects.detect import find_project
from tests.support.features import servers_of
from tests.support.keelson import faulty


async def ask(host, keelson, name="usage_report", **arguments):
    caller = Caller("operator", "cli", find_project(keelson.project), keelson.env)
    return (await host.core.executor.call(Call(f"mcp__host__{name}", arguments, caller)))["structuredContent"]


async def test_tokens_are_added_up_by_window_and_group_and_the_chart_agrees(keelson):
    async with Host(keelson.home) as host:
        for hours, turn, provider, workflow, spent in [
            (0, "a", "p", None, (10, 1, 100, 0)),
            (23, "a", "p", None, (20, 2, 0, 5)),
            (25, "b", "q", "ship", (400, 4, 0, 0)),
            (24 * 31, "c", "q", "ship", (9000, 0, 0, 0)),
        ]:
            row = (time.time() - hours * 3600, turn, provider, *spent, workflow)
            host.core.ledger.db.execute(
                "INSERT INTO usage (at, turn, provider, input, output, cache_read, cache_write, workflow,"
                " trace, project, model) VALUES (?, ?, ?, ?, ?, ?, ?, ?, 't', '/sea/.git', 'm')",
                row,
            )

        async def groups(by, window):
            rows = (await ask(host, keelson, by=by, window=window))["by"][by]
            return [(row["name"], row["turns"], row["total"]) for row in rows]

        assert await groups("provider", "24h") == [("p", 1, 138)]
        assert await groups("workflow", "7d") == [("ship", 1, 404), (None, 1, 138)]
        assert await groups("project", "30d") == [("/sea", 2, 542)]
        for window, total in [("24h", 138), ("30d", 542)]:
            chart = (await ask(host, keelson, "usage", window=window))["sections"][1]
            assert sum(map(sum, chart["series"].values())) == total


async def test_calls_are_counted_and_timed_to_within_two_percent(keelson, monkeypatch):
    seeded, now = random.Random(1), time.time_ns()
    took = sorted(round(seeded.lognormvariate(9, 2)) + 1 for _ in range(1001))
    async with Host(keelson.home) as host:

        def record(name, status, microseconds, at=now):
            monkeypatch.setattr(ledger, "time_ns", lambda: at - microseconds * 1000)
            id = host.core.ledger.intent(
                name, actor="client:c", project=None, trace="t", parent=None, payload=b""
            )
            monkeypatch.setattr(ledger, "time_ns", lambda: at)
            host.core.ledger.outcome(id, status, summarize(b""))

        record("mcp__sea__tide", "ok", 1, at=now - 8 * 86400 * 10**9)
        for number, microseconds in enumerate(took):
            record("mcp__sea__tide", "ok" if number % 100 else "error", microseconds)
        for name in ("mcp__sea__sail", "mcp__sea__resources/read", "mcp__host__chat_turn"):
            record(name, "denied", 5)
        report = await ask(host, keelson)
    assert report["calls"] == {"tools": 2, "calls": 1002, "errors": 11, "denied": 1}
    tide, sail = report["tools"]
    assert tide["median_ms"] == pytest.approx(took[500] / 1000, rel=0.02)
    assert tide["p95_ms"] == pytest.approx(took[math.ceil(0.95 * 1001) - 1] / 1000, rel=0.02)
    assert (sail["denied"], sail["median_ms"]) == (1, None)


async def test_a_tool_lists_cost_comes_from_its_stored_catalog(keelson):
    keelson.configure({"sea": faulty("sea")})

    async def cost(host):
        found = next(cost for cost in (await ask(host, keelson))["context"] if cost["id"] == "sea")
        assert servers_of(host).get("sea").describe(host.caller(keelson.project))["state"] == "idle"
        return found

    async with Host(keelson.home) as host:
        assert (await cost(host))["bytes"] is None
        names = [t["name"] for t in await host.tools(cwd=keelson.project) if t["name"].startswith("mcp__sea")]
    async with Host(keelson.home) as host:
        found = await cost(host)
    assert found["tools"] == len(names) > 0
    assert found["bytes"] > len("".join(names))
    assert found["estimated_tokens"] == round(found["bytes"] / 4)
