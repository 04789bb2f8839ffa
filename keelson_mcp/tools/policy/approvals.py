"""Holds calls until a person approves or rejects them.

An approval belongs to the waiting call, so it covers those arguments once, and no other call can use it.
"""

import asyncio
import copy
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, decode, encode, to_text
from keelson_mcp.contract.progress import announce, remind
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Ask, Call, Spec
from keelson_mcp.ledger.chain import printable
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.protocol import large_json
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.settings.loader import Settings
from keelson_mcp.tools import timeout
from keelson_mcp.tools.policy.rules import Rules, with_reason
from keelson_mcp.tools.redaction.redactor import Redactor, credentials, recordable

MAX_PENDING = 64
MAX_PER_SESSION = 32
MAX_SHOWN_BYTES = 128 * 1024
"""A person must see all the arguments to approve them, so a larger call is denied."""
REMINDER_SECONDS = 15
Decision = Literal["approve", "reject"]
# There is no default, so a client that accepts forms automatically approves nothing.
_FORM: Json = {
    "type": "object",
    "properties": {"decision": {"type": "string", "title": "Decision", "enum": ["approve", "reject"]}},
    "required": ["decision"],
}
_REMEDY = "Do without it, or ask the user."
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PendingApproval:
    """A waiting call as it is shown to a person, with secrets masked."""

    id: str
    tool: str
    arguments: Json
    callers: Sequence[str]
    project: str | None
    reasons: Sequence[str]
    findings: Sequence[str]
    expires: float

    @property
    def text(self) -> str:
        """The arguments, one on each line, with invisible and reordering characters escaped."""
        lines = (f"{to_text(name)}: {to_text(value)}" for name, value in self.arguments.items())
        return "\n".join(map(printable, lines))


@dataclass(frozen=True)
class _Pending:
    question: PendingApproval
    call: Call
    answer: asyncio.Future[Refusal | None]


