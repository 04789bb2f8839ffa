"""`history` and `docs`."""

from dataclasses import replace

import pytest

from keelson_mcp import Host, Refusal, Rib, RibContext
from keelson_mcp.contract.json import text_of
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.discovery import history
from tests.support import ROOT

LONG = "# Tide tables\n" + "High water at noon.\n" * 1500


@pytest.fixture
async def host(tmp_path):
    rib = Rib("lab")
    rib.folder = tmp_path
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "tides.md").write_text(LONG)

    @rib.tool(name="hidden")
    @rib.tool(name="command", operator_only=True)
    @rib.tool()
    async def say(ctx: RibContext, text: str) -> str:
        if text == "fail":
            raise Refusal("no_luck", "The disk is full.")
        return text[::-1]

    (tmp_path / "config.toml").write_text('[expose]\nhide = ["mcp__lab__hidden"]')
    async with Host(tmp_path, ribs=[rib]) as host:
        yield host


async def call(host, name, kind="client", cwd=None, **arguments):
    caller = replace(host.caller(cwd or host.home.root), kind=kind)
    return await host.core.executor.call(Call(name, arguments, caller))


async def calls(host, **arguments):
    return (await call(host, "mcp__host__history", **arguments))["structuredContent"]["calls"]


async def test_history_says_how_calls_ended(host):
    await call(host, "mcp__lab__say", text='Zoë said "東京"')
    await call(host, "mcp__lab__say", text="é" * 3000 + "x")
    with pytest.raises(Refusal):
        await call(host, "mcp__lab__say", text="fail")
    failed, long, first = await calls(host)
    assert (failed["status"], failed["arguments"], failed["result"]) == (
        "error",
        '{"text":"fail"}',
        "The disk is full.",
    )
    assert long["result"] == "x" + "é" * 299 + "…"
    assert await calls(host, contains='ZOË SAID "東') == [first]
    assert await calls(host, contains="disk") == await calls(host, status="error", tool="*say") == [failed]
    assert await calls(host, tool="say", limit=2) == [failed, long]
    for nothing in ("%", "content"):
        assert await calls(host, contains=nothing) == []


async def test_history_keeps_to_what_the_caller_may_see(host):
    await call(host, "mcp__lab__say", cwd=host.home.root / "docs", text="elsewhere")
    await call(host, "mcp__lab__command", "operator", text="a command")
    await call(host, "mcp__lab__hidden", "operator", text="hidden")
    assert await calls(host) == await calls(host, kind="model") == []
    assert [found["tool"] for found in await calls(host, kind="embedder")] == ["mcp__lab__hidden"]


async def test_erased_text_does_not_survive_in_history_s_own_row(host):
    await call(host, "mcp__lab__say", text="regrettable")
    assert "regrettable" in (await calls(host))[0]["arguments"]
    host.core.ledger.db.execute("UPDATE ledger SET preview = NULL WHERE name = 'mcp__lab__say'")
    assert host.core.ledger.db.execute("SELECT count(*) FROM ledger WHERE preview LIKE '%regrett%'").get == 0
    assert [(found["arguments"], found["status"]) for found in await calls(host)] == [(None, "ok")]


async def test_history_says_where_it_stopped(host, monkeypatch):
    monkeypatch.setattr(history, "STRIDE", 3)
    for number in range(5):
        await call(host, "mcp__lab__say", text=str(number))
    assert [found["result"] for found in await calls(host)] == list("43210")
    monkeypatch.setattr(history, "SECONDS", 0)
    assert "were not searched" in (await call(host, "mcp__host__history"))["structuredContent"]["note"]


async def test_docs_has_our_manual_and_each_rib_s(host):
    async def docs(**arguments):
        return text_of(await call(host, "mcp__host__docs", **arguments))

    assert {"- ribs: Writing a rib", "- lab/tides: Tide tables"} <= set((await docs()).splitlines())
    manual = (ROOT / "docs" / "ribs.md").read_text()
    assert (await docs(topic="ribs.md#blocks"))[:2000] == manual[:2000]
    pages = [await docs(topic="lab/tides", page=number) for number in (1, 2, 3)]
    assert "".join(page.partition("\n[Page")[0] for page in pages) == LONG
    for arguments, message in [
        ({"topic": "lab/tides", "page": 4}, "ends at page 3"),
        ({"topic": "workflow"}, "workflow-format"),
        ({"topic": "../README"}, "no topic"),
    ]:
        with pytest.raises(Refusal, match=message):
            await docs(**arguments)
