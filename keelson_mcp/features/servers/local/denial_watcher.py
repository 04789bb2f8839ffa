"""Reports to a caller what a child's sandbox denied during its call. Where it can, it asks the user first."""

import asyncio
import contextlib
import contextvars
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import DENIED, Json, to_text
from keelson_mcp.contract.tool import Call
from keelson_mcp.guardian import Process
from keelson_mcp.guardian.denials.advice import GrantAdvice, advise, explain
from keelson_mcp.guardian.denials.harmless import is_usual_at_start
from keelson_mcp.guardian.denials.log import Decision, Denial, DenialSet
from keelson_mcp.guardian.denials.messages import UNSEEN
from keelson_mcp.guardian.project_guard.guard import is_env_file
from keelson_mcp.protocol.errors import RpcError

MAX_QUESTIONS = 3
"""Per call. Further denials are only reported."""


class Permissions(Protocol):
    """What a server or a rib is allowed, and how that changes."""

    def is_granted(self, advice: GrantAdvice, caller: Caller) -> bool:
        """Whether that was allowed since the process started."""

    def is_declined(self, denial: Denial, caller: Caller) -> bool: ...

    async def ask(self, advice: GrantAdvice, call: Call) -> None:
        """Have the user grant or decline it, if the user can be asked."""

    def report(self, advice: GrantAdvice, caller: Caller) -> Json:
        """Keep it for the operator. Returns `what`, the command as `grant`, and the `note` for the caller."""


@dataclass(eq=False)
class OpenCall:
    """A call that waits for a child, or for its start."""

    call: Call
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    questions: int = 0


