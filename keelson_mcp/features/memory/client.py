"""Memory for callers that are not MCP clients: workflows, chat, ribs and embedding programs.

Each use is a call of `mcp__mem__*`, so policies and a rib's grants apply, and it is recorded.
"""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.memory import Verb
from keelson_mcp.contract.tool import Call
from keelson_mcp.tools.block_provenance import value_of
from keelson_mcp.tools.executor import Executor

if TYPE_CHECKING:
    from keelson_mcp.features.memory.service import MemoryService

Folder = str | os.PathLike[str]


class MemoryClient:
    """Memory, as workflows and chat use it. Each use is a tool call, nested under the given call."""

    def __init__(self, executor: Executor, service: Callable[[], "MemoryService"]) -> None:
        self._executor, self._service = executor, service

    async def use(self, call: Call, verb: Verb, /, **arguments: object) -> Json:
        given = {name: value for name, value in arguments.items() if value is not None}
        return dict(value_of(await self._executor.call(call.nested(f"mcp__mem__{verb}", given))))

    async def briefing(self, call: Call) -> str:
        from keelson_mcp.features.memory.prompt import prompt

        if not self._service().briefing(call.caller.project):
            return ""  # With nothing to recall, skip the call, its ledger row and any approval.
        return prompt((await self.use(call, "recall", query=""))["items"])


class EmbeddedMemory:
    """`Host.memory`. The options are the tools' parameters."""

    def __init__(self, client: MemoryClient, caller: Callable[[Folder | None], Caller]) -> None:
        self._client, self._caller = client, caller

    async def remember(self, text: str, *, cwd: Folder | None = None, **options: object) -> Json:
        return await self._client.use(self._origin(cwd), "remember", text=text, **options)

    async def recall(self, query: str, *, cwd: Folder | None = None, **options: object) -> Json:
        return await self._client.use(self._origin(cwd), "recall", query=query, **options)

    async def note(self, text: str, *, cwd: Folder | None = None, **options: object) -> Json:
        return await self._client.use(self._origin(cwd), "note", text=text, **options)

    def _origin(self, cwd: Folder | None) -> Call:
        return Call("", {}, self._caller(cwd))
