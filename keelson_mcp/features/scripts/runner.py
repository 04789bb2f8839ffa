"""The host's side of a script: starts its worker, and makes its calls as the script's caller."""

import asyncio
import re
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path

from keelson_mcp.contract.caller import Channel
from keelson_mcp.contract.json import DENIED, Json, decode, encode, text_of
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.features.scripts import limits
from keelson_mcp.guardian.worker_process import WorkerProcess, run_module
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.tools.redaction.script_passwords import mentions_a_password

_WORKER = "keelson_mcp.features.scripts.worker"
_SOURCE_LINE = re.compile(r"^(?:    |\[\.\.\.\]\n).*\n", re.MULTILINE)
"""In a traceback: a line that it quotes, or the rest of one where it was cut."""


@dataclass(frozen=True, eq=False)
class InnerChannel:
    """Passes an inner call's questions and logs to the script's caller."""

    outer: Channel

    @property
    def stateless(self) -> bool:
        """A script cannot retry with answers, so the host asks while the call waits."""
        return False

    @property
    def capabilities(self) -> Json:
        return self.outer.capabilities

    @property
    def log_level(self) -> str | None:
        return self.outer.log_level

    def notify(self, method: str, params: Json) -> None:
        if method != "notifications/progress":  # One call's progress is not the script's.
            self.outer.notify(method, params)

    async def ask(self, method: str, params: Json) -> Json:
        return await self.outer.ask(method, params)


class ScriptRun:
    def __init__(self, core: Core, call: Call) -> None:
        self._core = core
        self._call = call
        self._slots = asyncio.Semaphore(limits.CALLS_AT_ONCE)
        self._calls: list[asyncio.Task[None]] = []
        self._denials: set[str] = set()
        self._passed_credential = False

    async def run(self, code: str) -> str:
        """The text of the script's last value. Calls that outlast the script are cancelled."""
        core, binary = self._core, await asyncio.to_thread(_monty_binary)
        async with (
            run_module(core.guardian, core.home, _WORKER, str(binary), read=[binary]) as worker,
            asyncio.TaskGroup() as tasks,
        ):
            _send(worker, {"code": code})
            last = await self._serve(worker, tasks)
            for task in self._calls:
                task.cancel()
        text = "\n\n".join([last.get("error") or last["text"], *sorted(self._denials)])
        if "error" in last:
            remedy = "The calls that it made are not undone." if self._calls else ""
            failure = Refusal("script_failed", f"The script failed. {text}", remedy)
            self._call.recorded_outcome = {
                "code": failure.code,
                "message": _SOURCE_LINE.sub("", str(failure)),
            }
            raise failure
        # The intent has only an outline. Now it is known whether a literal may have been a credential.
        if not (self._passed_credential or mentions_a_password(code)):
            self._call.recorded_outcome = {"unrecorded_bytes": len(encode(text)), "source": code}
        return text

    async def _serve(self, worker: WorkerProcess, tasks: asyncio.TaskGroup) -> Json:
        """Start each call that the worker asks for, and return its last message."""
        while (line := await worker.output.readline()).endswith(b"\n"):
            message: Json = decode(line)
            if "id" not in message:
                return message
            if len(self._calls) == limits.CALLS:
                return {"error": f"It went over the limit of {limits.CALLS} calls."}
            self._calls.append(tasks.create_task(self._answer(worker, message)))
        return {"error": "Its process ended without a result."}

    async def _answer(self, worker: WorkerProcess, request: Json) -> None:
        name = request["name"]
        try:
            result = await self._execute(name, request["arguments"])
        except Refusal as refusal:
            reply: Json = {"error": f"{refusal.code}: {refusal}"}
        except RpcError as error:
            reply = {"error": f"{name} failed: {error.message}"}
        else:
            if result.get("isError"):
                reply = {"error": f"{name} failed: {text_of(result)}"}
            else:
                structured = result.get("structuredContent")
                reply = {"value": text_of(result) if structured is None else structured}
        _send(worker, reply | {"id": request["id"]})

    async def _execute(self, name: str, arguments: Json) -> Json:
        outer = self._call
        if name == outer.name:
            raise Refusal("too_deep", "A script cannot run another script.", "Define a function instead.")
        inner = replace(outer.nested(name, arguments), channel=InnerChannel(outer.channel), via=outer.name)
        try:
            async with self._slots:
                return self._without_denial(await self._core.executor.call(inner))
        finally:
            self._passed_credential |= inner.has_unrecorded

    def _without_denial(self, result: Json) -> Json:
        """Keep the note on what a server's sandbox denied for the model. To the script it would be data."""
        if not (isinstance(meta := result.get("_meta"), dict) and DENIED in meta and result.get("content")):
            return result
        *own, note = result["content"]
        self._denials.add(text_of({"content": [note]}))
        return result | {"content": own}


def _send(worker: WorkerProcess, message: Json) -> None:
    if not worker.input.is_closing():
        worker.input.write(encode(message) + b"\n")


@cache
def _monty_binary() -> Path:
    """The installed one. Monty's own search would also trust `MONTY_BIN` and `PATH`."""
    [binary] = (file for file in metadata.files("pydantic-monty-runtime") or () if file.name == "monty")
    return Path(binary.locate()).resolve()
