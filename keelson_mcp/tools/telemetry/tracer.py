"""OpenTelemetry spans for calls, sent by OTLP over HTTP when an endpoint is configured.

A call only notes its ids and times. They become a span when it ends, so no call waits for the SDK to be
imported, for the vault or for the collector.
"""

import asyncio
import contextlib
import importlib
import logging
import random
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Self

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import OPERATIONS, Call
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.settings.loader import Settings
from keelson_mcp.settings.variables import fill, variables
from keelson_mcp.tools.redaction.redactor import Redactor
from keelson_mcp.tools.telemetry.span import Span
from keelson_mcp.vault.vault import Vault

if TYPE_CHECKING:
    from keelson_mcp.tools.telemetry.export import Exporter

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})")
_BACKLOG = 2048
_CLOSING_SECONDS = 5
logger = logging.getLogger(__name__)


class Telemetry:
    """Traces calls, and follows changes to the config. `env` is the host's own environment."""

    def __init__(self, settings: Settings, vault: Vault, redactor: Redactor, env: Mapping[str, str]) -> None:
        self._settings, self._vault, self._redactor, self._env = settings, vault, redactor, env
        self._exporter: Exporter | None = None
        self._error: Refusal | None = None
        self._unsent: deque[Span] = deque(maxlen=_BACKLOG)
        self._open: dict[int, Call] = {}
        self._stale = asyncio.Event()
        settings.changed.subscribe(self._on_change)
        vault.changed.subscribe(self._on_change)
        self._enabled = self._closing = False

    async def __aenter__(self) -> Self:
        self._on_change()
        self._reconnecting = asyncio.create_task(self._reconnect_on_change())
        return self

    async def __aexit__(self, *_: object) -> None:
        """Send what is left, even if the SDK is still loading."""
        self._closing = True
        self._stale.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._reconnecting, _CLOSING_SECONDS)
        await self._use(None)

    def describe(self) -> Json | None:
        """For `status`: None while telemetry is off."""
        if not self._endpoint():
            return None
        error = self._error or (self._exporter.error if self._exporter else None)
        return {"code": error and error.code, "error": error and str(error)}

    def _endpoint(self) -> str | None:
        env = self._env
        if env.get("OTEL_SDK_DISABLED", "").lower() == "true" or env.get("OTEL_TRACES_EXPORTER") == "none":
            return None
        if base := self._settings.config.telemetry.endpoint:
            return _traces_url(base)
        base = env.get("OTEL_EXPORTER_OTLP_ENDPOINT")
        return env.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or (_traces_url(base) if base else None)

    def _on_change(self) -> None:
        self._enabled = self._endpoint() is not None
        self._stale.set()

    async def _reconnect_on_change(self) -> None:
        while True:
            if not self._closing:  # A failed boot closes it before this loop has begun.
                self._stale.clear()
            try:
                await self._connect()
                self._error = None
            except Refusal as refusal:
                logger.error("No spans are sent: %s", refusal)
                self._error, self._enabled = refusal, False
                await self._use(None)
            await self._stale.wait()
            if self._closing:
                return

    async def _connect(self) -> None:
        if (endpoint := self._endpoint()) is None:
            await self._use(None)
            return
        config = self._settings.config.telemetry
        protocol = self._env.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or self._env.get(
            "OTEL_EXPORTER_OTLP_PROTOCOL"
        )
        if protocol == "grpc" and not config.endpoint:
            message = "The environment asks for OTLP over gRPC, and keelson-mcp sends it over HTTP."
            raise Refusal(
                "bad_config", message, "Set `endpoint` in [telemetry] to the collector's HTTP port."
            )
        headers = {name: await self._filled(template) for name, template in config.headers.items()}
        if self._exporter and self._exporter.destination == (endpoint, headers):
            return
        try:
            module = await asyncio.to_thread(importlib.import_module, f"{__package__}.export")
            exporter = await asyncio.to_thread(module.Exporter, endpoint, headers, self._env)
        except ImportError:
            message = "Telemetry is configured, but the OpenTelemetry SDK is not installed."
            remedy = "Install keelson-mcp with its extra, as `keelson-mcp[otel]`, and run `keelson-mcp stop`."
            raise Refusal("telemetry_missing", message, remedy) from None
        except (OSError, ValueError, RuntimeError) as error:
            message = f"The OpenTelemetry SDK cannot start: {error}."
            raise Refusal("bad_config", message, "Check the OTEL_* variables.") from None
        await self._use(exporter)

    async def _filled(self, template: str) -> str:
        values = {}
        for variable in variables(template):
            if variable.kind == "secret":
                values[variable] = await self._vault.get(variable.name, self._env)
            elif variable.kind == "env" and (value := self._env.get(variable.name) or variable.default):
                values[variable] = value
            else:
                message = (
                    f"A header in [telemetry] needs {variable.name or variable.kind}, which the host lacks."
                )
                raise Refusal(
                    "missing_variable", message, "Use ${secret:NAME}; see `keelson-mcp secret set`."
                )
        text = fill(template, values.__getitem__).strip()
        if not (text.isascii() and text.isprintable()):
            # The HTTP library's own complaint would put the value in the log.
            raise Refusal("bad_config", "A header in [telemetry] is not one line of ASCII.", "Correct it.")
        return text

    async def _use(self, exporter: "Exporter | None") -> None:
        former, self._exporter = self._exporter, exporter
        while self._unsent:
            span = self._unsent.popleft()
            if exporter:
                exporter.send(span)
        if former:
            await asyncio.to_thread(former.close)

    async def trace(self, call: Call, run: Callable[[], Awaitable[Json]]) -> Json:
        """Await `run`, inside a span if telemetry is on."""
        if not self._enabled:
            return await run()
        meta = call.extra.get("_meta", {})
        theirs = _TRACEPARENT.match(str(meta.get("traceparent")))
        if theirs and theirs[1] == call.trace:
            if not int(theirs[3], 16) & 1:
                return await run()  # The caller has chosen not to sample this trace.
            parent: int | None = int(theirs[2], 16)
        else:
            outer = (id for id, other in self._open.items() if other.intent == call.parent)
            parent = None if call.parent is None else next(outer, None)
        span = Span(int(call.trace, 16), random.randrange(1, 1 << 64), parent)
        call.extra = call.extra | {"_meta": meta | {"traceparent": f"00-{call.trace}-{span.id:016x}-01"}}
        self._open[span.id] = call
        try:
            result = await run()
            if result.get("isError"):
                span.attributes["error.type"] = "tool_error"
            return result
        except BaseException as error:
            span.attributes |= _failure(error)
            raise
        finally:
            del self._open[span.id]
            if call.intent is not None:  # Unrecorded calls have no span either.
                self._end(span, call, call.intent)

    def _end(self, span: Span, call: Call, intent: int) -> None:
        mask = self._redactor.records
        method = next((known for known in OPERATIONS if call.name.endswith(f"__{known}")), "tools/call")
        span.end, span.name = time.time_ns(), method
        if method == "tools/call":
            name = self._redactor.outbound.apply(call.name)[:200]
            span.name += f" {name}"
            span.attributes |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        elif method == "prompts/get":
            name = mask.apply(str(call.arguments.get("name")))[:200]
            span.name += f" {name}"
            span.attributes["gen_ai.prompt.name"] = name
        span.attributes |= {
            "mcp.method.name": method,
            "keelson.actor": mask.apply(call.caller.actor),
            "keelson.ledger.id": intent,
        }
        (self._exporter.send if self._exporter else self._unsent.append)(span)


def _traces_url(base: str) -> str:
    return base.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"


def _failure(error: BaseException) -> dict[str, str]:
    """Codes only. A message may quote the arguments."""
    match error:
        case Refusal():
            return {"error.type": error.code}
        case RpcError():
            return {"error.type": str(error.code), "rpc.response.status_code": str(error.code)}
        case asyncio.CancelledError():
            return {"error.type": "cancelled"}
    return {"error.type": type(error).__name__}
