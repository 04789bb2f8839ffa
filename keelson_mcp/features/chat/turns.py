"""Runs the turns of conversations, one at a time in each, and stores them however they end."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, encode
from keelson_mcp.contract.progress import capture_progress
from keelson_mcp.contract.provider import Notice, Reply, Request, Turns
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.features.chat.active_turn import ActiveTurn
from keelson_mcp.features.chat.permissions import TurnPermissions, chat_tools
from keelson_mcp.features.chat.prompts import replay, system_prompt
from keelson_mcp.features.chat.store import Conversations, StoredTurn
from keelson_mcp.features.memory.feature import MemoryFeature
from keelson_mcp.features.memory.text_copies import Passage
from keelson_mcp.features.models.feature import ModelsFeature

MAX_PROMPT_CHARACTERS = 1_000_000
TOKEN_KINDS = ("input", "output", "cache_read", "cache_write")


class Chats:
    def __init__(self, core: Core) -> None:
        self.store = Conversations(core.ledger, core.redactor)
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
        project, last, chosen = call.caller.project, None, model
        if conversation is not None:
            self.store.require_in(conversation := self.store.find(conversation), project)
            self._require_idle(conversation)
            last = next(self.store.newest_first(conversation))
        provider = self._providers.provider_for(provider or (last.provider if last else None))
        if conversation and not model:
            model = self._model_so_far(conversation, provider)
        reverted = last and last.provider == provider and not chosen and last.model != model
        checkout = str(project.checkout) if project else None
        turn = StoredTurn(time.time(), prompt, provider, model, checkout, call.trace)
        turn.usage = dict.fromkeys(TOKEN_KINDS, 0)
        conversation, key = self.store.add(conversation, project, turn)
        active = self.active[conversation] = ActiveTurn(self.store, conversation, key, turn, call, notify)
        if last and reverted:
            text = f"{last.model} failed, so this turn goes back to {model or 'the default model'}."
            active.on_event(Notice("model_reverted", text))
        active.task = asyncio.create_task(self._run_with_progress(active, permissions, last))
        # Unlike a `finally`, this also runs for a task that is cancelled before its first step.
        active.task.add_done_callback(lambda task: self._finish(active))
        return active

    def _model_so_far(self, conversation: str, provider: str) -> str | None:
        """The last model that did not fail, so that a mistyped one does not stick, or else the last tried."""
        failed = []
        for turn in self.store.newest_first(conversation):
            if turn.provider == provider:
                if turn.status != "failed":
                    return turn.model
                failed.append(turn.model)
        return failed[0] if failed else None

    async def _run_with_progress(
        self, active: ActiveTurn, permissions: TurnPermissions, last: StoredTurn | None
    ) -> Reply:
        with capture_progress(active.on_progress):
            return await self._run(active, permissions, last)

    async def _run(self, active: ActiveTurn, permissions: TurnPermissions, last: StoredTurn | None) -> Reply:
        turn, on_event = active.turn, active.on_event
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

    def _finish(self, active: ActiveTurn) -> None:
        del self.active[active.conversation]
        active.finish()

    def latest(self, id: str, count: int, skip: int = 0) -> list[StoredTurn]:
        """A conversation's last turns, in order, without the very last `skip`."""
        turns = list(islice(islice(self.store.newest_first(id), skip, None), count))[::-1]
        if turns and not skip and (active := self.active.get(id)):
            turns[-1].status = "running"
            turns[-1].notices += filter(None, [active.waiting_for])
        return turns

    async def erase(self, passage: Passage) -> int:
        """A running turn would store its copy again, so that is refused."""
        for id, active in self.active.items():
            active.save()
            if passage.is_in(encode(vars(active.turn))):
                message = f"The entry is hidden, but a running turn of the conversation {id} holds its text."
                raise Refusal("conversation_busy", message, "Forget it again when that turn has ended.")
        return await self.store.erase(passage)

    async def stop(self, id: str) -> None:
        if active := self.active.get(self.store.find(id)):
            await active.stop()

    async def stop_all(self, caller: Caller | None = None) -> None:
        """Stop every turn, or those that `caller` started."""
        turns = (active for active in self.active.values() if caller is None or active.call.caller is caller)
        await asyncio.gather(*(active.stop() for active in turns))

    async def delete(self, id: str) -> None:
        self._require_idle(id := self.store.find(id))
        await self.store.delete(id)

    def _require_idle(self, id: str) -> None:
        if id in self.active:
            remedy = "Wait for it, or stop it: with Ctrl-C where it runs, or on the viewer's Chat page."
            raise Refusal("conversation_busy", f"The conversation {id} is in the middle of a turn.", remedy)


def _check_prompt(prompt: str) -> None:
    if not prompt.strip():
        raise Refusal("bad_arguments", "The message is empty.", "Write what the model should do.")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        message = f"The message is over the limit of {MAX_PROMPT_CHARACTERS:,} characters."
        raise Refusal("bad_arguments", message, "Put it in a file of the project, and name the file.")
