"""The MCP tasks that the host gives to clients, and the `tasks/*` methods of both versions.

A task is an ordinary call that goes on after its request is answered. Its id is the host's own.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from keelson_mcp.contract.json import Json
from keelson_mcp.protocol import tasks, versions
from keelson_mcp.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND, RpcError
from keelson_mcp.protocol.peer import RpcRequest
from keelson_mcp.transports.session.reply_channel import ReplyChannel, SuspendedCall

KEPT = timedelta(hours=1)
"""How long a task can be read after it has ended."""
MAX_RUNNING = 1000
MAX_ENDED = 100
POLL_MS = 500


@dataclass(frozen=True)
class Owner:
    """Who may use a task. Stateless HTTP callers in one checkout share a session key, but not a view."""

    session_key: object
    only: str | None
    agent: str | None
    profile: str | None


class ClientTask:
    def __init__(self, call: SuspendedCall, owner: Owner) -> None:
        self.id = secrets.token_urlsafe(24)
        self.call = call
        self.owner = owner
        self.message = ""
        self.created = self.updated = datetime.now(UTC)
        self._cancelled = False

    @property
    def ended(self) -> bool:
        return self._cancelled or self.call.task.done()

    @property
    def status(self) -> str:
        if not self.ended:
            return "input_required" if self.call.questions else "working"
        if self._cancelled or self.call.task.cancelled():
            return "cancelled"
        if self.call.task.exception():
            return "failed"
        # Before 2026 a tool's own error fails its task too.
        is_error = self.call.task.result().get("isError") and not self.call.channel.stateless
        return "failed" if is_error else "completed"

    def report(self, message: str) -> None:
        self.message, self.updated = self.call.channel.redactor.results.apply(message), datetime.now(UTC)

    def cancel(self) -> None:
        if not self.ended:
            self._cancelled = True
            self.report("")
            self.call.task.cancel()

    def summary(self) -> Json:
        unit = "Ms" if self.call.channel.stateless else ""
        ttl = (self.updated + KEPT - self.created) // timedelta(milliseconds=1) if self.ended else None
        return {
            "taskId": self.id,
            "status": self.status,
            "createdAt": _timestamp(self.created),
            "lastUpdatedAt": _timestamp(self.updated),
            f"ttl{unit}": ttl,
            f"pollInterval{unit}": POLL_MS,
        } | ({"statusMessage": self.message} if self.message else {})

    def details(self) -> Json:
        """What a stateless `tasks/get` has beyond the summary."""
        if self.status == "input_required":
            return {"inputRequests": {key: question for key, (question, _) in self.call.questions.items()}}
        if self.status in ("working", "cancelled"):
            return {}
        try:
            return {"result": versions.result_for(versions.STATELESS, "tools/call", self.call.task.result())}
        except RpcError as error:
            return {"error": error.to_wire()}

    async def result(self, request: RpcRequest) -> Json:
        """Wait for the end. A handshake client is asked the task's questions while it waits."""
        call = self.call
        while not self.ended:
            if not call.questions:
                call.changed.clear()
                await call.changed.wait()
                continue
            question, answer = next(iter(call.questions.values()))
            params = tasks.related_to(self.id, question["params"])
            asking = asyncio.create_task(
                call.channel.peer.request(question["method"], params, via=request.send)
            )
            try:
                await asyncio.wait([asking, answer], return_when=asyncio.FIRST_COMPLETED)
            finally:
                asking.cancel()
            if not answer.done():
                if error := asking.exception():
                    answer.set_exception(error)
                else:
                    answer.set_result(tasks.unrelated(asking.result()))
                await asyncio.wait([answer])  # Lets the call take the question back.
        if self.status == "cancelled":
            raise RpcError(INVALID_PARAMS, "The task was cancelled, so it has no result.")
        return tasks.related_to(
            self.id, versions.result_for(versions.HANDSHAKE, "tools/call", call.task.result())
        )


class ClientTasks:
    def __init__(self) -> None:
        self._tasks: dict[str, ClientTask] = {}

    def holders(self) -> set[object]:
        """The session keys that have a task, running or ended."""
        return {task.owner.session_key for task in self._tasks.values()}

    def running(self) -> set[object]:
        """The session keys that have a running task."""
        return {task.owner.session_key for task in self._tasks.values() if not task.ended}

    def require_room(self, owner: Owner) -> None:
        if sum(not task.ended for task in self._of(owner)) >= MAX_RUNNING:
            problem = f"{MAX_RUNNING} tasks are running, which is the limit. Wait for some to end."
            raise RpcError(INTERNAL_ERROR, problem)

    def start(self, work: asyncio.Task[Json], channel: ReplyChannel, owner: Owner) -> ClientTask:
        """Run a call as a task from its start, as a handshake client asks."""
        call = channel.suspended = SuspendedCall(channel, (owner.session_key, ""))
        call.start(work)
        return self._add(call, owner)

    def on_server_task(self, channel: ReplyChannel, owner: Owner) -> Callable[[str], None]:
        """A `Call.on_task` that answers a stateless request with a task, once the server has made one."""
        task: ClientTask | None = None

        def report(message: str) -> None:
            nonlocal task
            assert channel.suspended is not None
            task = task or self._add(channel.suspended, owner)
            task.report(message)
            channel.suspended.reply_early(task.summary() | {"resultType": "task", "status": "working"})

        return report

    async def answer(self, request: RpcRequest, channel: ReplyChannel, owner: Owner) -> Json:
        method, stateless = request.method, channel.stateless
        own_methods = ("tasks/update",) if stateless else ("tasks/list", "tasks/result")
        if method not in ("tasks/get", "tasks/cancel", *own_methods):
            raise RpcError(METHOD_NOT_FOUND, f"Method not found: {method[:100]}")
        if stateless and not tasks.has_extension(channel.capabilities):
            raise tasks.extension_required(method)
        own = {task.id: task for task in self._of(owner) if task.call.channel.stateless == stateless}
        if method == "tasks/list":
            return {"tasks": [task.summary() for task in own.values()]}
        if (task := own.get(str(request.params.get("taskId")))) is None:
            raise RpcError(INVALID_PARAMS, "This task has expired, or belongs to another client.")
        match method:
            case "tasks/result":
                return await task.result(request)
            case "tasks/update" if not task.ended:
                task.call.answer(request.params.get("inputResponses"))
            case "tasks/cancel" if task.ended and not stateless:
                raise RpcError(INVALID_PARAMS, f"The task cannot be cancelled: it is already {task.status}.")
            case "tasks/cancel":
                task.cancel()
        if not stateless:
            return task.summary()
        return task.summary() | task.details() if method == "tasks/get" else {}

    def abandon(self, session_key: object) -> None:
        """Cancel and forget the tasks of a session that has ended."""
        for task in [task for task in self._tasks.values() if task.owner.session_key is session_key]:
            self._tasks.pop(task.id).cancel()

    def _of(self, owner: Owner) -> list[ClientTask]:
        return [task for task in self._tasks.values() if task.owner == owner]

    def _add(self, call: SuspendedCall, owner: Owner) -> ClientTask:
        task = ClientTask(call, owner)
        self._tasks[task.id] = task
        call.task.add_done_callback(lambda _: self._on_ended(task))
        return task

    def _on_ended(self, task: ClientTask) -> None:
        task.report("")
        asyncio.get_running_loop().call_later(KEPT.total_seconds(), self._tasks.pop, task.id, None)
        ended = sorted((each for each in self._of(task.owner) if each.ended), key=lambda each: each.updated)
        for oldest in ended[:-MAX_ENDED]:
            del self._tasks[oldest.id]


def _timestamp(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
