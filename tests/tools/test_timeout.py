import asyncio

import pytest

from keelson_mcp import Refusal, Rib, RibContext
from keelson_mcp.testing import trial

pytestmark = pytest.mark.anyio


async def test_a_tool_that_times_out_can_await_in_its_clean_up():
    rib, cleaned = Rib("slow"), []

    @rib.tool(timeout=0.01)
    async def hang(ctx: RibContext) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    async with trial(rib) as host:
        with pytest.raises(Refusal, match="timed out after"):
            await host.call("hang")
    assert cleaned


async def test_a_tools_own_timeout_error_is_a_failure():
    rib = Rib("slow")

    @rib.tool()
    async def give_up(ctx: RibContext) -> None:
        raise TimeoutError

    async with trial(rib) as host:
        with pytest.raises(Refusal) as refused:
            await host.call("give_up")
    assert refused.value.code == "tool_failed"
