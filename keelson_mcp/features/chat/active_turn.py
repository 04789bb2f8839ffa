"""A turn in progress. It is stored as it goes, so that neither Stop nor a crash loses what was shown."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import apsw

from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.provider import Event, Finished, Notice, Reply, Text, ToolStart, ToolUse, Usage
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.chat.store import Conversations, StoredTurn

SAVE_SECONDS = 0.2
SAVE_CHARACTERS_PER_SECOND = 500_000
"""A save rewrites the whole turn, so a very long one is saved less often."""
_SHOWN_CHARACTERS = 200
logger = logging.getLogger(__name__)


@dataclass(eq=False)
class ActiveTurn:
    store: Conversations
    conversation: str
    key: int
    turn: StoredTurn
    call: Call
    notify: Callable[[Json], None]
    waiting_for: str | None = None
    """What one of the model's calls is waiting for, such as an approval."""
    refusal: Refusal | None = None
    task: asyncio.Task[Reply] = field(init=False)
    _unsaved: list[str] = field(init=False, default_factory=list)
    _timer: asyncio.TimerHandle | None = field(init=False, default=None)

    async def stop(self) -> None:
        self.task.cancel()
        await asyncio.wait([self.task])

    def on_progress(self, message: str) -> None:
        self.waiting_for = message
        self.store.changes += 1

    def on_event(self, event: Event) -> None:
        turn = self.turn
        match event:
            case Text(text):
                self._say(text)
            case ToolStart(name, arguments):
                self._take_text()
                turn.steps.append({"name": name[:_SHOWN_CHARACTERS], "ok": None})
                self._report_call("tool_start", turn.steps[-1], arguments)
            case ToolUse(name, arguments, ok):
                self._take_text()
                self.waiting_for = None
                self._report_call("tool", turn.end_call(name[:_SHOWN_CHARACTERS], ok=ok), arguments)
            case Notice(text=text):
                turn.notices.append(text)
                self._save_soon()
                self.notify({"type": "notice", "text": text})
            case Usage():
                turn.usage = {kind: spent + getattr(event, kind) for kind, spent in turn.usage.items()}
                self._save_soon()
            case Finished(text):
                self._say_if_not_streamed(text)

    def _say(self, text: str) -> None:
        self._unsaved.append(text)
        self._save_soon()
        self.notify({"type": "text", "text": text})

    def _say_if_not_streamed(self, answer: str) -> None:
        self._take_text()
        if not "".join(self.turn.said.split()).endswith("".join(answer.split())):
            after_text = self.turn.steps and "text" in self.turn.steps[-1]
            self._say(f"\n\n{answer}" if after_text else answer)

    def _report_call(self, type: str, step: Json, arguments: Json) -> None:
        self.save()
        self.notify({"type": type, "arguments": to_text(arguments)[:_SHOWN_CHARACTERS], **step})

    def _take_text(self) -> None:
        self.turn.add_text("".join(self._unsaved))
        self._unsaved.clear()

    def _save_soon(self) -> None:
        if self._timer is None:
            size = len(self.turn.prompt) + len(self.turn.said)
            seconds = max(SAVE_SECONDS, size / SAVE_CHARACTERS_PER_SECOND)
            self._timer = asyncio.get_running_loop().call_later(seconds, self.save)

    def save(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._take_text()
        try:
            self.store.update(self.key, self.turn)
        except apsw.Error as error:  # The answer is paid for, and its caller can still read it.
            logger.error("A chat's turn was not stored: %s", error)

    def finish(self) -> None:
        """Store how the task ended."""
        turn, task = self.turn, self.task
        if task.cancelled():
            turn.status = "cancelled"
        elif (error := task.exception()) is None:
            turn.status, turn.text, turn.session = "ok", task.result().text, task.result().session
        else:
            if not isinstance(error, Refusal):
                logger.error("A chat's turn failed", exc_info=error)
                error = Refusal("turn_failed", f"The turn failed: {type(error).__name__}: {error}")
            turn.status, turn.error, self.refusal = "failed", str(error), error
        self.save()
