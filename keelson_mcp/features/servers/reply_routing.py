"""Routes a server's questions and notifications to the right client.

Before 2026, a question or log message does not say which call it belongs to. It goes to the only client that
it can belong to. If there are several, the router does not guess.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from contextvars import ContextVar

from keelson_mcp.contract.caller import Caller, Channel
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.protocol import versions
from keelson_mcp.protocol.errors import MISSING_CAPABILITY, RpcError

MAX_URL_ELICITATIONS = 100
LINGER_SECONDS = 10
"""How long a server may still be working on a cancelled call."""
RELATED: ContextVar[int | None] = ContextVar("related", default=None)
"""The id of the request on whose HTTP stream the current message arrived."""


class ReplyRouter:
    def __init__(self, owner: Callable[[], Channel | None], roots: list[Json] | None) -> None:
        self._owner = owner
        self._roots = roots
        self._calls: dict[object, Call] = {}
        self._cancelled: dict[Caller, float] = {}
        self._asking: list[Channel] = []
        self._url_elicitations: dict[str, Caller] = {}
        """Who was sent to a URL, by elicitation id. The server reports completion long after the call."""

    def enter(self, id: int, call: Call) -> None:
        self._calls[id] = call

    def leave(self, id: int, finished: bool) -> None:
        call = self._calls.pop(id)
        if not finished:
            self._cancelled = self._lingering() | {call.caller: time.monotonic() + LINGER_SECONDS}

    def _lingering(self) -> dict[Caller, float]:
        return {caller: until for caller, until in self._cancelled.items() if until > time.monotonic()}

    def _call(self) -> Call | None:
        if call := self._calls.get(RELATED.get()):
            return call
        calls = list(self._calls.values())
        if len({call.caller.session_key for call in calls}) == 1:
            # Callers with no connection share a key. One that never answers must not block the rest.
            calls = [call for call in calls if call.channel not in self._asking] or calls
        if len({call.caller for call in calls}.union(self._lingering())) > 1:
            raise Refusal(
                "ambiguous_client",
                "Several clients have calls in this server, so keelson-mcp cannot tell whom to ask.",
                "Call again, or give its entry `concurrency = 1`.",
            )
        return calls[-1] if calls else None

    def _channel(self) -> Channel:
        channel = call.channel if (call := self._call()) else self._owner()
        if channel is None:
            raise Refusal("cannot_ask", "No call is running, so there is no client to ask.")
        return channel

    def expect_completion(self, elicitation: object, caller: Caller) -> None:
        if isinstance(elicitation, dict) and isinstance(id := elicitation.get("elicitationId"), str):
            self._url_elicitations = dict(
                list((self._url_elicitations | {id: caller}).items())[-MAX_URL_ELICITATIONS:]
            )

    def completed(self, params: Json) -> None:
        caller = self._url_elicitations.pop(str(params.get("elicitationId")), None)
        if (channel := caller.channel if caller else self._owner()) and not channel.stateless:
            channel.notify("notifications/elicitation/complete", params)

    def progress(self, params: Json) -> None:
        token = params.get("progressToken")
        if isinstance(token, int) and (call := self._calls.get(token)):
            call.channel.notify("notifications/progress", params)

    def notify(self, method: str, params: Json) -> None:
        with contextlib.suppress(Refusal):
            self._channel().notify(method, params)

    async def ask(self, method: str, params: Json, channel: Channel | None = None) -> Json:
        if method == "roots/list" and self._roots is None:
            return {"roots": []}
        try:
            if channel is None and (call := self._call()):
                self.expect_completion(params, call.caller)
            channel = channel or self._channel()
            self._asking.append(channel)
            try:
                return await channel.ask(method, params)
            finally:
                self._asking.remove(channel)
        except (Refusal, RpcError):
            if method == "roots/list":
                return {"roots": self._roots}
            raise

    async def answer(self, channel: Channel, question: object) -> Json:
        """Ask one of a stateless server's `inputRequests`."""
        asked = question if isinstance(question, dict) else {}
        if str(asked.get("method")) not in versions.QUESTIONS:
            raise Refusal("bad_reply", f"The server wants {asked.get('method')!r}, which is no question.")
        return await self.ask(asked["method"], asked.get("params") or {}, channel)

    async def send_to_urls(self, elicitations: list[Json], reason: str, channel: Channel) -> None:
        """Have a stateless client's user agree to visit each URL, or raise."""
        method, urls = "elicitation/create", ", ".join(str(each.get("url")) for each in elicitations)
        if versions.missing_capability(method, {"mode": "url"}, channel.capabilities):
            needed: Json = {"requiredCapabilities": {"elicitation": {"url": {}}}}
            raise RpcError(MISSING_CAPABILITY, f"{reason} Open {urls}, then call again.", needed)
        for elicitation in elicitations:
            answer = await self.ask(method, elicitation | {"mode": "url"}, channel)
            if answer.get("action") != "accept":
                raise Refusal("declined", f"The server needs a visit to {urls}, and the user did not agree.")

    async def fulfil(self, result: Json, channel: Channel) -> Json:
        """Ask an `input_required` result's questions for an older client. Returns the retry's params."""
        retry = {"requestState": result["requestState"]} if "requestState" in result else {}
        questions, answers = result.get("inputRequests") or {}, {}
        for key, question in questions.items():
            answers[key] = await self.answer(channel, question)
        if not answers:
            await asyncio.sleep(0.25)  # The server is only asking to be called again.
        return retry | ({"inputResponses": answers} if answers else {})
