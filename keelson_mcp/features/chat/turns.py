"""The turns of conversations: one at a time in each, and kept however they end."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import islice

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.progress import capture_progress
from keelson_mcp.contract.provider import Event, Notice, Reply, Request, Text, ToolUse, Turns, Usage
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.features.chat.permissions import TurnPermissions, reach_for
from keelson_mcp.features.chat.prompts import replay, system_prompt
from keelson_mcp.features.chat.store import Conversations, StoredTurn
from keelson_mcp.features.memory.feature import MemoryFeature
from keelson_mcp.features.models.feature import ModelsFeature

MAX_PROMPT_CHARACTERS = 1_000_000
SPENT = ("input", "output", "cache_read", "cache_write")
_ARGUMENT_CHARACTERS = 200
logger = logging.getLogger(__name__)


@dataclass(eq=False)
class ActiveTurn:
    """A turn in progress."""

    conversation: str
    key: int
    exchange: StoredTurn
    call: Call
    tell: Callable[[Json], None]
    said: list[str] = field(default_factory=list)
    held: str | None = None
    """What a call of the model's is waiting for."""
    refusal: Refusal | None = None
    task: asyncio.Task[Reply] = field(init=False)

    async def stop(self) -> None:
        self.task.cancel()
        await asyncio.wait([self.task])


