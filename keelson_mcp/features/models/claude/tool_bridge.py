"""Connects the SDK to a process of the guardian's, the host's tools and our hooks."""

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
TIMEOUT_SECONDS = 7 * 24 * 3600
"""The host times its own tools and approvals, so Claude Code must not give up on one first."""
_RESULT_LIMIT = {"_meta": {"anthropic/maxResultSizeChars": 500_000}}
"""Claude Code's highest limit. It moves a longer result to a file, which the model cannot read."""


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
    names = {definition["name"] for definition in toolbox.definitions}

    async def before(event: Json) -> Json:
        decision = "allow" if event["tool_name"] in names else "deny"  # The executor checks these.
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
        verbatim_prompts=True,  # Otherwise `@path` in a prompt reads that file, bypassing every check.
    )


def _matcher(respond: Callable[[Json], Awaitable[Json]], tools: str | None = None) -> HookMatcher:
    return HookMatcher(tools, [cast(Any, lambda event, *_: respond(event))], TIMEOUT_SECONDS, "block")


def _server(toolbox: Toolbox) -> Server[Any]:
    async def list_tools(context: object, params: object) -> ListToolsResult:
        return ListToolsResult(
            tools=[Tool.model_validate(each | _RESULT_LIMIT) for each in toolbox.definitions]
        )

    async def call_tool(context: object, params: CallToolRequestParams) -> CallToolResult:
        return CallToolResult.model_validate(await toolbox.call(params.name, params.arguments or {}))

    return Server(SERVER, on_list_tools=list_tools, on_call_tool=call_tool)
