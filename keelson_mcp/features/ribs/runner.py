"""The rib's side of its process: it loads the rib and serves the host's requests.

The rib's code runs in this process too, so nothing here is trusted. The host checks everything it receives.
"""

import asyncio
import os
import re
import sys
import traceback
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from pydantic_core import to_jsonable_python

from keelson_mcp.contract.caller import Caller, NoChannel, Project
from keelson_mcp.contract.in_process import InProcess
from keelson_mcp.contract.json import Json, decode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.ribs.errors import from_refusal, to_refusal
from keelson_mcp.protocol.errors import METHOD_NOT_FOUND, RpcError
from keelson_mcp.protocol.framing import Lines, parse
from keelson_mcp.protocol.large_json import json_of
from keelson_mcp.protocol.peer import Peer, RpcRequest, notification

GROUP = "keelson.ribs"


@dataclass
class _Progress(NoChannel):
    request: RpcRequest

    def notify(self, method: str, params: Json) -> None:
        self.request.send(notification(method, params | {"progressToken": self.request.id}))


class _Session(asyncio.Protocol):
    """The connection to the host, which is also the rib's `HostLink`."""

    def __init__(self, rib: Rib, package: metadata.Distribution, replies: int, data: Path) -> None:
        self.data = data
        self.ended = asyncio.Event()
        self._rib, self._package = rib, package
        self._replies = os.fdopen(replies, "wb")
        self._lines = Lines()
        self._peer = Peer(self._send, self._serve, lambda method, params: None)
        self._runner = InProcess(rib, self)

    def data_received(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            self._peer.receive(parse(line))

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()

    def _send(self, message: Json) -> None:
        # Write directly, so that progress gets out of a thread or a function that is about to block the loop.
        self._replies.write(json_of(message) + b"\n")
        self._replies.flush()

    async def request(self, service: str, call: Call, params: Json) -> Any:
        asked = {"service": service, "ticket": call.extra.get("ticket"), "params": params}
        try:
            return (await self._peer.request("rib/use", to_jsonable_python(asked)))["value"]
        except RpcError as error:
            raise to_refusal(error) from None

    async def _serve(self, request: RpcRequest) -> Json:
        try:
            match request.method:
                case "initialize" | "ping":
                    return {}
                case "rib/describe":
                    return self._describe()
                case "rib/call":
                    return await self._call(request)
                case "rib/stop":
                    await self._runner.close()
                    return {}
        except Refusal as refusal:
            raise from_refusal(refusal) from None
        except Exception as error:
            traceback.print_exc()
            name = request.params.get("name", request.method)
            message = f"{name} of the rib {self._rib.id} failed: {type(error).__name__}: {error}"
            raise from_refusal(Refusal("tool_failed", message)) from None
        raise RpcError(METHOD_NOT_FOUND, f"Method not found: {request.method}")

    def _describe(self) -> Json:
        origin = decode(self._package.read_text("direct_url.json") or "{}")
        return {
            "package": self._package.name,
            "version": self._package.version,
            "commit": origin.get("vcs_info", {}).get("commit_id"),
            "manifest": to_jsonable_python(self._rib.manifest()),
        }

    async def _call(self, request: RpcRequest) -> Json:
        params = request.params
        project = (known := params["project"]) and Project(known["id"], Path(known["checkout"]))
        caller = Caller(params["kind"], params["caller"], project, os.environ)
        extra = {"ticket": params["ticket"]}
        call = Call(params["as"], params["arguments"], caller, _Progress(request), extra, params["trace"])
        call.depth = params["depth"]
        return await self._runner.invoke(params["name"], call, hook=params["hook"])


def _canonical(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _load() -> tuple[Rib, metadata.Distribution]:
    found = [(point, point.dist) for point in metadata.entry_points(group=GROUP) if point.dist]
    if len(found) > 1:  # A rib may use another's package as a library.
        required = {_canonical(name) for dist in metadata.distributions() for name in dist.requires or ()}
        found = [(point, package) for point, package in found if _canonical(package.name) not in required]
    if len(found) != 1:
        message = f"Its package has {len(found)} entry points in the group {GROUP}, and must have one."
        remedy = f'In pyproject.toml, write `ID = "MODULE:rib"` under [project.entry-points."{GROUP}"].'
        raise Refusal("bad_rib", message, remedy)
    point, package = found[0]
    if not isinstance(rib := point.load(), Rib):
        raise Refusal("bad_rib", f"Its entry point {point.value} is a {type(rib).__name__}, not a Rib.")
    return rib, package


def run(requests: int, replies: int, data: Path) -> NoReturn:
    """Serve this venv's rib until the host closes the pipe."""
    try:
        rib, package = _load()
    except Refusal as refusal:
        sys.exit(str(refusal))

    async def serve() -> NoReturn:
        session = _Session(rib, package, replies, data)
        await asyncio.get_running_loop().connect_read_pipe(lambda: session, os.fdopen(requests, "rb", 0))
        await session.ended.wait()
        os._exit(0)  # Do not wait for the rib's threads and tasks. Its `stop` hook should end them.

    asyncio.run(serve())