class Chats:
    def __init__(self, core: Core) -> None:
        self.store = Conversations(core.ledger, core.redactor)
        self.changes = 0
        """It grows whenever a page would look different."""
        self.live: dict[str, ActiveTurn] = {}
        self._core = core

    @property
    def _turns(self) -> Turns:
        return self._core.features[ModelsFeature].providers()

    def start(
        self,
        call: Call,
        prompt: str,
        leave: TurnPermissions,
        *,
        conversation: str | None = None,
        provider: str | None = None,
        model: str | None = None,
        tell: Callable[[Json], None] = lambda event: None,
    ) -> ActiveTurn:
        """Begin a turn, by default with the provider and model that its conversation last had."""
        _check(prompt)
        project, last = call.caller.project, None
        if conversation is not None:
            self.store.require_in(conversation := self.store.find(conversation), project)
            self._require_idle(conversation)
            last = next(self.store.backwards(conversation))
        provider = self._turns.provider_for(provider or (last.provider if last else None))
        if conversation and not model:  # A mistyped model must not stick.
            earlier = (e for e in self.store.backwards(conversation) if e.status != "failed")
            model = next((e.model for e in earlier if e.provider == provider), None)
        checkout = str(project.checkout) if project else None
        exchange = StoredTurn(time.time(), prompt, provider, model, checkout, call.trace)
        exchange.usage = dict.fromkeys(SPENT, 0)
        conversation, key = self.store.add(conversation, project, exchange)
        live = self.live[conversation] = ActiveTurn(conversation, key, exchange, call, tell)
        live.task = asyncio.create_task(self._attend(live, leave, last))
        # Unlike a `finally`, this also runs for a task that is cancelled before its first step.
        live.task.add_done_callback(lambda task: self._settle(live))
        self.changes += 1
        return live

    async def _attend(self, live: ActiveTurn, leave: TurnPermissions, last: StoredTurn | None) -> Reply:
        def hold(message: str) -> None:
            live.held = message
            self.changes += 1

        with capture_progress(hold):
            return await self._run(live, leave, last)

    async def _run(self, live: ActiveTurn, leave: TurnPermissions, last: StoredTurn | None) -> Reply:
        exchange = live.exchange

        def hear(event: Event) -> None:
            self._hear(live, event)

        reach = await reach_for(leave, live.call.caller, self._core.registry, self._core.guardian)
        if reach.remark and last is None:
            hear(Notice("no_files", reach.remark))
        try:
            briefing = await self._core.features[MemoryFeature].client.briefing(live.call)
        except Refusal as refusal:
            briefing = ""
            hear(Notice("no_memory", f"The model is not given the notebook. {refusal}"))
        request = Request(
            exchange.prompt,
            live.call,
            place=reach.place,
            provider=exchange.provider,
            model=exchange.model,
            system=system_prompt(reach.place, briefing),
            allowed_tools=reach.allowed,
            denied_tools=reach.denied,
            labels={"source": "chat", "conversation": live.conversation},
        )
        # Only a turn that ended well leaves a session, and vendors file theirs by folder.
        if last and last.session and (last.provider, last.checkout) == (exchange.provider, exchange.checkout):
            try:
                return await self._turns.run(replace(request, session=last.session), hear)
            except Refusal as refusal:
                if refusal.code not in ("unknown_session", "session_too_long"):
                    raise
                hear(Notice("replayed", f"{last.provider} cannot go on, so it gets the transcript."))
        prompt, cut = replay(islice(self.store.backwards(live.conversation), 1, None), exchange.prompt)
        if cut:
            hear(Notice("transcript_cut", "The conversation is long, so the model gets only its end."))
        return await self._turns.run(replace(request, prompt=prompt), hear)

    def _hear(self, live: ActiveTurn, event: Event) -> None:
        exchange = live.exchange
        match event:
            case Text(text):
                live.said.append(text)
                live.tell({"type": "text", "text": text})
            case ToolUse(name, arguments, ok):
                live.said.append("\n\n")
                live.held = None
                exchange.tools.append(use := {"name": name[:_ARGUMENT_CHARACTERS], "ok": ok})
                live.tell({"type": "tool", "arguments": to_text(arguments)[:_ARGUMENT_CHARACTERS], **use})
            case Notice(text=text):
                exchange.notices.append(text)
                live.tell({"type": "notice", "text": text})
            case Usage():
                exchange.usage = {name: exchange.usage[name] + getattr(event, name) for name in SPENT}
        self.changes += 1

    def _settle(self, live: ActiveTurn) -> None:
        exchange, task = live.exchange, live.task
        del self.live[live.conversation]
        self.changes += 1
        exchange.text = "".join(live.said).strip()
        if task.cancelled():
            exchange.status = "cancelled"
        elif (error := task.exception()) is None:
            exchange.status, exchange.text, exchange.session = "ok", task.result().text, task.result().session
        else:
            if not isinstance(error, Refusal):
                logger.error("A chat's turn failed", exc_info=error)
                error = Refusal("turn_failed", f"The turn failed: {type(error).__name__}: {error}")
            exchange.status, exchange.error, live.refusal = "failed", str(error), error
        self.store.update(live.key, exchange)

    def latest(self, id: str, count: int) -> list[StoredTurn]:
        """The last turns of a conversation, in order, with the one in progress as it now stands."""
        exchanges = list(islice(self.store.backwards(id), count))[::-1]
        if live := self.live.get(id):
            so_far = replace(live.exchange, prompt=exchanges[-1].prompt, text="".join(live.said).strip())
            notices = [*so_far.notices, *filter(None, [live.held])]
            exchanges[-1] = replace(so_far, status="running", notices=notices)
        return exchanges

    async def stop(self, id: str) -> None:
        if live := self.live.get(self.store.find(id)):
            await live.stop()

    async def stop_those_of(self, caller: Caller) -> None:
        await asyncio.gather(*(live.stop() for live in self.live.values() if live.call.caller is caller))

    async def close(self) -> None:
        await asyncio.gather(*(live.stop() for live in self.live.values()))

    async def delete(self, id: str) -> str:
        self._require_idle(id := self.store.find(id))
        self.changes += 1
        await self.store.delete(id)
        return id

    def _require_idle(self, id: str) -> None:
        if id in self.live:
            remedy = "Wait for it, or stop it: with Ctrl-C where it runs, or on the viewer's Chat page."
            raise Refusal("conversation_busy", f"The conversation {id} is in the middle of a turn.", remedy)


def _check(prompt: str) -> None:
    if not prompt.strip():
        raise Refusal("bad_arguments", "The message is empty.", "Give it as an argument, or on stdin.")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        message = f"The message is over the limit of {MAX_PROMPT_CHARACTERS:,} characters."
        raise Refusal("bad_arguments", message, "Put it in a file of the project, and name the file.")
