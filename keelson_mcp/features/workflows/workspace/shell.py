"""Runs commands in one sandbox, and leaves none of their processes behind.

Consecutive commands share a spawner. Overlapping commands get one each, so that stopping a spawner's process
tree stops exactly one command. A command with hidden files also gets its own.
"""

import asyncio
import marshal
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.workspace import spawner
from keelson_mcp.features.workflows.workspace.log import OutputLog
from keelson_mcp.guardian import Guardian, Launch, Plan, Process
from keelson_mcp.guardian.denials.log import DenialSet
from keelson_mcp.guardian.pipes import read_pipe, write_pipe

MAX_OUTPUT_BYTES = 8 * 1024 * 1024
SPAWNER = Path(spawner.__file__)
# Not a venv's link to it: the venv may lie in the project, where a node could change it.
PYTHON = (os.path.realpath(sys.executable), "-I", "-S")
SPAWNER_COMMAND = (*PYTHON, str(SPAWNER))
_LINGER_SECONDS = 0.25
"""How long a command's background processes get to finish, such as the `tee` of `exec > >(tee log)`."""
_TAIL_BYTES = 64 * 1024
_MAX_IDLE = 4


@dataclass
class CommandOutcome:
    ending: Literal["exited", "timed_out", "overflowed", "lost"] = "lost"
    status: int = 0
    """The exit code, or minus the signal."""
    stdout: bytearray = field(default_factory=bytearray)
    stderr: bytes = b""
    """The end of stderr."""
    stderr_cut: bool = False
    denials: DenialSet = field(default_factory=DenialSet)

    @property
    def succeeded(self) -> bool:
        return self.ending == "exited" and self.status == 0


