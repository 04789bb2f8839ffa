"""The host's side of one rib's process. The host, never the rib, decides a request's caller and project."""

import asyncio
import contextlib
import contextvars
import re
import secrets
import time
from collections.abc import Iterator

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.context import HostLink
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.ribs.errors import from_refusal, to_refusal
from keelson_mcp.features.servers.health import Health
from keelson_mcp.features.servers.instance import Instance
from keelson_mcp.features.servers.local.child import ChildTarget
from keelson_mcp.features.servers.mcp_client import McpClient
from keelson_mcp.protocol.errors import METHOD_NOT_FOUND, RpcError
from keelson_mcp.protocol.peer import RpcRequest
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.system.tasks import Tasks

GRACE_SECONDS = 2
"""How long the rib's event loop may stay unresponsive after a call's time limit."""
STOP_SECONDS = 5
MAX_REQUESTS = 256
ENTRY = ServerEntry(command="rib")
"""A rib is supervised like a server with default settings."""


def reworded(refusal: Refusal) -> Refusal:
    """Say "rib" where the supervisor's message says "server"."""
    if not refusal.code.startswith("server_"):
        return refusal
    return Refusal(refusal.code, re.sub(r"^The server ", "The rib ", refusal.message), refusal.remedy)


@contextlib.contextmanager
def as_rib() -> Iterator[None]:
    try:
        yield
    except RpcError as error:
        raise reworded(to_refusal(error)) from None
    except Refusal as refusal:
        raise reworded(refusal) from None


class RibProcess:
    """`own_caller` makes the rib's requests between calls. It has no project and no channel."""

    def __init__(
        self, target: ChildTarget, host: HostLink, own_caller: Caller, health: Health, tasks: Tasks
    ) -> None:
        id = self._id = target.id
        self.instance = Instance(id, id, ENTRY, target, health, tasks, lambda catalog: None, self._serve)
        self.used = time.monotonic()
        self._log, self._host, self._own_caller, self._health, self._tasks = (
            target.log,
            host,
            own_caller,
            health,
            tasks,
        )
        self._calls: dict[str, tuple[Call, contextvars.Context]] = {}
        self._requests = 0
        self._probe: asyncio.Task[None] | None = None
        self._call_ended = asyncio.Event()

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    async def invoke(self, name: str, call: Call, hook: bool, seconds: float) -> Json:
        ticket, caller, deadline = secrets.token_hex(8), call.caller, time.monotonic() + seconds
        project = caller.project and {"id": caller.project.id, "checkout": str(caller.project.checkout)}
        params = {"name": name, "hook": hook, "as": call.name, "arguments": call.arguments, "ticket": ticket}
        params |= {"kind": caller.kind, "caller": caller.name, "project": project}
        params |= {"trace": call.trace, "depth": call.depth}
        self._calls[ticket] = call, contextvars.copy_context()
        try:
            if self._probe:
                await asyncio.wait([self._probe])  # A stuck process would take this call down with it.
            with as_rib():
                await self.instance.start(prefer_stateless=False)
                return await self.instance.forward("rib/call", params, call)
        except asyncio.CancelledError:
            if (client := self.instance.client) and not self._probe:
                self._probe = self._tasks.start(self._kill_if_stuck(client, name, deadline))
            raise
        finally:
            del self._calls[ticket]
            self.used = time.monotonic()
            self._call_ended.set()

    async def _kill_if_stuck(self, client: McpClient, name: str, deadline: float) -> None:
        try:
            async with asyncio.timeout(max(deadline - time.monotonic(), 0) + GRACE_SECONDS):
                with contextlib.suppress(RpcError, Refusal):
                    await client.ask("ping", {})
        except TimeoutError:
            message = f"The rib {self._id} blocked its event loop past the bound of {name}, and was killed."
            self._log.note(message)
            await self.instance.stop()
            self._health.failed(Refusal("rib_blocked", message, "Its next call starts it again."))
        finally:
            self._probe = None

    async def _serve(self, request: RpcRequest) -> Json:
        service, params = request.params.get("service"), request.params.get("params")
        if request.method != "rib/use" or not isinstance(service, str) or not isinstance(params, dict):
            raise RpcError(METHOD_NOT_FOUND, f"Method not found: {request.method[:100]}")
        between_calls = Call(f"mcp__{self._id}__", {}, self._own_caller), contextvars.Context()
        call, context = self._calls.get(str(request.params.get("ticket")), between_calls)
        self._requests += 1
        try:
            if self._requests > MAX_REQUESTS:
                raise Refusal("too_many_requests", f"A rib may have {MAX_REQUESTS} requests open at once.")
            # Run it in the call's context, as for an embedded rib.
            work = asyncio.create_task(self._host.request(service, call, params), context=context.copy())
            return {"value": await work}
        except Refusal as refusal:
            raise from_refusal(refusal) from None
        finally:
            self._requests -= 1

    async def drain(self) -> None:
        """Stop once no call is in flight."""
        while self._calls:
            self._call_ended.clear()
            await self._call_ended.wait()
        await self.stop()

    async def stop(self) -> None:
        try:
            if client := self.instance.client:
                async with asyncio.timeout(STOP_SECONDS):
                    await client.ask("rib/stop", {})
        except (RpcError, Refusal, TimeoutError) as error:
            self._log.note(f"its stop hook did not finish: {str(error) or 'it took too long'}")
        finally:
            await self.instance.stop()
