"""One turn of the Copilot CLI. It runs in the provider's own folder, so no repository can configure it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any
from weakref import WeakValueDictionary

from copilot import CopilotClient, CopilotSession
from copilot.session_events import (
    AssistantMessageData,
    AssistantMessageDeltaData,
    AssistantReasoningDeltaData,
    AssistantUsageData,
    SessionErrorData,
    SessionIdleData,
)

from keelson_mcp.contract.provider import Event, Finished, Text, Thinking, Turn, Usage
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.models import vendor
from keelson_mcp.features.models.copilot.client import client_of
from keelson_mcp.features.models.copilot.tool_bridge import tool_settings
from keelson_mcp.features.models.refusals import failure, refuse_options
from keelson_mcp.settings.providers import ProviderEntry

_ARGV = ("copilot", "--headless", "--stdio", "--no-auto-update", "--log-level=error")
_INSTALL = "Run `npm install -g @github/copilot`."
_LOGIN = "Run `copilot login`, or give the provider an `api_key`."
_LOGINS = (
    "COPILOT_HOME",
    "COPILOT_GITHUB_TOKEN",
    "COPILOT_GH_HOST",
    "GH_TOKEN",
    "GITHUB_TOKEN",
    "GH_HOST",
    "GH_CONFIG_DIR",
)


class Copilot:
    def __init__(self, id: str, entry: ProviderEntry, core: Core) -> None:
        self.id, self._entry, self._core = id, entry, core
        self._session_locks = WeakValueDictionary[str, asyncio.Lock]()

    async def stream(self, turn: Turn) -> AsyncIterator[Event]:
        """A session's turns run one at a time, as Copilot cannot fork one outside the user's home."""
        lock, session = asyncio.Lock(), turn.request.session
        if session:
            lock = self._session_locks.setdefault(session, lock)
        async with lock, contextlib.aclosing(self._run(turn)) as events:
            async for event in events:
                yield event

    async def _run(self, turn: Turn) -> AsyncGenerator[Event, None]:
        refuse_options(self.id, turn)
        logins = () if self._entry.base_url else _LOGINS
        setup = await vendor.set_up(self.id, self._entry, self._core, turn.request.call.caller, logins)
        env = {"COPILOT_GITHUB_TOKEN": setup.api_key} if setup.api_key else {}
        if setup.base_url:  # The key is then the endpoint's, and GitHub has no part in the turn.
            env = {"COPILOT_OFFLINE": "true", "COPILOT_PROVIDER_BASE_URL": setup.base_url}
            env["COPILOT_MODEL"] = turn.model or ""
        if (setup.base_url or setup.api_key) and "COPILOT_HOME" not in self._entry.env:
            env["COPILOT_HOME"] = str(setup.folder)  # It needs the user's only for their login.
        process = await vendor.spawn(self._core, setup, _ARGV, env, install=_INSTALL)
        received = asyncio.Queue[object]()
        process.ended.add_done_callback(lambda _: received.put_nowait(None))
        async with client_of(process, setup.folder) as client:
            session, answer = await self._begin(client, turn, setup, received), ""
            while not isinstance(data := await received.get(), SessionIdleData):
                if isinstance(data, AssistantMessageData):
                    answer = data.content
                elif event := self._event(data):
                    yield event
            await session.disconnect()  # It saves the session.
        yield Finished(answer, session.session_id)

    async def _begin(
        self, client: CopilotClient, turn: Turn, setup: vendor.Setup, received: asyncio.Queue[object]
    ) -> CopilotSession:
        request = turn.request
        settings: dict[str, Any] = tool_settings(turn.toolbox) | {
            "model": turn.model,
            "reasoning_effort": request.effort,
            "system_message": {"mode": "append", "content": vendor.system_prompt(turn)},
            "working_directory": str(setup.folder),
            "config_directory": str(setup.folder),  # Or the user's hooks and MCP servers would run.
            "enable_config_discovery": False,
            # It would move a result to a file that the model cannot read.
            "large_output": {"enabled": False},
            "streaming": True,
            "on_event": lambda event: received.put_nowait(event.data),
        }
        if setup.base_url:
            api = "responses" if self._entry.protocol == "responses" else "completions"
            key = {"api_key": setup.api_key} if setup.api_key else {}
            settings["provider"] = {"type": "openai", "base_url": setup.base_url, "wire_api": api, **key}
        try:
            await client.start()
            if not setup.base_url and not (status := await client.get_auth_status()).isAuthenticated:
                raise failure(self.id, status.statusMessage or "it found no login.", 401, _LOGIN)
            if request.session:
                session = await client.resume_session(request.session, **settings)
            else:
                session = await client.create_session(**settings)
            await session.send(request.prompt)
        except Refusal:
            raise
        except Exception as error:  # The SDK's errors have no public type.
            raise failure(self.id, str(error), None, _LOGIN) from error
        return session

    def _event(self, data: object) -> Event | None:
        match data:
            case AssistantMessageDeltaData():
                return Text(data.delta_content)
            case AssistantReasoningDeltaData():
                return Thinking(data.delta_content)
            case AssistantUsageData():
                read, written = data.cache_read_tokens or 0, data.cache_write_tokens or 0
                fresh = max(0, (data.input_tokens or 0) - read - written)
                return Usage(data.model, fresh, data.output_tokens or 0, read, written)
            case SessionErrorData():
                status = data.status_code or {"authentication": 401, "rate_limit": 429}.get(data.error_type)
                raise failure(self.id, data.message, status, _LOGIN)
            case None:
                raise failure(self.id, "Copilot ended before the turn did.", None, _LOGIN)
        return None
