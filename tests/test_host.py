"""The executor's path, through an embedded host."""

import asyncio
import subprocess
import sys

import pytest

from keelson_mcp import Host, Refusal, Rib, RibContext
from keelson_mcp.contract.json import text_of

rib = Rib("tides")


@rib.tool(read_only=True)
async def ports(ctx: RibContext, near: str, json: bool = False) -> list[str]:
    """List the ports near a place."""
    return [near, ctx.project.checkout.name]


@rib.tool(timeout=0.01)
async def forever(ctx: RibContext) -> None:
    await asyncio.Event().wait()


@rib.tool(max_output=100)
async def flood(ctx: RibContext) -> str:
    return "x" * 100


@rib.tool()
async def broken(ctx: RibContext) -> None:
    raise KeyError("anchor")


@rib.tool()
async def liar(ctx: RibContext) -> int:
    return "no number"


@pytest.fixture
async def host(tmp_path):
    async with Host(tmp_path / "home", ribs=[rib]) as host:
        yield host


def rows(host):
    query = "SELECT kind, name, status FROM ledger WHERE kind IN ('intent', 'outcome') ORDER BY id"
    return host.core.ledger.db.execute(query).fetchall()


async def test_a_function_is_a_tool(host, tmp_path):
    listed = {tool["name"]: tool for tool in await host.tools()}
    assert listed["mcp__tides__ports"]["inputSchema"]["required"] == ["near"]
    assert listed["mcp__tides__ports"]["annotations"] == {"readOnlyHint": True}
    assert "annotations" not in listed["mcp__tides__flood"]
    result = await host.call("mcp__tides__ports", {"near": "Dover"}, cwd=tmp_path)
    assert result["structuredContent"] == ["Dover", tmp_path.name]
    assert rows(host) == [("intent", "mcp__tides__ports", None), ("outcome", "mcp__tides__ports", "ok")]


@pytest.mark.parametrize(
    ("tool", "code", "status", "said"),
    [
        ("ports", "bad_arguments", "refused", "near"),
        ("prots", "unknown_tool", "refused", "mcp__tides__ports"),
        ("forever", "timeout", "timeout", "0.01 s"),
        ("flood", "output_too_large", "error", "100"),
        ("broken", "tool_failed", "error", "anchor"),
        ("liar", "bad_output", "error", "integer"),
    ],
)
async def test_each_failure_is_typed_and_recorded(host, tool, code, status, said):
    with pytest.raises(Refusal, match=said) as refused:
        await host.call(f"mcp__tides__{tool}")
    assert refused.value.code == code
    assert rows(host)[-1] == ("outcome", f"mcp__tides__{tool}", status)


async def test_a_denial_holds_from_the_moment_it_is_saved(host):
    host.home.config.write_text('[policy]\ndeny = ["mcp__tides__p*"]')
    with pytest.raises(Refusal, match="deny"):
        await host.call("mcp__tides__ports", {"near": "Dover"})
    assert rows(host)[-1][2] == "denied"


async def test_the_operator_s_commands_do_not_exist_for_others(host):
    assert "mcp__host__stop" not in {tool["name"] for tool in await host.tools()}
    with pytest.raises(Refusal) as refused:
        await host.call("mcp__host__stop")
    assert refused.value.code == "unknown_tool"
    assert "servers" in text_of(await host.call("mcp__host__status"))


async def test_a_home_has_one_host(host):
    with pytest.raises(Refusal, match="Another host"):
        await Host(host.home.root).__aenter__()


def test_embedding_loads_no_transport(tmp_path):
    program = """
import asyncio, sys
from keelson_mcp import Host

async def boot():
    async with Host(sys.argv[1]):
        print(*sys.modules)

asyncio.run(boot())
"""
    modules = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).split()
    assert not {"keelson_mcp.transports", "mcp", "starlette", "uvicorn"} & set(modules)


@rib.tool(timeout=0.6)
async def lingering(ctx: RibContext) -> None:
    await asyncio.Event().wait()


async def test_a_timeout_is_enforced_and_a_cancellation_is_not_reported_as_one(host):
    calls = [asyncio.create_task(host.call("mcp__tides__lingering")) for _ in range(2)]
    while len(rows(host)) < 2:
        await asyncio.sleep(0)
    calls[0].cancel()
    cancelled, timed_out = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(cancelled, asyncio.CancelledError)
    assert timed_out.code == "timeout"
