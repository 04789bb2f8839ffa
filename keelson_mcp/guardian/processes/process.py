"""The host's handle on one child and all its descendants."""

import asyncio
import contextlib
import signal
import socket

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian import supervisor
from keelson_mcp.guardian.denials.messages import summary
from keelson_mcp.guardian.processes.confinement import Confinement


class Process:
    """`stdin`, `stdout` and `stderr` are blocking pipe descriptors, which the caller must close."""

    def __init__(self, line: socket.socket, pipes: tuple[int, int, int], confinement: Confinement) -> None:
        self.pid = 0
        self.stopped_for: Refusal | None = None
        """Why the host stopped it, if that was to protect other processes."""
        self.stdin, self.stdout, self.stderr = pipes
        self.confinement, self.plan, self.denials = confinement, confinement.plan, confinement.denials
        self.enforcement = self.plan.enforcement
        self._line, self._mark = line, confinement.mark
        self.ended = asyncio.create_task(self._watch())

    @property
    def is_unwatched(self) -> bool:
        return self.enforcement.confined and not self.enforcement.listener

    def denied(self, *, failed: bool) -> str:
        """What its sandbox denied, in words, for a process that runs one command."""
        return summary(self.denials.unclaimed, self.plan, failed=failed)

    async def wait(self) -> int:
        """The exit code, or minus the signal, once the child and all its descendants are gone."""
        return await asyncio.shield(self.ended)

    async def stop(self, grace: float = 2.0) -> None:
        """Send them all SIGTERM, and SIGKILL after `grace` seconds. Cancelling this does not spare them."""
        self.begin_stop(grace)
        await self.wait()

    def begin_stop(self, grace: float) -> None:
        with contextlib.suppress(OSError):  # It has ended already.
            self._line.send(supervisor.GRACE.pack(grace))

    def end_with_listener(self) -> None:
        """Stop the process if its listener fails, as it can then open nothing. Its owner starts another."""
        if listener := self.confinement.listener:
            listener.ended.add_done_callback(lambda _: self.begin_stop(1))

    async def _watch(self) -> int:
        try:
            return await self._exit_code()
        finally:
            await self.confinement.close()

    async def _exit_code(self) -> int:
        with self._line, contextlib.suppress(ConnectionError):
            if report := await asyncio.get_running_loop().sock_recv(self._line, supervisor.NUMBER.size):
                return int(supervisor.NUMBER.unpack(report)[0])
        # The supervisor was killed. The child went with it, but its descendants are left to us. The rounds
        # catch those that were forking, and are counted because nobody may be reaping the dead.
        for _ in range(20):
            if not await asyncio.to_thread(supervisor.signal_family, self._mark, self.pid, signal.SIGKILL):
                break
            await asyncio.sleep(0.01)
        return -signal.SIGKILL
