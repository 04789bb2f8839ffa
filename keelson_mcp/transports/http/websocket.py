"""MCP over WebSocket: one session per connection, and one JSON-RPC message per text frame."""

import asyncio
import contextlib

from starlette.types import Receive, Scope, Send

from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.protocol.framing import EDGE_BYTES, read, too_large
from keelson_mcp.transports.http.clients import HttpClients
from keelson_mcp.transports.http.outbox import Outbox

GOING_AWAY = 1001


class WebSockets:
    def __init__(self, clients: HttpClients) -> None:
        self._clients = clients

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._clients.connect(scope, "websocket") as client, client.listening() as outbox:
            await receive()
            subprotocol = "mcp" if "mcp" in scope["subprotocols"] else None
            await send({"type": "websocket.accept", "subprotocol": subprotocol})
            writer = asyncio.create_task(_write(outbox, send))
            writer.add_done_callback(lambda _: outbox.close())
            try:
                while (event := await receive())["type"] == "websocket.receive":
                    await outbox.drain()
                    frame = event["text"].encode() if "text" in event else event["bytes"]
                    if len(frame) > MAX_MESSAGE_BYTES:
                        client.session.receive(too_large(frame[:EDGE_BYTES], frame[-EDGE_BYTES:]))
                    else:
                        client.session.receive(await read(frame))
            finally:
                writer.cancel()


async def _write(outbox: Outbox, send: Send) -> None:
    with contextlib.suppress(OSError):  # The client has gone, which the reader notices too.
        while outbox.waiting or not outbox.closed:
            if outbox.waiting:
                await send({"type": "websocket.send", "text": outbox.take().decode()})
            else:
                await outbox.wait()
        await send({"type": "websocket.close", "code": GOING_AWAY})
