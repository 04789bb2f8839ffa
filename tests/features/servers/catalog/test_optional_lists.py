"""A server keeps its tools, whatever happens to its lists of resources and prompts."""

import asyncio
import threading

import pytest
from starlette.responses import JSONResponse, Response

from tests.support.remote import Scripted, reply, serving
from tests.support.waiting import eventually


@pytest.mark.parametrize("status", [401, 403, 404, 500])
def test_a_list_that_is_refused(keelson, status):
    server = Scripted()
    server.on["resources/list"] = lambda _: Response(status_code=status)
    with serving(server) as address:
        wire = keelson.configure({"r": {"url": f"http://{address}/mcp"}}).connect()
        assert "mcp__r__echo" in wire.names()
        assert wire.call("mcp__r__echo", text="hi") == "hi"


def test_a_slow_list_is_added_when_it_comes(keelson):
    server, ready = Scripted(), threading.Event()

    def slowly(seen):
        async def respond(*asgi):
            while not ready.is_set():
                await asyncio.sleep(0.02)
            await JSONResponse(reply(seen.message, {"resources": [{"name": "late", "uri": "a:b"}]}))(*asgi)

        return respond

    server.on["resources/list"] = slowly
    with serving(server) as address:
        wire = keelson.configure({"r": {"url": f"http://{address}/mcp"}}).connect()
        eventually(lambda: "mcp__r__echo" in wire.names())
        ready.set()
        eventually(lambda: "late" in [each["name"] for each in wire.request("resources/list")["resources"]])
