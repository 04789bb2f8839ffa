"""Runs the turns of conversations, one at a time in each, and stores them however they end."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.progress import capture_progress
from keelson_mcp.contract.provider import Event, Notice, Reply, Request, Text, ToolUse, Turns, Usage
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.features.chat.permissions import TurnPermissions, chat_tools
from keelson_mcp.features.chat.prompts import replay, system_prompt
from keelson_mcp.features.chat.store import Conversations, StoredTurn
from keelson_mcp.features.memory.feature import MemoryFeature
from keelson_mcp.features.models.feature import ModelsFeature

MAX_PROMPT_CHARACTERS = 1_000_000
TOKEN_KINDS = ("input", "output", "cache_read", "cache_write")
_ARGUMENT_CHARACTERS = 200
logger = logging.getLogger(__name__)


@dataclass(eq=False)
class ActiveTurn:
    """A turn in progress."""

    conversation: str
    key: int
    turn: StoredTurn
    call: Call
    notify: Callable[[Json], None]
    chunks: list[str] = field(default_factory=list)
    waiting_for: str | None = None
    """What one of the model's calls is waiting for, such as an approval."""
    refusal: Refusal | None = None
    task: asyncio.Task[Reply] = field(init=False)

    async def stop(self) -> None:
        self.task.cancel()
        await asyncio.wait([self.task])


