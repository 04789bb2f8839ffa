"""A remote server changes its tools by itself, and a client that has called nothing is told."""

import asyncio
import json

import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse

from tests.support.remote import Scripted, reply, serving
from tests.support.waiting import eventually
from tests.support.wire import STATELESS


@pytest.mark.parametrize(("stateless", "announced"), [(True, True), (False, True), (True, False)])
def test_a_list_change_reaches_a_subscribed_client(keelson, stateless, announced):
    """A change that is not `announced` happens while the server's stream is down."""
    server, names = Scripted(), ["first"]

    async def listen(id):
        def event(method):
            meta = {"io.modelcontextprotocol/subscriptionId": id}
            return f"data: {json.dumps({'jsonrpc': '2.0', 'method': method, 'params': {'_meta': meta}})}\n\n"

        yield event("notifications/subscriptions/acknowledged")
        known = len(names)
        while len(names) == known:
            await asyncio.sleep(0.02)
        if announced:
            yield event("notifications/tools/list_changed")
            await asyncio.Event().wait()

    about = {"supportedVersions": [STATELESS], "capabilities": {"tools": {"listChanged": True}}}
    server.on = {
        "initialize": lambda seen: Response(status_code=400),
        "server/discover": lambda seen: JSONResponse(reply(seen.message, about)),
        "tools/list": lambda seen: JSONResponse(reply(seen.message, {"tools": [{"name": n} for n in names]})),
        "subscriptions/listen": lambda seen: StreamingResponse(
            listen(seen.message["id"]), media_type="text/event-stream"
        ),
    }
    with serving(server) as address:
        wire = keelson.configure({"a": {"url": f"http://{address}/mcp"}}).connect(stateless=stateless)
        assert "mcp__a__first" in wire.names()
        if stateless:
            wire.send("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
        # Once for the catalog, and once on the connection that stays.
        eventually(lambda: len(server.all("tools/list")) == 2)
        names.append("second")
        wire.hear("tools/list_changed")
        eventually(lambda: "mcp__a__second" in wire.names())
