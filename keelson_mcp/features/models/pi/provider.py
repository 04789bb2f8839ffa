"""Pi, through its RPC mode, in a private folder. Its own tools, extensions and MCP servers are off."""

import os
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.contract.json import Json, decode, text_of, to_text
from keelson_mcp.contract.provider import Event, Finished, Notice, Text, Thinking, Turn, Usage
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.models.jsonl_process import JsonlProcess, open_jsonl
from keelson_mcp.features.models.refusals import MAX_QUOTED, lost_session, refuse_options
from keelson_mcp.features.models.vendor import Setup, parts_of, set_up, spawn, system_prompt
from keelson_mcp.settings.providers import ProviderEntry

INSTALL = "Pi needs Node 22.19 or newer, and `npm install -g @earendil-works/pi-coding-agent`."
LOG_IN = "Run `pi auth login PROVIDER`, or put that provider's key in this entry's `env`."
_LOGINS = (
    *("*_API_KEY", "ANTHROPIC_*", "AWS_*", "AZURE_OPENAI_*", "CLOUDFLARE_*", "GOOGLE_*"),
    *("COPILOT_GITHUB_TOKEN", "HF_TOKEN", "PI_CODING_AGENT_DIR", "PI_PACKAGE_DIR"),
)
_COMMAND = (
    *("pi", "--mode", "rpc", "--extension", str(Path(__file__).with_name("extension.js"))),
    *("--tools", "mcp__*", "--no-extensions", "--no-mcp", "--no-skills", "--no-prompt-templates"),
    *("--no-themes", "--no-context-files", "--no-approve"),
    "--offline",  # Or it would install the packages that the user's settings list. Models are still reached.
)
_SYSTEM = "You are a capable assistant and programmer. Use the tools you are given, and answer concisely."
_APIS = {"responses": "openai-responses", "chat": "openai-completions"}
# Pi reports a failure as text alone.
_FAILURES = (
    (r"\b40[13]\b|no api key|no models? |authenticat|log ?in", "not_logged_in", LOG_IN),
    (r"\b429\b|rate.?limit|quota|usage limit", "rate_limited", "Try again later, or use another provider."),
    (r"stream (ended|closed)|terminated|other side closed", "turn_cut_short", "Try again."),
)


@dataclass(frozen=True)
class Pi:
    id: str
    entry: ProviderEntry
    core: Core

    def __post_init__(self) -> None:
        if self.entry.api_key and not self.entry.base_url:
            message = (
                f"The provider {self.id} has an api_key and no base_url, so Pi cannot tell whose key it is."
            )
            raise Refusal(
                "bad_config", message, 'Write it as in env = { OPENAI_API_KEY = "${secret:NAME}" }.'
            )

    async def stream(self, turn: Turn) -> AsyncIterator[Event]:
        refuse_options(self.id, turn)
        setup = await set_up(self.id, self.entry, self.core, turn.request.call.caller, _LOGINS)
        session = turn.request.session or os.urandom(16).hex()
        argv = [*_COMMAND, "--session-dir", str(setup.folder / "sessions"), "--session-id", session]
        if turn.model:
            argv += ["--model", turn.model, *(["--provider", "keelson"] if setup.base_url else [])]
        if level := _level(turn):
            argv += ["--thinking", level]
        process = await spawn(self.core, setup, argv, self._endpoint(setup, turn), install=INSTALL)
        remedy = f"Check the entry's model with `pi --list-models`. {INSTALL}"
        async with open_jsonl(process, "Pi", remedy) as pi:
            run = _PiTurn(self.id, pi, turn)
            pi.send({"type": "get_state"})
            while (record := await pi.receive())["type"] != "agent_settled":
                for event in run.handle(record):
                    yield event
        yield Finished(run.answer(), session)

    def _endpoint(self, setup: Setup, turn: Turn) -> dict[str, str]:
        """The entry's `base_url`, as a provider for the extension to register."""
        if not setup.base_url:
            return {}
        if not turn.model:
            message = f"The provider {self.id} has a base_url and no model."
            raise Refusal("no_model", message, f"Set `model` under [providers.{self.id}] in config.toml.")
        model = {
            "id": turn.model,
            "name": turn.model,
            "input": ["text", "image"],
            "reasoning": turn.request.effort is not None,
            "thinkingLevelMap": {"xhigh": "xhigh"},
            "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
            "contextWindow": 128_000,
            "maxTokens": 16_384,
        }
        # Pass the key by variable name. Pi would run an inline key that starts with `!` as a command.
        endpoint = {"baseUrl": setup.base_url, "apiKey": "$KEELSON_PI_KEY", "api": _APIS[self.entry.protocol]}
        return {
            "KEELSON_PI_ENDPOINT": to_text(endpoint | {"models": [model]}),
            "KEELSON_PI_KEY": setup.api_key or "none",
        }