class Approvals:
    def __init__(self, settings: Settings, rules: Rules, ledger: Ledger, redactor: Redactor) -> None:
        self.changes = 0
        self._settings, self._rules, self._ledger, self._redactor = settings, rules, ledger, redactor
        self._pending: dict[str, _Pending] = {}

    @property
    def questions(self) -> list[PendingApproval]:
        """Oldest first."""
        return [pending.question for pending in self._pending.values()]

    def questions_of(self, is_wanted: Callable[[Caller], bool]) -> list[PendingApproval]:
        """The questions about some callers' calls, oldest first."""
        return [pending.question for pending in self._pending.values() if is_wanted(pending.call.caller)]

    async def check(self, spec: Spec, call: Call) -> None:
        """Apply the rules and ask for approvals, for work that an admitted call does under another name."""
        if (asks := await self._rules.check(spec, call)) and not call.approved:
            await self.obtain(spec, call, asks)

    async def obtain(self, spec: Spec, call: Call, asks: Sequence[Ask]) -> None:
        """Return once a person has approved the call, or raise `Refusal`."""
        seconds = self._rules.ask_timeout(call.caller.project)
        pending = self._open(spec, call, asks, seconds)
        id, eliciting = pending.question.id, None
        if all(ask.elicit for ask in asks) and "elicitation" in call.channel.capabilities:
            eliciting = asyncio.create_task(self._elicit(pending))
        try:
            await self._wait(pending, seconds)
            late = f"{spec.name} is denied, because nobody approved it within {seconds:g} s."
            self._drop(id, "expired", Refusal("denied", late, _REMEDY))
        finally:
            self._drop(id, "withdrawn", None)
            if eliciting:
                eliciting.cancel()
        if refusal := pending.answer.result():
            raise refusal
        call.approved = True
        # Minutes may have passed, and no call runs under outdated rules.
        await self._settings.refresh()
        await self._rules.check(spec, call)

    def resolve(self, id: str, decision: Decision, by: str, reason: str = "") -> PendingApproval:
        """Answer an approval as the actor `by`. If the ledger cannot record that, the call keeps waiting."""
        if (pending := self._pending.get(id.strip().lower())) is None:
            message = f"No call waits for the approval {id[:100]!r}: it may be settled, expired or withdrawn."
            raise Refusal("unknown_approval", message, "`keelson-mcp approval list` shows those that wait.")
        question = pending.question
        self._record("answered", pending, by, {"decision": decision, "reason": reason})
        rejected = Refusal(
            "denied", with_reason(f"{question.tool} was rejected by the user", reason), _REMEDY
        )
        self._settle(pending, None if decision == "approve" else rejected)
        return question

    def close(self) -> None:
        for id in list(self._pending):
            self._drop(id, "withdrawn", Refusal("denied", "The host stopped before the call was approved."))

    def _open(self, spec: Spec, call: Call, asks: Sequence[Ask], seconds: float) -> _Pending:
        own = sum(
            other.call.caller.session_key is call.caller.session_key for other in self._pending.values()
        )
        if own >= MAX_PER_SESSION or len(self._pending) >= MAX_PENDING:
            message = f"{spec.name} needs an approval, and {len(self._pending)} calls already wait for one."
            raise Refusal("denied", message, "The user can settle them: `keelson-mcp approval list`.")
        if large_json.is_long(call.arguments):  # Copying and masking them would hold up the loop.
            raise _too_large(spec)
        call.arguments = copy.deepcopy(call.arguments)  # An embedder's own dict might change meanwhile.
        self._redactor.learn(credentials(call.arguments))
        shown = encode(self._redactor.outbound.apply(recordable(spec, call.arguments)))
        if len(shown) > MAX_SHOWN_BYTES:
            raise _too_large(spec)
        project, mask = call.caller.project, self._redactor.outbound
        question = PendingApproval(
            os.urandom(4).hex(),
            spec.name,
            decode(shown),
            mask.apply(list(call.caller.chain)),
            str(project.checkout) if project else None,
            mask.apply([f"{ask.reason} ({ask.source})" if ask.reason else ask.source for ask in asks]),
            call.findings,
            time.time() + seconds,
        )
        pending = _Pending(question, call, asyncio.get_running_loop().create_future())
        asked = {name: getattr(question, name) for name in ("reasons", "findings", "callers")}
        asked["arguments"] = recordable(spec, call.arguments, stored=True)
        self._record("asked", pending, call.caller.actor, asked)
        self._pending[question.id] = pending
        self.changes += 1
        return pending

    async def _wait(self, pending: _Pending, seconds: float) -> None:
        """Wait for the answer. The reminders also reset the timeout of clients that watch progress."""
        question, now = pending.question, asyncio.get_running_loop().time
        command = f"keelson-mcp approval resolve {question.id}"
        message = f"{question.tool} waits for the user's approval: `{command} --approve`, or `--reject`."
        deadline = now() + seconds
        pause = 1  # Remind soon, because whoever started a run may only now be following it.
        with timeout.paused() as enclosing:
            while not pending.answer.done() and (left := deadline - now()) > 0:
                for channel in {pending.call.channel, *(each.channel for each in enclosing if each.running)}:
                    remind(channel, message)
                announce(message)
                await asyncio.wait([pending.answer], timeout=min(left, pause, REMINDER_SECONDS))
                pause = REMINDER_SECONDS

    async def _elicit(self, pending: _Pending) -> None:
        """Ask in the client's form. If it is dismissed or cannot be shown, the operator can still answer."""
        question, call = pending.question, pending.call
        message = "\n\n".join([f"Allow {question.tool}?", question.text, *question.reasons])
        with suppress(Refusal, RpcError):
            match await call.channel.ask(
                "elicitation/create", {"message": message, "requestedSchema": _FORM}
            ):
                case {"action": "accept", "content": {"decision": "approve" | "reject" as decision}}:
                    self.resolve(question.id, decision, f"human:{call.caller.name}")
                case {"action": "decline"}:
                    self.resolve(question.id, "reject", f"human:{call.caller.name}")

    def _drop(self, id: str, how: str, refusal: Refusal | None) -> None:
        if pending := self._pending.get(id):
            self._settle(pending, refusal or Refusal("denied", "The question was withdrawn."))
            try:
                self._record(how, pending, "host:approvals", {})
            except Refusal as failure:
                logger.error("The end of the approval %s is not in the ledger: %s", id, failure)

    def _settle(self, pending: _Pending, refusal: Refusal | None) -> None:
        del self._pending[pending.question.id]
        self.changes += 1
        pending.answer.set_result(refusal)

    def _record(self, what: str, pending: _Pending, actor: str, details: Json) -> None:
        question, call = pending.question, pending.call
        self._ledger.event(
            f"approval.{what}",
            actor=actor,
            project=call.caller.project_id,
            trace=call.trace,
            parent=call.intent or call.parent,
            payload=self._redactor.record({"approval": question.id, "tool": question.tool} | details),
        )


def _too_large(spec: Spec) -> Refusal:
    message = f"{spec.name} needs an approval, and its arguments are too large to show for one"
    return Refusal("denied", f"{message}: over {MAX_SHOWN_BYTES >> 10} KiB.", "Make smaller calls.")
