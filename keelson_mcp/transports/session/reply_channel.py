"""Sends a call's notifications and questions to the MCP client that made it."""

import asyncio
import secrets
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.protocol import versions
from keelson_mcp.protocol.errors import INVALID_PARAMS, RpcError
from keelson_mcp.protocol.peer import Peer, RpcRequest, Send, notification
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.tools.redaction.redactor import Redactor

STATE_PREFIX = "keelson-parked:"
SUSPENDED_SECONDS = 900
Identity = tuple[object, str]
"""What a retry must share with the first request: the session key and the tool's name."""


@dataclass(slots=True, eq=False)
class ReplyChannel:
    """The channel of one request, or of a whole handshake session."""

    peer: Peer
    send: Send
    redactor: Redactor
    stateless: bool
    capabilities: Json
    log_level: str | None
    progress_token: object = None
    suspended: "SuspendedCall | None" = None
    progress: float = 0

    def notify(self, method: str, params: Json) -> None:
        if method == "notifications/progress":
            if self.progress_token is None:
                return
            # The host's own reminders have no amount. Progress must grow, so add a tiny step.
            params = (
                {"progress": round(self.progress + 1e-3, 3)} | params | {"progressToken": self.progress_token}
            )
            if isinstance(params["progress"], int | float) and abs(params["progress"]) < 1e12:
                self.progress = params["progress"]
        elif method == "notifications/message" and not self._wants(params.get("level")):
            return
        self.send(notification(method, self.redactor.results.apply(params)))

    def _wants(self, level: object) -> bool:
        if self.log_level is None or level not in versions.LOG_LEVELS:
            return self.log_level is not None or not self.stateless
        return versions.LOG_LEVELS.index(level) >= versions.LOG_LEVELS.index(self.log_level)

    async def ask(self, method: str, params: Json) -> Json:
        if needed := versions.missing_capability(method, params, self.capabilities):
            raise Refusal("cannot_ask", f"The client cannot answer {method}: it does not declare {needed}.")
        params = self.redactor.results.apply(params)
        if method == "elicitation/create" and params.get("mode") == "url":
            params = self._url_elicitation(params)
        if self.suspended is not None:
            return await self.suspended.ask(method, params)
        if self.stateless:
            raise Refusal("cannot_ask", "A stateless client can be asked only during a call.")
        return await self.peer.request(method, params, via=self.send)

    def _url_elicitation(self, params: Json) -> Json:
        """The handshake version requires an `elicitationId`, and the stateless version has none."""
        if self.stateless:
            return {key: value for key, value in params.items() if key != "elicitationId"}
        return {"elicitationId": secrets.token_urlsafe(12)} | params


class SuspendedCall:
    """A call that keeps running after its request was answered, with a question or with a task."""

    task: asyncio.Task[Json]

    def __init__(self, channel: ReplyChannel, identity: Identity) -> None:
        self.channel = channel
        self.identity = identity
        self.questions: dict[str, tuple[Json, asyncio.Future[Json]]] = {}
        self.changed = asyncio.Event()
        self.early_reply: Json | None = None
        self._asked = 0

    def start(self, work: asyncio.Task[Json]) -> None:
        self.task = work
        work.add_done_callback(self.on_done)

    def reply_early(self, result: Json) -> None:
        """Answer the request with this, and go on running."""
        self.early_reply = result
        self.changed.set()

    async def ask(self, method: str, params: Json) -> Json:
        self._asked += 1
        key = f"{versions.QUESTIONS[method]}-{self._asked}"
        answer: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self.questions[key] = {"method": method, "params": params}, answer
        self.changed.set()
        try:
            return await answer
        finally:
            self.questions.pop(key, None)

    def answer(self, answers: object) -> None:
        for key, reply in answers.items() if isinstance(answers, dict) else ():
            if key in self.questions and isinstance(reply, dict):
                self.questions.pop(key)[1].set_result(reply)

    def on_done(self, task: object) -> None:
        self.changed.set()
        for _, answer in self.questions.values():
            if not answer.done():
                answer.set_exception(Refusal("cannot_ask", "The call ended before the client answered."))


class SuspendedCalls:
    """Turns a question that comes in the middle of a call into an `input_required` result and a retry."""

    def __init__(self) -> None:
        self.tasks = Tasks()
        self._waiting: dict[str, tuple[SuspendedCall, asyncio.TimerHandle]] = {}

    @staticmethod
    def is_retry(request: RpcRequest) -> bool:
        return str(request.params.get("requestState")).startswith(STATE_PREFIX)

    async def run(self, work: Coroutine[Any, Any, Json], channel: ReplyChannel, identity: Identity) -> Json:
        suspended = channel.suspended = SuspendedCall(channel, identity)
        suspended.start(self.tasks.start(work))
        return await self._wait(suspended)

    async def resume(self, request: RpcRequest, channel: ReplyChannel, identity: Identity) -> Json:
        state = request.params["requestState"]
        if state not in self._waiting or self._waiting[state][0].identity != identity:
            raise RpcError(
                INVALID_PARAMS, "This requestState has expired, or belongs to another call. Start over."
            )
        suspended, expiry = self._waiting.pop(state)
        expiry.cancel()
        suspended.channel.send, suspended.channel.progress_token = channel.send, channel.progress_token
        suspended.answer(request.params.get("inputResponses"))
        return await self._wait(suspended)

    async def _wait(self, suspended: SuspendedCall) -> Json:
        try:
            while not (suspended.task.done() or suspended.questions or suspended.early_reply):
                suspended.changed.clear()
                await suspended.changed.wait()
        except asyncio.CancelledError:
            suspended.task.cancel()
            raise
        if suspended.task.done() and not suspended.early_reply:
            return suspended.task.result()
        # The request is answered, so its progress token is void.
        suspended.channel.send = lambda message: None
        if suspended.early_reply:
            return suspended.early_reply
        state = STATE_PREFIX + secrets.token_urlsafe(24)
        expiry = asyncio.get_running_loop().call_later(SUSPENDED_SECONDS, self._expire, state)
        self._waiting[state] = suspended, expiry
        questions = {key: question for key, (question, _) in suspended.questions.items()}
        return {"resultType": "input_required", "inputRequests": questions, "requestState": state}

    def _expire(self, state: str) -> None:
        suspended, expiry = self._waiting.pop(state)
        expiry.cancel()
        suspended.task.cancel()

    def abandon(self, session_key: object) -> None:
        """Cancel the calls of a session that has ended."""
        for state in [
            state for state, (suspended, _) in self._waiting.items() if suspended.identity[0] is session_key
        ]:
            self._expire(state)