class _Spawner(asyncio.Protocol):
    """The host's connection to a spawner. Frames come from the sandbox, so they are untrusted."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._buffer = bytearray()
        self._outcome = CommandOutcome()
        self._log: OutputLog | None = None
        self._errno = 0
        self._decided, self._quiet, self._closed = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @property
    def usable(self) -> bool:
        return self._quiet.is_set() and not self._closed.is_set() and not self._requests.is_closing()

    async def attach(self) -> None:
        process = self._process
        os.close(process.stderr)
        requests, frames = os.fdopen(process.stdin, "wb", 0), os.fdopen(process.stdout, "rb", 0)
        self._requests = await write_pipe(requests)
        await read_pipe(frames, self)

    async def run(self, request: bytes, seconds: float, log: OutputLog | None) -> CommandOutcome:
        outcome = self._outcome = CommandOutcome()
        self._log = log
        if self._closed.is_set():
            return outcome
        self._decided.clear()
        self._quiet.clear()
        self._requests.write(spawner.NUMBER.pack(len(request)) + request)
        try:
            with self._process.denials.collect() as outcome.denials:
                async with asyncio.timeout(seconds):
                    await self._decided.wait()
            if outcome.ending == "exited" and not self._quiet.is_set():
                async with asyncio.timeout(_LINGER_SECONDS):
                    await self._quiet.wait()
        except TimeoutError:
            self._decide("timed_out")
        if self._process.stopped_for:
            raise self._process.stopped_for
        if self._errno:
            raise OSError(self._errno, os.strerror(self._errno))
        return outcome

    async def stop(self) -> None:
        if not self._requests.is_closing():
            self._requests.abort()
        await self._process.stop()
        await self._closed.wait()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= spawner.FRAME.size:
            kind, size = spawner.FRAME.unpack_from(self._buffer)
            end = spawner.FRAME.size + min(size, MAX_OUTPUT_BYTES)
            if len(self._buffer) < end:
                return
            self._receive(kind, bytes(self._buffer[spawner.FRAME.size : end]))
            del self._buffer[:end]

    def _receive(self, kind: int, data: bytes) -> None:
        outcome = self._outcome
        match kind:
            case spawner.OUT if len(outcome.stdout) + len(data) > MAX_OUTPUT_BYTES:
                outcome.ending = "overflowed"
                self._decided.set()
                if self._log:
                    self._log.excess(data)
            case spawner.OUT:
                outcome.stdout += data
                if self._log:
                    self._log.stdout(data)
            case spawner.ERR:
                outcome.stderr_cut |= len(outcome.stderr) + len(data) > _TAIL_BYTES
                outcome.stderr = (outcome.stderr + data)[-_TAIL_BYTES:]
                if self._log:
                    self._log.stderr(data)
            case spawner.EXIT:
                outcome.status = int.from_bytes(data[:4], sys.byteorder, signed=True)
                self._decide("exited")
            case spawner.FAILED:
                self._errno = int.from_bytes(data[:4], sys.byteorder, signed=True)
                self._decide("lost")
            case spawner.IDLE:
                self._quiet.set()

    def _decide(self, ending: Literal["exited", "timed_out", "lost"]) -> None:
        if not self._decided.is_set():
            self._outcome.ending = ending
            self._decided.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._decide("lost")
        self._quiet.set()
        self._closed.set()


class Shell:
    """`launch` starts `SPAWNER_COMMAND`. The folders `first` and `last` are put at the ends of the PATH."""

    def __init__(self, guardian: Guardian, launch: Launch, first: Path, last: Path) -> None:
        self._guardian, self._launch, self._first, self._last = guardian, launch, first, last
        self._plan: Plan | None = None
        self._planning = asyncio.Lock()
        self._all: set[_Spawner] = set()
        self._idle: list[_Spawner] = []
        self._programs: dict[str, str] = {}

    async def vet(self) -> None:
        await self._guardian.vet(self._launch)

    async def plan(self) -> Plan:
        async with self._planning:
            if self._plan is None:
                self._plan = await self._new_plan(())
        return self._plan

    async def _new_plan(self, hidden: tuple[Path, ...]) -> Plan:
        try:
            plan = await self._guardian.plan(replace(self._launch, hidden=hidden))
        except OSError as error:
            raise Refusal("spawn_failed", f"The sandbox could not be prepared: {error}.") from error
        return replace(plan, env={**plan.env, "PATH": f"{self._first}:{plan.env['PATH']}:{self._last}"})

    async def run(
        self,
        argv: Sequence[str],
        cwd: Path,
        seconds: float,
        env: Mapping[str, str] | None = None,
        log: OutputLog | None = None,
        hidden: tuple[Path, ...] = (),
    ) -> CommandOutcome:
        """Returns, or is cancelled, only once every process of the command is gone."""
        words = [os.fsencode(word) for word in (await self._find(argv[0]), *argv[1:])]
        if any(b"\0" in word for word in words):
            raise Refusal("bad_command", f"The command for {argv[0]} holds a NUL.", "Remove it.")
        variables = {name.encode(): value.encode(errors="replace") for name, value in (env or {}).items()}
        request = marshal.dumps((words, variables, os.fsencode(cwd)))
        worker, reusable = await self._spawner(hidden), False
        try:
            outcome = await worker.run(request, seconds, log)
            reusable = outcome.ending == "exited" and worker.usable and len(self._idle) < _MAX_IDLE
            return outcome
        except OSError as error:
            raise Refusal("spawn_failed", f"{argv[0]} could not start in {cwd}: {error.strerror}.") from error
        finally:
            if reusable and not hidden:
                self._idle.append(worker)
            else:
                await self._stop(worker)

    async def _find(self, name: str) -> str:
        if name not in self._programs:
            if not (found := shutil.which(name, path=(await self.plan()).env["PATH"])):
                remedy = "Install it, and start the agent or the command from a shell that finds it."
                raise Refusal("command_not_found", f"{name} is not on the caller's PATH.", remedy)
            self._programs[name] = found
        return self._programs[name]

    async def _spawner(self, hidden: tuple[Path, ...]) -> _Spawner:
        while self._idle and not hidden:
            if (worker := self._idle.pop()).usable:
                return worker
            await self._stop(worker)
        plan = await (self._new_plan(hidden) if hidden else self.plan())
        worker = _Spawner(await self._guardian.spawn(plan))
        attaching = asyncio.create_task(worker.attach())
        try:
            await asyncio.shield(attaching)
        except asyncio.CancelledError:
            await attaching
            await worker.stop()
            raise
        self._all.add(worker)
        return worker

    async def _stop(self, worker: _Spawner) -> None:
        await worker.stop()
        self._all.discard(worker)

    async def close(self) -> None:
        self._idle.clear()
        await asyncio.gather(*map(self._stop, self._all))
