"""Follows a task that a server has made, until it has a result.

This happens inside the executor's call, so the result is bounded, masked and recorded like any other, and no
caller needs to know of tasks. The server's id for the task never leaves the host.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.protocol import tasks
from keelson_mcp.protocol.errors import RpcError

DEFAULT_POLL_MS = 1000
MIN_POLL_MS = 50
MAX_POLL_MS = 30_000


def created_task(params: Json, result: Json) -> Json | None:
    """The task that a server answered a call with, in either version."""
    task = result if result.get("resultType") == "task" else result.get("task") if "task" in params else None
    if task is None:
        return None
    if not isinstance(task, dict) or not isinstance(task.get("taskId"), str):
        raise Refusal("bad_reply", "The server answered with a task that has no `taskId`.")
    return task


@dataclass
class ServerTask:
    call: Call
    state: Json
    """What the server last said of the task."""
    request: Callable[[str, Json], Awaitable[Json]]
    """Sends the server a request about this task."""
    answer: Callable[[object], Awaitable[Json]]
    """Gets the caller's answer to one of the `inputRequests`."""

    @property
    def ended(self) -> bool:
        return self.state.get("status") in tasks.ENDED

    async def result(self, *, stateless: bool) -> Json:
        self._report()
        return await (self._stateless_result() if stateless else self._handshake_result())

    async def _handshake_result(self) -> Json:
        while self.state.get("status") == "working":
            await asyncio.sleep(self._poll_seconds)
            await self._poll()
        self._refuse_if_cancelled()
        try:
            # This waits for the end. Meanwhile the server sends its questions as requests.
            result = await self.request("tasks/result", {})
        except RpcError as error:
            if self.state.get("status") == "failed" and self._message not in error.message:
                raise RpcError(error.code, f"{error.message}\n{self._message}", error.data) from None
            raise
        return tasks.unrelated(result)

    async def _stateless_result(self) -> Json:
        asked: set[str] = set()
        asking: set[asyncio.Task[None]] = set()
        try:
            # Only `tasks/get` has the result and the questions, even of a task that ended at once.
            await self._poll()
            while not self.ended:
                questions = self.state.get("inputRequests")
                for key, question in questions.items() if isinstance(questions, dict) else ():
                    if key not in asked:
                        asked.add(key)
                        asking.add(asyncio.create_task(self._relay(key, question)))
                if asking:
                    answered, asking = await asyncio.wait(asking, timeout=self._poll_seconds)
                    await asyncio.gather(*answered)
                else:
                    await asyncio.sleep(self._poll_seconds)
                await self._poll()
        finally:
            for unanswered in asking:
                unanswered.cancel()
            await asyncio.gather(*asking, return_exceptions=True)
        self._refuse_if_cancelled()
        if self.state["status"] == "failed":
            raise RpcError.from_wire(self.state.get("error") or f"The server's task failed. {self._message}")
        if not isinstance(result := self.state.get("result"), dict):
            raise Refusal("bad_reply", "The server's task completed without a `result`.")
        return result

    async def _relay(self, key: str, question: object) -> None:
        await self.request("tasks/update", {"inputResponses": {key: await self.answer(question)}})

    async def _poll(self) -> None:
        before, self.state = self._message, await self.request("tasks/get", {})
        if not self.ended and self.state.get("status") not in ("working", "input_required"):
            raise Refusal("bad_reply", "The server's task has no valid `status`.")
        if self._message != before:
            self._report()

    def _report(self) -> None:
        if self.call.on_task:
            self.call.on_task(self._message)
        elif self._message:
            self.call.channel.notify("notifications/progress", {"message": self._message})

    def _refuse_if_cancelled(self) -> None:
        if self.state.get("status") == "cancelled":
            raise Refusal("task_cancelled", f"The server cancelled its task. {self._message}".strip())

    @property
    def _message(self) -> str:
        return message if isinstance(message := self.state.get("statusMessage"), str) else ""

    @property
    def _poll_seconds(self) -> float:
        wanted = self.state.get("pollIntervalMs", self.state.get("pollInterval"))
        ms = wanted if isinstance(wanted, int | float) else DEFAULT_POLL_MS
        return min(max(MIN_POLL_MS, ms), MAX_POLL_MS) / 1000
