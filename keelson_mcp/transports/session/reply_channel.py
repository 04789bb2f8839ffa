"""A call's way back to the MCP client that made it, in either era."""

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
PARKED_SECONDS = 900
Identity = tuple[object, str]
"""What a retry must have in common with the first request: the seat, and the name called."""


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
    parked: "SuspendedCall | None" = None
    progress: float = 0

    def notify(self, method: str, params: Json) -> None:
        if method == "notifications/progress":
            if self.progress_token is None:
                return
            # The host's own reminders give no amount. It must grow, and leave room for the tool's own.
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
        if not self.stateless:
            return await self.peer.request(method, params, via=self.send)
        if self.parked is None:
            raise Refusal("cannot_ask", "A stateless client can be asked only during a call.")
        return await self.parked.ask(method, params)


class SuspendedCall:
    """A stateless client's call that goes on while the client is away, answering a question."""

    task: asyncio.Task[Json]

    def __init__(self, exchange: ReplyChannel, identity: Identity) -> None:
        self.exchange = exchange
        self.identity = identity
        self.questions: dict[str, tuple[Json, asyncio.Future[Json]]] = {}
        self.news = asyncio.Event()
        self._asked = 0

    async def ask(self, method: str, params: Json) -> Json:
        self._asked += 1
        key, answer = (
            f"{versions.QUESTIONS[method]}-{self._asked}",
            asyncio.get_running_loop().create_future(),
        )
        self.questions[key] = {"method": method, "params": params}, answer
        self.news.set()
        try:
            reply: Json = await answer
            return reply
        finally:
            self.questions.pop(key, None)

    def take(self, answers: object) -> None:
        for key, reply in answers.items() if isinstance(answers, dict) else ():
            if key in self.questions and isinstance(reply, dict):
                self.questions.pop(key)[1].set_result(reply)

    def ended(self, task: object) -> None:
        self.news.set()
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

    async def run(self, work: Coroutine[Any, Any, Json], exchange: ReplyChannel, identity: Identity) -> Json:
        parked = exchange.parked = SuspendedCall(exchange, identity)
        parked.task = self.tasks.start(work)
        parked.task.add_done_callback(parked.ended)
        return await self._attend(parked)

    async def resume(self, request: RpcRequest, exchange: ReplyChannel, identity: Identity) -> Json:
        state = request.params["requestState"]
        if state not in self._waiting or self._waiting[state][0].identity != identity:
            raise RpcError(
                INVALID_PARAMS, "This requestState has expired, or belongs to another call. Start over."
            )
        parked, expiry = self._waiting.pop(state)
        expiry.cancel()
        parked.exchange.send, parked.exchange.progress_token = exchange.send, exchange.progress_token
        parked.take(request.params.get("inputResponses"))
        return await self._attend(parked)

    async def _attend(self, parked: SuspendedCall) -> Json:
        try:
            while not parked.task.done() and not parked.questions:
                parked.news.clear()
                await parked.news.wait()
        except asyncio.CancelledError:
            parked.task.cancel()
            raise
        if parked.task.done():
            return parked.task.result()
        state = STATE_PREFIX + secrets.token_urlsafe(24)
        expiry = asyncio.get_running_loop().call_later(PARKED_SECONDS, self._expire, state)
        self._waiting[state] = parked, expiry
        parked.exchange.send = lambda message: None  # Its request is answered, and its token is spent.
        questions = {key: question for key, (question, _) in parked.questions.items()}
        return {"resultType": "input_required", "inputRequests": questions, "requestState": state}

    def _expire(self, state: str) -> None:
        parked, expiry = self._waiting.pop(state)
        expiry.cancel()
        parked.task.cancel()

    def abandon(self, seat: object) -> None:
        """A seat is gone, so nobody will come back for its calls."""
        for state in [state for state, (parked, _) in self._waiting.items() if parked.identity[0] is seat]:
            self._expire(state)
