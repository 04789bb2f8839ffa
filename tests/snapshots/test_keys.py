import asyncio
from typing import Any

import pytest

from keelson_mcp import Host, Refusal, Rib, RibContext
from keelson_mcp.snapshots.frame import MAX_FRAME_BYTES
from keelson_mcp.snapshots.keys import MAX_UNDECLARED_KEYS
from tests.support.waiting import PATIENCE_S

KEY = "rib:t:now"


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
def rib():
    rib = Rib("t")

    @rib.tool()
    async def put(ctx: RibContext, key: str, value: Any) -> Any:
        await ctx.publish(key, value)
        return {"read": await ctx.snapshot(key)}

    return rib


async def test_a_failure_keeps_the_last_good_frame_and_only_a_change_is_a_version(tmp_path, rib):
    script = [{"n": 1}, {"n": 1}, OSError("offline"), {"kind": "table", "rows": 3}, {"n": 1}]

    @rib.snapshot(KEY)
    async def compose(ctx: RibContext) -> Any:
        if isinstance(step := script.pop(0), Exception):
            raise step
        return step

    async with Host(tmp_path, ribs=[rib]) as host:
        assert len(script) == 5
        frames = [await host.core.snapshots.read(KEY, host.caller())]
        while script:
            await host.core.snapshots.recompose(KEY).wait()
            frames.append(
                await host.core.snapshots.read(KEY, host.caller())
                if not script
                else host.core.snapshots.latest(KEY)
            )
    assert [frame.version for frame in frames] == [1, 1, 2, 3, 4]
    assert [frame.heading()["stale"] for frame in frames] == [False, False, True, True, False]
    assert [frame.data for frame in frames] == [{"n": 1}] * 5
    assert "offline" in frames[2].error and "cannot be drawn" in frames[3].error


async def test_requests_during_a_run_share_one_fresh_run(tmp_path, rib):
    runs, go = [], asyncio.Event()

    @rib.snapshot(KEY)
    async def compose(ctx: RibContext) -> int:
        runs.append(ctx.caller)
        await go.wait()
        return len(runs)

    async with Host(tmp_path, ribs=[rib]) as host:
        readers = asyncio.gather(*(host.core.snapshots.read(KEY, host.caller()) for _ in range(5)))
        await until(lambda: runs)
        asked = [host.core.snapshots.recompose(KEY) for _ in range(50)]
        go.set()
        await asyncio.gather(readers, *(event.wait() for event in asked))
        assert host.core.snapshots.latest(KEY).data == 2
    assert [(caller.kind, caller.project) for caller in runs] == [("host", None)] * 2


async def test_a_composer_that_always_asks_for_its_own_key_runs_once_more(tmp_path, rib):
    @rib.snapshot(KEY)
    async def compose(ctx: RibContext) -> int:
        await ctx.recompose(KEY)
        return (await ctx.snapshot(KEY) or 0) + 1

    async with Host(tmp_path, ribs=[rib]) as host:
        await host.core.snapshots.read(KEY, host.caller())
        await until(lambda: host.core.snapshots.latest(KEY).version >= 2)
        await asyncio.sleep(0.1)
        assert host.core.snapshots.latest(KEY).data == 2


async def test_a_cadence_runs_only_while_someone_watches(tmp_path, rib):
    runs, seen = [], []

    @rib.snapshot(KEY, every=0.1)
    async def compose(ctx: RibContext) -> int:
        runs.append(None)
        return len(runs)

    async with Host(tmp_path, ribs=[rib]) as host:
        await asyncio.sleep(0.15)
        assert not runs
        stop = host.core.snapshots.watch(KEY, host.caller(), lambda: seen.append(None))
        await until(lambda: len(seen) >= 3)
        stop()
        await asyncio.sleep(0.05)
        seen = len(runs)
        await asyncio.sleep(0.25)
        assert len(runs) == seen
        assert (await host.core.snapshots.read(KEY, host.caller())).data == seen + 1


async def test_a_rib_publishes_to_its_own_keys_within_bounds(tmp_path, rib):
    async with Host(tmp_path, ribs=[rib, Rib("tt")]) as host:

        async def put(key, value=1):
            try:
                return (await host.call("mcp__t__put", {"key": key, "value": value}))["structuredContent"]
            except Refusal as refusal:
                return refusal.code

        assert [await put(key) for key in ("rib:tt", "rib:host:clock", "t", "rib:t:a b")] == ["denied"] * 4
        assert await put("rib:t:big", "x" * MAX_FRAME_BYTES) == "too_large"
        assert await put("rib:t:bad", {"kind": "markdown"}) == "bad_view"
        for number in range(MAX_UNDECLARED_KEYS):
            assert await put(f"rib:t:{number}", [number]) == {"read": [number]}
        assert await put("rib:t") == "too_many_keys"
        assert len(host.core.snapshots.keys(host.caller())) == MAX_UNDECLARED_KEYS


async def test_a_key_goes_with_its_rib_and_its_watchers_stay_for_the_next(tmp_path, rib):
    @rib.snapshot(KEY)
    async def compose(ctx: RibContext) -> str:
        return "here"

    async with Host(tmp_path, ribs=[rib]) as host:
        source, snapshots = host.core.registry.ribs()["t"], host.core.snapshots
        snapshots.watch(KEY, host.caller(), lambda: None)
        await until(lambda: snapshots.latest(KEY).data)
        host.core.registry.remove("t")
        assert (snapshots.keys(host.caller()), snapshots.latest(KEY).data) == ([], None)
        host.core.registry.add(source)
        await until(lambda: snapshots.latest(KEY).data == "here")
        assert snapshots.latest(KEY).version > 1
