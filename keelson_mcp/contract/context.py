"""The context that a rib's function receives as its first argument.

Every request to the host goes through one `HostLink`, so a rib behaves the same confined in its own
process, embedded in the host, or under test.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from pydantic_core import to_jsonable_python

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.memory import EntryType, Scope
from keelson_mcp.contract.provider import Effort, Notice, Reply, ToolUse
from keelson_mcp.contract.tool import Call


class HostLink(Protocol):
    """One rib's access to the host."""

    @property
    def data(self) -> Path: ...

    async def request(self, service: str, call: Call, params: Json) -> Any:
        """Use a service on behalf of a call in flight. Raises `Refusal`."""


class RibContext:
    def __init__(self, call: Call, host: HostLink, *, starting: bool = False) -> None:
        self.call = call
        self._starting = starting
        self._host = host

    @property
    def caller(self) -> Caller:
        return self.call.caller

    @property
    def project(self) -> Project | None:
        """The caller's project, if it has one."""
        return self.call.caller.project

    @property
    def data(self) -> Path:
        """The rib's data folder. It is kept when the rib is updated or removed."""
        return self._host.data

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Report progress to the caller."""
        params = {"progress": done, "total": total, "message": message}
        self.call.channel.notify("notifications/progress", {k: v for k, v in params.items() if v is not None})

    async def _use(self, service: str, **params: object) -> Any:
        return await self._host.request(service, self.call, params)

    async def secret(self, name: str) -> str:
        """The credential that the operator set as `rib_<id>_<name>`."""
        return str(await self._use("secret", name=name))

    async def call_tool(self, name: str, arguments: Json | None = None) -> Json:
        """Call one of the rib's own tools, or one that the operator granted it. Returns the MCP result."""
        return dict(await self._use("call_tool", name=name, arguments=arguments or {}))

    async def remember(self, text: str, *, type: EntryType = "lesson", scope: Scope | None = None) -> Json:
        """Save evidence for later, if the rib was granted memory's `remember` tool."""
        return dict(await self._use("remember", text=text, type=type, scope=scope))

    async def recall(self, query: str, *, limit: int = 5) -> list[Json]:
        """Return the memories that match, best first, if the rib was granted memory's `recall` tool."""
        return list(await self._use("recall", query=query, limit=limit))

    async def run_workflow(self, name: str, inputs: Json | None = None) -> Any:
        """Run one of the rib's own workflows, or an exposed one that it was granted. Returns the result."""
        return await self._use("run_workflow", name=name, inputs=inputs or {})

    async def turn(
        self,
        prompt: str,
        *,
        provider: str | None = None,
        model: str | None = None,
        system: str | None = None,
        effort: Effort | None = None,
        tools: str | Iterable[str] = (),
        session: str | None = None,
    ) -> Reply:
        """Ask a model, if the rib was granted `turn`. The model can be given any tool the rib may call."""
        choices = {"provider": provider, "model": model, "system": system, "effort": effort}
        patterns = [tools] if isinstance(tools, str) else list(tools)
        got = await self._use("turn", prompt=prompt, tools=patterns, session=session, **choices)
        uses, notices = [ToolUse(**u) for u in got["tool_uses"]], [Notice(**n) for n in got["notices"]]
        return Reply(got["text"], got["provider"], got["session"], uses, notices)

    async def publish(self, key: str, value: object) -> None:
        """Publish a frame under one of the rib's own keys."""
        await self._use("publish", key=key, value=to_jsonable_python(value, by_alias=True))

    async def recompose(self, key: str) -> None:
        """Run one of the rib's composers now. In the `start` hook, it runs once the hook has returned."""
        await self._use("recompose", key=key, wait=not self._starting)

    async def snapshot(self, key: str) -> Any:
        """The data of the latest frame under one of the rib's own keys, or None."""
        return await self._use("snapshot", key=key)
