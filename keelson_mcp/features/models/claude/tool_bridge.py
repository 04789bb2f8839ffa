"""What the SDK is given in place of its own: the guardian's process, the host's tools, and our hooks."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast

from claude_agent_sdk import ClaudeAgentOptions, HookMatcher, Transport
from mcp.server import Server
from mcp.types import CallToolRequestParams, CallToolResult, ListToolsResult, Tool

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.provider import Toolbox
from keelson_mcp.features.models.claude.options import ClaudeOptions
from keelson_mcp.features.models.vendor import Program

SERVER = "keelson"
PATIENCE_SECONDS = 7 * 24 * 3600
"""The host bounds its own tools and questions, so the program must not give up on one first."""
_WHOLE = {"_meta": {"anthropic/maxResultSizeChars": 500_000}}
"""Its highest limit. A longer result is moved to a file, which the model may not read."""


class Pipes(Transport):
    """The SDK's own transport would pass on the host's environment, and could outlive the host."""

    def __init__(self, program: Program) -> None:
        self._program = program

    async def connect(self) -> None:
        pass

    async def write(self, data: str) -> None:
        if self.is_ready():
            self._program.stdin.write(data.encode())

    async def read_messages(self) -> AsyncIterator[Json]:
        async for line in self._program.stdout:
            if line.startswith(b"{") and line.endswith(b"\n"):
                yield json.loads(line)

    async def close(self) -> None:
        await self.end_input()

    def is_ready(self) -> bool:
        return not self._program.stdin.is_closing()

    async def end_input(self) -> None:
        self._program.stdin.close()


def sdk_options(toolbox: Toolbox, options: ClaudeOptions) -> ClaudeAgentOptions:
    lent = {definition["name"] for definition in toolbox.definitions}

    async def before(event: Json) -> Json:
        decision = "allow" if event["tool_name"] in lent else "deny"  # The executor judges ours.
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": decision}}

    def fixed(answer: Json) -> Callable[[Json], Awaitable[Json]]:
        async def respond(event: Json) -> Json:
            return answer

        return respond

    hooks: dict[Any, list[HookMatcher]] = {"PreToolUse": [_matcher(before)]}
    for name, given in options.hooks.items():
        hooks.setdefault(name, []).extend(_matcher(fixed(hook.answer), hook.matcher) for hook in given)
    return ClaudeAgentOptions(
        mcp_servers={SERVER: {"type": "sdk", "name": SERVER, "instance": _server(toolbox)}},
        hooks=hooks,
        verbatim_prompts=True,  # Otherwise an `@path` in a prompt reads that file, past every check.
    )


def _matcher(respond: Callable[[Json], Awaitable[Json]], tools: str | None = None) -> HookMatcher:
    return HookMatcher(tools, [cast(Any, lambda event, *_: respond(event))], PATIENCE_SECONDS, "block")


def _server(toolbox: Toolbox) -> Server[Any]:
    async def list_tools(context: object, params: object) -> ListToolsResult:
        return ListToolsResult(tools=[Tool.model_validate(each | _WHOLE) for each in toolbox.definitions])

    async def call_tool(context: object, params: CallToolRequestParams) -> CallToolResult:
        return CallToolResult.model_validate(await toolbox.call(params.name, params.arguments or {}))

    return Server(SERVER, on_list_tools=list_tools, on_call_tool=call_tool)
