"""One end of a JSON-RPC conversation: it matches replies to requests, and carries cancellation both ways.

It serves both sides of the host, towards clients and towards servers, and knows no other MCP method.
"""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.protocol import large_json
from keelson_mcp.protocol.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    PARSE_ERROR,
    RpcError,
    id_in_use,
)
from keelson_mcp.protocol.framing import Batch, Malformed

Send = Callable[[Json], None]
RequestId = int | str
MAX_SERVING = 10_000
logger = logging.getLogger(__name__)


@dataclass(slots=True)
class RpcRequest:
    id: RequestId
    method: str
    params: Json
    send: Send
    """Sends this request's reply, and any message about the request before that."""


def is_request(message: Json) -> bool:
    return "method" in message and "id" in message


def notification(method: str, params: Json | None = None) -> Json:
    return {"jsonrpc": "2.0", "method": method} | ({} if params is None else {"params": params})


def failure(id: RequestId | None, error: RpcError) -> Json:
    return {"jsonrpc": "2.0", "id": id, "error": error.to_wire()}


def _as_rpc_error(error: Exception) -> RpcError:
    if isinstance(error, RpcError):
        return error
    if isinstance(error, Refusal):
        mistaken = error.code == "bad_arguments" or error.code.startswith("unknown_")
        return RpcError(INVALID_PARAMS if mistaken else INTERNAL_ERROR, str(error), {"code": error.code})
    logger.error("a request failed", exc_info=error)
    return RpcError(
        INTERNAL_ERROR, f"keelson-mcp failed with {type(error).__name__}; see logs/host.log in its home."
    )


class Peer:
    def __init__(
        self,
        send: Send,
        on_request: Callable[[RpcRequest], Awaitable[Json]],
        on_notification: Callable[[str, Json], None],
    ) -> None:
        self.send = send
        self.serving: dict[RequestId, asyncio.Task[None]] = {}
        self._on_request = on_request
        self._on_notification = on_notification
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[Any, asyncio.Future[Json]] = {}
        # A random start, so that a late reply to the previous host matches none of our requests.
        self._last_id = random.getrandbits(30)
        self._closed: Exception | None = None

    def next_id(self) -> int:
        self._last_id += 1
        return self._last_id

    async def request(
        self, method: str, params: Json, *, id: int | None = None, via: Send | None = None
    ) -> Json:
        """Send a request and wait for its result. Cancelling this sends a cancellation."""
        if self._closed is not None:
            raise self._closed
        id, send = id or self.next_id(), via or self.send
        reply: asyncio.Future[Json] = self._loop.create_future()
        self._waiting[id] = reply
        try:
            send({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
            return await reply
        except asyncio.CancelledError:
            if reply.cancelled() and self._closed is None and method not in ("initialize", "server/discover"):
                send(notification("notifications/cancelled", {"requestId": id}))
            raise
        finally:
            del self._waiting[id]

    def fail(self, id: object, error: Exception) -> bool:
        """End one of our requests with an error. Returns whether it was waiting."""
        reply = self._waiting.get(id)
        if reply is None or reply.done():
            return False
        reply.set_exception(error)
        return True

    def receive(self, message: Json | Malformed, send: Send | None = None) -> None:
        """Handle one message. A request is answered through `send`, if one is given."""
        send = send or self.send
        if self._closed is not None:
            return
        if isinstance(message, Malformed):
            if not message.is_reply:
                send(failure(message.id, message.error))
            else:
                self.fail(
                    self._own_id(message.id),
                    Refusal("bad_reply", f"The reply was refused: {message.problem}."),
                )
        elif "method" not in message:
            self._resolve(message)
        elif "id" in message:
            self._start_serving(
                RpcRequest(message["id"], message["method"], message.get("params") or {}, send)
            )
        elif message["method"] == "notifications/cancelled":
            self.cancel((message.get("params") or {}).get("requestId"))
        else:
            self._on_notification(message["method"], message.get("params") or {})

    def receive_batch(self, batch: Batch, send: Send | None = None) -> asyncio.Future[Any]:
        """Handle each member, and send the replies as one array. The future is done once that is sent."""
        send, replies, before = send or self.send, list[Json](), set(self.serving.values())

        def collect(message: Json) -> None:
            (send if "method" in message else replies.append)(message)

        def answer(_: object) -> None:
            if replies and self._closed is None:
                send(large_json.EncodedBatch(replies))

        for member in batch.members:
            self.receive(member, collect)
        served = asyncio.gather(*(set(self.serving.values()) - before), return_exceptions=True)
        served.add_done_callback(answer)
        return served

    def cancel(self, id: object) -> None:
        """Stop serving a request. It gets no reply."""
        if isinstance(id, int | str) and (task := self.serving.pop(id, None)):
            task.cancel()

    def close(self, error: Exception) -> None:
        """The other end is gone: our requests fail with `error`, and its own are cancelled."""
        self._closed = self._closed or error
        for id in list(self._waiting):
            self.fail(id, error)
        for id in list(self.serving):
            self.cancel(id)

    def _own_id(self, id: object) -> int | None:
        """The request that a reply is for. Some peers stringify ids, or omit an id they cannot read."""
        if type(id) is int:
            return id
        if id is None:
            return next(iter(self._waiting)) if len(self._waiting) == 1 else None
        return int(id) if isinstance(id, str) and id.isdecimal() and len(id) < 20 else None

    def _resolve(self, message: Json) -> None:
        id = self._own_id(message.get("id"))
        if message.get("error") is not None:
            error = RpcError.from_wire(message["error"])
            # Without an id, "method not found" is a mistaken reply to a notification.
            if message.get("id") is not None or error.code in (PARSE_ERROR, INVALID_REQUEST):
                self.fail(id, error)
        elif message.get("id") is not None and (reply := self._waiting.get(id)) and not reply.done():
            reply.set_result(message["result"])

    def _start_serving(self, request: RpcRequest) -> None:
        if request.id in self.serving:
            request.send(failure(request.id, id_in_use(request.id)))
        elif len(self.serving) >= MAX_SERVING:
            problem = f"{MAX_SERVING} requests are running, which is the limit. Wait for some to end."
            request.send(failure(request.id, RpcError(INTERNAL_ERROR, problem)))
        else:
            self.serving[request.id] = self._loop.create_task(self._serve(request))

    async def _serve(self, request: RpcRequest) -> None:
        try:
            result = await self._on_request(request)
            reply = {"jsonrpc": "2.0", "id": request.id, "result": result}
            if large_json.is_long(result):
                async with large_json.ordering_lock(self):
                    reply = await large_json.in_thread(large_json.Encoded, reply)
        except Exception as error:
            reply = failure(request.id, _as_rpc_error(error))
        if self.serving.get(request.id) is asyncio.current_task(self._loop):
            del self.serving[request.id]
            request.send(reply)
