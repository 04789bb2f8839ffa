"""One turn of Claude Code. It runs in the provider's own folder, so no repository can configure it."""

import asyncio
import contextlib
import json
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import claude_agent_sdk
from claude_agent_sdk import AssistantMessage, ClaudeSDKClient, ResultMessage, StreamEvent, SystemMessage

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.provider import Event, Finished, Notice, Text, Thinking, Turn, Usage
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.models import vendor
from keelson_mcp.features.models.claude.options import parse
from keelson_mcp.features.models.claude.tool_bridge import SERVER, TIMEOUT_SECONDS, Pipes, sdk_options
from keelson_mcp.features.models.refusals import failure
from keelson_mcp.settings.providers import ProviderEntry

_BUNDLED = Path(claude_agent_sdk.__file__).with_name("_bundled") / "claude"
_INSTALL = "Run `npm install -g @anthropic-ai/claude-code`."
_LOGIN = "Run `claude auth login`, or give the provider an `api_key`."
_CREDENTIALS = ("ANTHROPIC_*", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_USE_*")
_CLOUDS = {
    "CLAUDE_CODE_USE_BEDROCK": ("AWS_*",),
    "CLAUDE_CODE_USE_VERTEX": ("GOOGLE_*", "GCLOUD_PROJECT", "CLOUD_ML_REGION", "VERTEX_REGION_*"),
    "CLAUDE_CODE_USE_FOUNDRY": ("AZURE_*",),
}
_FLAGS = (
    "--input-format=stream-json",
    "--output-format=stream-json",
    "--verbose",
    "--include-partial-messages",
    "--tools=",
    "--setting-sources=",
    "--disable-slash-commands",
    "--strict-mcp-config",
    "--mcp-config=" + json.dumps({"mcpServers": {SERVER: {"type": "sdk", "name": SERVER}}}),
    "--permission-mode=dontAsk",  # Whatever our hook does not allow is denied.
    "--system-prompt-snapshot=off",  # A resumed turn has its own system prompt.
)
_ENV = {
    "CLAUDE_CODE_ENTRYPOINT": "sdk-py",
    "CLAUDE_AGENT_SDK_MCP_NO_PREFIX": "1",  # The model sees the names that a workflow's prompt uses.
    "ENABLE_TOOL_SEARCH": "false",
    "ENABLE_CLAUDEAI_MCP_SERVERS": "false",
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    "CLAUDE_CODE_DISABLE_CLAUDE_MDS": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK": "1",  # Usage is read from the stream.
    "MCP_TOOL_TIMEOUT": str(TIMEOUT_SECONDS * 1000),
}


class Claude:
    def __init__(self, id: str, entry: ProviderEntry, core: Core) -> None:
        self.id, self._entry, self._core = id, entry, core

    async def stream(self, turn: Turn) -> AsyncIterator[Event]:
        request, options = turn.request, parse(self.id, turn.request.options)
        setup = await self._set_up(turn)
        endpoint = {"ANTHROPIC_BASE_URL": setup.base_url, "ANTHROPIC_API_KEY": setup.api_key}
        env = _ENV | {name: value for name, value in endpoint.items() if value}
        argv = [str(_BUNDLED) if _BUNDLED.exists() else "claude", *_FLAGS, *options.flags(request)]
        argv += [f"--model={turn.model}"] if turn.model else []
        if request.session:  # Fork it, since several nodes may resume one session at once.
            argv += [f"--resume={request.session}", "--fork-session"]
        async with contextlib.AsyncExitStack() as stack:
            setup.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            system = stack.enter_context(tempfile.NamedTemporaryFile(dir=setup.folder, buffering=0))  # noqa: SIM115
            # In a file, because any user on the machine can read a process's arguments.
            system.write(vendor.system_prompt(turn).encode(errors="replace"))
            argv.append(f"--system-prompt-file={system.name}")
            process = await vendor.spawn(self._core, setup, argv, env, install=_INSTALL)
            program = await stack.enter_async_context(vendor.attached(process))
            client = ClaudeSDKClient(sdk_options(turn.toolbox, options), Pipes(program))
            stack.push_async_callback(client.disconnect)
            await self._connect(client, program)
            await client.query(request.prompt)
            parser, result = _MessageParser(), None
            async for message in client.receive_response():
                for event in parser.parse(message):
                    yield event
                if isinstance(message, ResultMessage):
                    result = message
            if result is None:
                raise await self._died(program)
            if result.is_error:
                text = result.result or " ".join(result.errors or [result.subtype])
                raise failure(self.id, text, parser.status or result.api_error_status, _LOGIN)
            program.stdin.close()
            await asyncio.wait([process.ended], timeout=5)  # It saves the session as it exits.
        yield Finished(result.result or "", result.session_id)

    async def _set_up(self, turn: Turn) -> vendor.Setup:
        """An entry with a key or an endpoint of its own gets none of the caller's."""
        caller, entry = turn.request.call.caller, self._entry
        logins = ["CLAUDE_CONFIG_DIR"]
        if not (entry.api_key or entry.base_url):
            used = (cloud for cloud in _CLOUDS if cloud in caller.env or cloud in entry.env)
            logins += [*_CREDENTIALS, *(pattern for cloud in used for pattern in _CLOUDS[cloud])]
        return await vendor.set_up(self.id, entry, self._core, caller, logins)

    async def _connect(self, client: ClaudeSDKClient, program: vendor.Program) -> None:
        """Connect, but fail at once if the program exits. The SDK alone would wait a minute."""
        connecting = asyncio.create_task(client.connect())
        try:
            await asyncio.wait([connecting, program.process.ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            connecting.cancel()
            await asyncio.wait([connecting])
        if connecting.cancelled():
            raise await self._died(program)
        if error := connecting.exception():
            raise failure(self.id, str(error), None, _LOGIN)

    async def _died(self, program: vendor.Program) -> Refusal:
        text = await program.stderr_tail()
        return failure(self.id, f"Claude Code ended before the turn did. {text}", None, _LOGIN)


class _MessageParser:
    """Turns the SDK's messages into events."""

    def __init__(self) -> None:
        self.status: int | None = None
        self._model, self._spent = "", dict[str, int]()

    def parse(self, message: object) -> Iterator[Event]:
        match message:
            case StreamEvent(event=event):
                yield from self._streamed(event)
            case AssistantMessage(error="authentication_failed"):
                self.status = 401
            case SystemMessage("api_retry", data):
                yield Notice(
                    "retry", f"Claude tries again after {data.get('error_status') or data.get('error')}."
                )
            case ResultMessage():
                yield from self._usage()

    def _streamed(self, event: Json) -> Iterator[Event]:
        match event:
            case {"type": "message_start", "message": message}:
                yield from self._usage()  # A request that was cut short is paid for too.
                self._model, self._spent = message["model"], dict(message["usage"])
            case {"delta": {"type": "text_delta", "text": text}}:
                yield Text(text)
            case {"delta": {"type": "thinking_delta", "thinking": text}}:
                yield Thinking(text)
            case {"type": "message_delta", "usage": usage}:
                self._spent |= {name: count for name, count in usage.items() if count}
                yield from self._usage()

    def _usage(self) -> Iterator[Usage]:
        spent, self._spent = self._spent, {}
        if spent:
            kinds = ("input", "output", "cache_read_input", "cache_creation_input")
            yield Usage(self._model, *(spent.get(f"{kind}_tokens") or 0 for kind in kinds))
