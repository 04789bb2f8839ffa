"""One turn of Codex's app server, from its start to its answer."""

from collections import deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from codex_cli_bin import bundled_codex_path  # type: ignore[import-untyped]
from openai_codex.generated.v2_all import TokenUsageBreakdown

from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.provider import Event, Finished, Notice, Text, Thinking, Turn, Usage
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.models.codex.config import KEY_VARIABLE, NO_ENVIRONMENT, arguments
from keelson_mcp.features.models.codex.threads import PREFIX, open_thread
from keelson_mcp.features.models.jsonl_process import JsonlProcess, open_jsonl
from keelson_mcp.features.models.refusals import MAX_QUOTED, refuse_options
from keelson_mcp.features.models.vendor import parts_of, set_up, spawn
from keelson_mcp.protocol.errors import METHOD_NOT_FOUND
from keelson_mcp.settings.providers import ProviderEntry
from keelson_mcp.version import VERSION

LOG_IN = "Run `codex login`, or give this provider an `api_key`."
CHECK = "Check the provider's entry in config.toml, and Codex's own config.toml."
_LOGINS = ("CODEX_HOME", "CODEX_CA_CERTIFICATE", "CODEX_ACCESS_TOKEN", "OPENAI_*", "AZURE_OPENAI_*", "AWS_*")
_LIMITS = ("rateLimitExceeded", "usageLimitExceeded", "serverOverloaded")


@dataclass(frozen=True)
class Codex:
    id: str
    entry: ProviderEntry
    core: Core

    def __post_init__(self) -> None:
        if self.entry.protocol != "responses":
            message = f"The provider {self.id} is Codex, which speaks only the Responses protocol."
            raise Refusal(
                "bad_config", message, f"Remove `protocol` from [providers.{self.id}] in config.toml."
            )

    async def stream(self, turn: Turn) -> AsyncIterator[Event]:
        refuse_options(self.id, turn)
        setup = await set_up(self.id, self.entry, self.core, turn.request.call.caller, _LOGINS)
        env = {"NO_COLOR": "1"} | ({KEY_VARIABLE: setup.api_key} if setup.api_key else {})
        process = await spawn(self.core, setup, [str(bundled_codex_path()), *arguments(setup)], env)
        async with open_jsonl(process, "Codex", CHECK) as codex:
            run = _CodexTurn(codex, turn)
            session = await run.begin()
            while not run.finished:
                for event in run.handle(await run.next()):
                    yield event
        yield Finished(run.answer, session)