class Chats:
    def __init__(self, core: Core) -> None:
        self.store = Conversations(core.ledger, core.redactor)
        self.changes = 0
        """Incremented whenever a page would look different."""
        self.active: dict[str, ActiveTurn] = {}
        self._core = core

    @property
    def _providers(self) -> Turns:
        return self._core.features[ModelsFeature].providers()

    def start(
        self,
        call: Call,
        prompt: str,
        conversation: str | None = None,
        provider: str | None = None,
        model: str | None = None,
        tools: Sequence[str] | None = None,
        *,
        write: bool = False,
        notify: Callable[[Json], None] = lambda event: None,
    ) -> ActiveTurn:
        """Start a turn, by default with the provider and model that its conversation last used."""
        permissions = TurnPermissions(tools, write)
        _check_prompt(prompt)
        project, last = call.caller.project, None
        if conversation is not None:
            self.store.require_in(conversation := self.store.find(conversation), project)
            self._require_idle(conversation)
            last = next(self.store.newest_first(conversation))
        provider = self._providers.provider_for(provider or (last.provider if last else None))
        if conversation and not model:  # A mistyped model must not stick.
            earlier = (e for e in self.store.newest_first(conversation) if e.status != "failed")
            model = next((e.model for e in earlier if e.provider == provider), None)
        checkout = str(project.checkout) if project else None
        turn = StoredTurn(time.time(), prompt, provider, model, checkout, call.trace)
        turn.usage = dict.fromkeys(TOKEN_KINDS, 0)
        conversation, key = self.store.add(conversation, project, turn)
        active = self.active[conversation] = ActiveTurn(conversation, key, turn, call, notify)
        active.task = asyncio.create_task(self._run_with_progress(active, permissions, last))
        # Unlike a `finally`, this also runs for a task that is cancelled before its first step.
        active.task.add_done_callback(lambda task: self._finish(active))
        self.changes += 1
        return active

    async def _run_with_progress(
        self, active: ActiveTurn, permissions: TurnPermissions, last: StoredTurn | None
    ) -> Reply:
        def on_progress(message: str) -> None:
            active.waiting_for = message
            self.changes += 1

        with capture_progress(on_progress):
            return await self._run(active, permissions, last)

    async def _run(self, active: ActiveTurn, permissions: TurnPermissions, last: StoredTurn | None) -> Reply:
        turn, on_event = active.turn, partial(self._on_event, active)
        tools = await chat_tools(self._core, permissions, active.call.caller)
        if tools.notice and last is None:
            on_event(Notice("no_files", tools.notice))
        try:
            briefing = await self._core.features[MemoryFeature].client.briefing(active.call)
        except Refusal as refusal:
            briefing = ""
            on_event(Notice("no_memory", f"The model is not given the notebook. {refusal}"))
        request = Request(
            turn.prompt,
            active.call,
            place=tools.place,
            provider=turn.provider,
            model=turn.model,
            system=system_prompt(tools.place, briefing),
            allowed_tools=tools.allowed,
            denied_tools=tools.denied,
            short_list=permissions.tools is None,
            labels={"source": "chat", "conversation": active.conversation},
        )
        # Only a successful turn leaves a session, and vendors store their sessions by folder.
        if last and last.session and (last.provider, last.checkout) == (turn.provider, turn.checkout):
            try:
                return await self._providers.run(replace(request, session=last.session), on_event)
            except Refusal as refusal:
                if refusal.code not in ("unknown_session", "session_too_long"):
                    raise
                on_event(Notice("replayed", f"{last.provider} cannot resume, so it gets the transcript."))
        prompt, cut = replay(islice(self.store.newest_first(active.conversation), 1, None), turn.prompt)
        if cut:
            on_event(Notice("transcript_cut", "The conversation is long, so the model gets only its end."))
        return await self._providers.run(replace(request, prompt=prompt), on_event)

    def _on_event(self, active: ActiveTurn, event: Event) -> None:
        turn = active.turn
        match event:
            case Text(text):
                active.chunks.append(text)
                active.notify({"type": "text", "text": text})
            case ToolUse(name, arguments, ok):
                active.chunks.append("\n\n")
                active.waiting_for = None
                turn.tools.append(use := {"name": name[:_ARGUMENT_CHARACTERS], "ok": ok})
                active.notify({"type": "tool", "arguments": to_text(arguments)[:_ARGUMENT_CHARACTERS], **use})
            case Notice(text=text):
                turn.notices.append(text)
                active.notify({"type": "notice", "text": text})
            case Usage():
                turn.usage = {name: turn.usage[name] + getattr(event, name) for name in TOKEN_KINDS}
        self.changes += 1

    def _finish(self, active: ActiveTurn) -> None:
        turn, task = active.turn, active.task
        del self.active[active.conversation]
        self.changes += 1
        turn.text = "".join(active.chunks).strip()
        if task.cancelled():
            turn.status = "cancelled"
        elif (error := task.exception()) is None:
            turn.status, turn.text, turn.session = "ok", task.result().text, task.result().session
        else:
            if not isinstance(error, Refusal):
                logger.error("A chat's turn failed", exc_info=error)
                error = Refusal("turn_failed", f"The turn failed: {type(error).__name__}: {error}")
            turn.status, turn.error, active.refusal = "failed", str(error), error
        self.store.update(active.key, turn)

    def latest(self, id: str, count: int) -> list[StoredTurn]:
        """The last turns of a conversation, in order, with the one in progress as it now stands."""
        turns = list(islice(self.store.newest_first(id), count))[::-1]
        if active := self.active.get(id):
            so_far = replace(active.turn, prompt=turns[-1].prompt, text="".join(active.chunks).strip())
            notices = [*so_far.notices, *filter(None, [active.waiting_for])]
            turns[-1] = replace(so_far, status="running", notices=notices)
        return turns

    async def stop(self, id: str) -> None:
        if active := self.active.get(self.store.find(id)):
            await active.stop()

    async def stop_all(self, caller: Caller | None = None) -> None:
        """Stop every turn, or those that `caller` started."""
        turns = (active for active in self.active.values() if caller is None or active.call.caller is caller)
        await asyncio.gather(*(active.stop() for active in turns))

    async def delete(self, id: str) -> None:
        self._require_idle(id := self.store.find(id))
        self.changes += 1
        await self.store.delete(id)

    def _require_idle(self, id: str) -> None:
        if id in self.active:
            remedy = "Wait for it, or stop it: with Ctrl-C where it runs, or on the viewer's Chat page."
            raise Refusal("conversation_busy", f"The conversation {id} is in the middle of a turn.", remedy)


def _check_prompt(prompt: str) -> None:
    if not prompt.strip():
        raise Refusal("bad_arguments", "The message is empty.", "Give it as an argument, or on stdin.")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        message = f"The message is over the limit of {MAX_PROMPT_CHARACTERS:,} characters."
        raise Refusal("bad_arguments", message, "Put it in a file of the project, and name the file.")