class _PiTurn:
    """Converts Pi's records to events, and answers its requests."""

    def __init__(self, id: str, pi: JsonlProcess, turn: Turn) -> None:
        self._id, self._pi, self._turn = id, pi, turn
        self._last: Json = {}
        self._arguments: dict[str, object] = {}

    def handle(self, record: Json) -> Iterator[Event]:
        match record:
            case {"type": "response", "success": False} | {"type": "extension_error"}:
                raise _failure(record["error"])
            case {"type": "response", "command": "get_state", "data": state}:
                self._check(state)
                self._pi.send({"type": "prompt", "message": self._turn.request.prompt})
            case {"type": "extension_ui_request", "method": "input"}:
                self._pi.answer(self._reply(record))
            case {"assistantMessageEvent": {"type": "text_delta", "delta": text}}:
                yield Text(text)
            case {"assistantMessageEvent": {"type": "thinking_delta", "delta": text}}:
                yield Thinking(text)
            case {"type": "message_end", "message": {"role": "assistant"} as message}:
                self._last = message
                if message["stopReason"] != "error" or message["usage"]["totalTokens"]:
                    yield self._usage(message["usage"])
            case {"type": "compaction_end", "result": {"usage": usage}}:
                yield self._usage(usage)
            case {"type": "auto_retry_start", "errorMessage": why}:
                yield Notice("retry", f"Pi tries again after: {why[:300]}")
            case {"type": "tool_execution_start", "toolCallId": id}:
                self._arguments[id] = record.get("args")
            case {"type": "tool_execution_end", "toolCallId": id, "toolName": name}:
                arguments = self._arguments.pop(id, None)
                if "durationMs" not in record:  # Pi rejected the call itself. It still counts as a failure.
                    self._turn.toolbox.malformed(name, to_text(arguments), text_of(record["result"]))

    def _check(self, state: Json) -> None:
        """Pi would silently start a new session, or lower the thinking level."""
        if self._turn.request.session and not state["messageCount"]:
            raise lost_session(self._id)
        if _level(self._turn) not in (None, state["thinkingLevel"]):
            message = f"Pi's model cannot honour the effort {self._turn.request.effort}."
            raise Refusal("unsupported_option", message, "Remove `effort`, or choose another model.")

    async def _reply(self, request: Json) -> Json:
        if request["title"] == "turn":
            system = f"{_SYSTEM}\n\n{system_prompt(self._turn)}"
            value: Json = {"system": system, "tools": list(self._turn.toolbox.definitions)}
        else:
            call = decode(request["placeholder"])
            result = await self._turn.toolbox.call(call["name"], call["args"])
            value = {"content": list(parts_of(result)), "isError": bool(result.get("isError"))}
        return {"type": "extension_ui_response", "id": request["id"], "value": to_text(value)}

    def _usage(self, usage: Json) -> Usage:
        model = self._last.get("responseModel") or self._last.get("model") or self._turn.model or "unknown"
        return Usage(model, usage["input"], usage["output"], usage["cacheRead"], usage["cacheWrite"])

    def answer(self) -> str:
        if (reason := self._last.get("stopReason")) == "length":
            message = "Pi's model reached its limit on output before it had finished."
            raise Refusal("turn_cut_short", message, "Ask for a shorter answer.")
        if reason != "stop":
            raise _failure(self._last.get("errorMessage") or "the model gave no answer")
        return text_of(self._last)


def _level(turn: Turn) -> str | None:
    return "off" if turn.request.effort == "none" else turn.request.effort


def _failure(text: str) -> Refusal:
    message = f"Pi's turn failed: {text[:MAX_QUOTED].strip()}"
    for pattern, code, remedy in _FAILURES:
        if re.search(pattern, text, re.IGNORECASE):
            return Refusal(code, message, remedy)
    return Refusal("provider_failed", message, "Check the provider's model and base_url in config.toml.")