class _CodexTurn:
    """Converts Codex's notifications to events, and answers its requests."""

    def __init__(self, codex: JsonlProcess, turn: Turn) -> None:
        self.answer, self.finished = "", False
        self._codex, self._turn = codex, turn
        self._pending: deque[Json] = deque()
        self._model = self._id = ""
        self._streamed: set[str] = set()
        self._total: Json | None = None
        self._has_raw_usage = False

    async def _ask(self, method: str, params: Json) -> Json:
        self._codex.send({"id": method, "method": method, "params": params})
        while "method" in (message := await self._codex.receive()):
            self._pending.append(message)
        if "error" in message:
            raise Refusal("provider_failed", f"Codex refused {method}: {message['error']['message']}", CHECK)
        result: Json = message["result"]
        return result

    async def begin(self) -> str:
        """Start the turn, and return its session."""
        client = {"name": "keelson_mcp", "version": VERSION}
        await self._ask("initialize", {"clientInfo": client, "capabilities": {"experimentalApi": True}})
        self._codex.send({"method": "initialized"})
        login = await self._ask("account/read", {})
        if login["requiresOpenaiAuth"] and not login["account"]:
            raise Refusal("not_logged_in", "Codex is not logged in.", LOG_IN)
        thread, request = await open_thread(self._ask, self._turn), self._turn.request
        prompt = {"threadId": thread.id, "input": [{"type": "text", "text": request.prompt}]}
        started = await self._ask("turn/start", prompt | NO_ENVIRONMENT | {"effort": request.effort})
        self._model, self._id = thread.model, started["turn"]["id"]
        return thread.session

    async def next(self) -> Json:
        return self._pending.popleft() if self._pending else await self._codex.receive()

    def handle(self, message: Json) -> Iterator[Event]:
        match message.get("method"), message.get("params"):
            case "item/tool/call", dict(call):
                self._codex.answer(self._call(message["id"], call))
            case _ if "id" in message:  # Nothing is approved, and nobody is there to ask.
                error = {"code": METHOD_NOT_FOUND, "message": "The host does not answer this."}
                self._codex.send({"id": message["id"], "error": error})
            case "item/agentMessage/delta", {"itemId": id, "delta": text}:
                self._streamed.add(id)
                yield Text(text)
            case "item/reasoning/summaryTextDelta" | "item/reasoning/textDelta", {"delta": text}:
                yield Thinking(text)
            case "item/completed", {"item": {"type": "agentMessage", "id": id, "text": text}}:
                self.answer = text
                if id not in self._streamed:
                    yield Text(text)
            case "model/rerouted", {"toModel": model}:
                self._model = model
            case "rawResponse/completed", {"usage": spent}:
                self._has_raw_usage = True
                yield self._usage(spent)
            case "thread/tokenUsage/updated", {"turnId": id, "tokenUsage": {"total": total, "last": spent}}:
                # A resumed thread reports usage only this way. It follows the request's tools, and may
                # repeat.
                if id == self._id and total != self._total and not self._has_raw_usage:
                    yield self._usage(spent)
                self._total = total
            case "error", {"willRetry": True, "error": error}:
                yield Notice("retry", f"Codex tries again after: {_error_text(error)}")
            case "turn/completed", {"turn": ended} if ended["id"] == self._id:
                if ended["status"] != "completed":
                    raise _failure(ended["error"] or {"message": f"it was {ended['status']}"})
                self.finished = True

    def _usage(self, spent: Json | None) -> Usage:
        if spent is None:
            return Usage(self._model)
        tokens = TokenUsageBreakdown.model_validate(spent)
        read, written = tokens.cached_input_tokens, tokens.cache_write_input_tokens or 0
        fresh = max(0, tokens.input_tokens - read - written)
        return Usage(self._model, fresh, tokens.output_tokens, read, written)

    async def _call(self, id: object, call: Json) -> Json:
        toolbox, name, given = self._turn.toolbox, PREFIX + call["tool"], call["arguments"]
        if isinstance(given, dict):
            result = await toolbox.call(name, given)
        else:
            result = toolbox.malformed(name, to_text(given), "they are another kind of value")
        items = [
            {"type": "inputText", "text": part["text"]}
            if part["type"] == "text"
            else {"type": "inputImage", "imageUrl": f"data:{part['mimeType']};base64,{part['data']}"}
            for part in parts_of(result)
        ]
        return {"id": id, "result": {"success": not result.get("isError"), "contentItems": items}}


def _error_text(error: Json) -> str:
    return " ".join(filter(None, [error["message"], error.get("additionalDetails")]))[:MAX_QUOTED]


def _failure(error: Json) -> Refusal:
    message, kind, status = f"Codex's turn failed: {_error_text(error)}", error.get("codexErrorInfo"), None
    if isinstance(kind, dict):
        ((kind, details),) = kind.items()
        status = details.get("httpStatusCode")
    if kind == "unauthorized" or status in (401, 403):
        return Refusal("not_logged_in", message, LOG_IN)
    if kind in _LIMITS or status == 429:
        return Refusal("rate_limited", message, "Try again later, or use another provider.")
    if kind == "responseStreamDisconnected" or "stream disconnected" in message:
        return Refusal("turn_cut_short", message, "Try again.")
    return Refusal("provider_failed", message, CHECK)