class DenialWatcher:
    """Watches one process. `starter` is the caller for which it was started."""

    def __init__(self, process: Process, permissions: Permissions, starter: Caller) -> None:
        self._process, self._permissions, self._starter = process, permissions, starter
        self.calls: Sequence[OpenCall] = ()
        self.pause: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        """Pauses the startup timeout while the user is asked."""
        self.on_missed_question: Callable[[], None] = lambda: None
        """Called when the user would have been asked, had a call been waiting."""
        self.must_restart = False
        """Whether it was granted something that only a new sandbox can give."""
        self._at_start: list[Denial] | None = None
        self._unread_settings: list[Denial] = []
        self._start_reported_to: set[object] = set()
        self._asked: set[tuple[str, ...]] = set()
        self._one_question = asyncio.Lock()
        self._last = DenialSet()
        process.denials.ask = self._ask

    def started(self) -> None:
        """The server has listed its tools. What it was denied so far may affect any later result."""
        denials = self._take_unclaimed().all(probes=True)
        self._at_start = [denial for denial in denials if not denial.probe]
        self._unread_settings = [d for d in denials if d.probe and is_env_file(os.path.basename(d.subject))]
        self._report(self._at_start, self._starter)

    async def watch(self, call: Call, reply: Awaitable[Json]) -> Json:
        """The reply, with what was denied added to it."""
        with self._process.denials.collect() as found:
            self._last, result = found, {}
            try:
                result = await reply
            except RpcError as error:
                if rows := self._of_call(call, found, failed=True):
                    raise RpcError(error.code, f"{error.message}\n{_note(rows)}", error.data) from None
                raise
            finally:
                self._keep_named_files(call, result)
        self._last = DenialSet()
        rows = self._of_call(call, found, failed=result.get("isError") is True)
        return _with_note(result, rows) if rows else result

    def explain_failure(self) -> str:
        """The denials that may explain why the process exited or did not answer."""
        denials = [*self._last.all(probes=True), *self._process.denials.unclaimed.all(probes=True)]
        caller = self.calls[-1].call.caller if self.calls else self._starter
        return _note(self._report(_worth_reporting(denials, failed=True), caller) or self._unseen())

    def _unseen(self) -> list[Json]:
        """For a failure that the sandbox may have caused, where no seccomp listener can confirm it."""
        return [{"what": None, "grant": None, "note": UNSEEN}] if self._process.is_unwatched else []

    def _of_call(self, call: Call, found: DenialSet, *, failed: bool) -> list[Json]:
        earlier = self._take_unclaimed().all(probes=False)
        if self._at_start and call.caller.session_key not in self._start_reported_to:
            self._start_reported_to.add(call.caller.session_key)
            earlier += self._at_start
        if not (denials := found.all(probes=True) + self._unread_settings * failed) and not earlier:
            return self._unseen() if failed else []
        arguments = to_text(call.arguments)
        named = [replace(d, probe=False) if _names(arguments, d.subject) else d for d in denials]
        return self._report(_worth_reporting([*named, *earlier], failed=failed), call.caller)

    def _take_unclaimed(self) -> DenialSet:
        log = self._process.denials
        taken, log.unclaimed = log.unclaimed, DenialSet()
        return taken

    def _report(self, denials: Sequence[Denial], caller: Caller) -> list[Json]:
        advices = explain(denials, self._process.plan, caller.project)
        return [self._permissions.report(advice, caller) for advice in advices]

    def _keep_named_files(self, call: Call, result: Json) -> None:
        """Keep the files in /tmp that the call's arguments or result name, since they are the user's."""
        if (temporary := self._process.confinement.temporary) and (made := temporary.names()):
            text = to_text([call.arguments, result])
            temporary.keep(path for path in made if _names(text, path, or_beneath=True))

    async def _ask(self, denial: Denial) -> Decision:
        waiting = self.calls[-1] if self.calls else None
        caller = waiting.call.caller if waiting else self._starter
        record = None if self._permissions.is_declined(denial, caller) else denial
        if self._at_start is None:
            # Libraries load one wherever they start, and crash if it is there but cannot be read.
            if denial.action == "read" and is_env_file(os.path.basename(denial.subject)):
                return Decision(record and replace(denial, probe=self._has_pydantic()), reads_empty=True)
            if record and is_usual_at_start(self._process.plan, denial):
                record = replace(denial, probe=True)
        if record is None or record.probe:
            return Decision(record)
        advice = advise(denial, self._process.plan, caller.project)
        if advice.kind not in ("project", "ordinary"):
            return Decision(denial)
        async with self._one_question:
            is_open = not (
                self._permissions.is_granted(advice, caller) or self._permissions.is_declined(denial, caller)
            )
            if is_open and waiting and waiting in self.calls:
                await self._ask_user(advice, waiting)
            elif is_open:
                self.on_missed_question()
        if not self._permissions.is_granted(advice, caller):
            return Decision(None if self._permissions.is_declined(denial, caller) else denial)
        # The listener cannot run a program for it, or open a pipe, a device or another's /proc entry.
        path = denial.subject
        is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
        self.must_restart |= denial.action == "run" or is_special or path.startswith("/proc/")
        return Decision(denial, advice.grants)

    def _has_pydantic(self) -> bool:
        """The Python SDKs look in `.env` for their own settings, which a project's file seldom has."""
        with contextlib.suppress(OSError):
            return b"pydantic_core" in Path(f"/proc/{self._process.pid}/maps").read_bytes()
        return False

    async def _ask_user(self, advice: GrantAdvice, waiting: OpenCall) -> None:
        if advice.options in self._asked or waiting.questions >= MAX_QUESTIONS:
            return
        waiting.questions += 1
        # In the call's context, so that its timeouts are paused.
        question = asyncio.create_task(
            self._permissions.ask(advice, waiting.call), context=waiting.context.copy()
        )
        try:
            with self.pause():
                while waiting in self.calls and not question.done():
                    await asyncio.wait([question], timeout=0.25)
        finally:
            question.cancel()
        if question.done():
            self._asked.add(advice.options)


def _worth_reporting(denials: list[Denial], *, failed: bool) -> list[Denial]:
    """Probes are reported only if the work failed and nothing else was denied."""
    return [denial for denial in denials if not denial.probe] or (denials if failed else [])


def _names(text: str, path: str, *, or_beneath: bool = False) -> bool:
    """Whether some JSON has this path in it."""
    end = r"(?![\w-]|\.\w)" if or_beneath else r"/?(?![\w/-]|\.\w)"
    return (
        re.search(rf"(?<![\w.-]){re.escape(to_text(path)[1:-1])}{end}", text.replace("\\n", " ")) is not None
    )


def _note(rows: Sequence[Json]) -> str:
    return "\n".join(row["note"] for row in rows)


def _with_note(result: Json, rows: Sequence[Json]) -> Json:
    meta = result["_meta"] if isinstance(result.get("_meta"), dict) else {}
    noted = result | {
        "_meta": meta | {DENIED: [{"what": row["what"], "grant": row["grant"]} for row in rows]}
    }
    is_of_tool = not result.keys() & {"contents", "messages", "completion", "inputRequests"}
    if is_of_tool and isinstance(content := result.get("content", []), list):
        noted["content"] = [*content, {"type": "text", "text": _note(rows)}]
    return noted
