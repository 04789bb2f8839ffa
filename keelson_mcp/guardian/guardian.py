"""The `Guardian`: plans a launch, and has the supervisor start it as a running process."""

import asyncio
import contextlib
import errno
import marshal
import os
import resource
import socket
import subprocess
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Self

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian import supervisor
from keelson_mcp.guardian.launch import Launch
from keelson_mcp.guardian.linux.kernel import Kernel, filters, probe
from keelson_mcp.guardian.plan import Plan, make_plan, vet
from keelson_mcp.guardian.processes.confinement import Confinement
from keelson_mcp.guardian.processes.disk_writers import DiskWriters
from keelson_mcp.guardian.processes.process import Process
from keelson_mcp.guardian.processes.process_marks import ProcessMarks
from keelson_mcp.guardian.tmpdirs import TemporarySpace
from keelson_mcp.settings.home import Home

_STARTING_AT_ONCE = 16
_KEPT_DESCRIPTORS = 128
"""Descriptors that are never spent on children, so that the host can go on serving."""
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_REMEDIES = {
    errno.ENOENT: "Check that the interpreter on its `#!` line exists, and that the line has no CR.",
    errno.ENOEXEC: "Give it a `#!` line, or name its interpreter as the command.",
    errno.EACCES: "Add the folder that it is installed in to `sandbox.read`.",
    errno.E2BIG: "Shorten its arguments or environment.",
}


class Guardian:
    """Leaving the context ends every process. `max_abi` imitates an older kernel."""

    def __init__(
        self, home: Home, *, guards: Callable[[], bool] = lambda: True, max_abi: int | None = None
    ) -> None:
        self._home, self._guards, self._max_abi = home, guards, max_abi
        self._supervisor: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._processes: set[Process] = set()
        self._starting = asyncio.Semaphore(_STARTING_AT_ONCE)
        self.temporary = TemporarySpace(home)
        self.writers = DiskWriters(home)
        self._marks = ProcessMarks(home)
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed = True
        try:
            await asyncio.gather(*(process.stop() for process in self._processes))
        finally:
            if self._supervisor:
                process, control = self._supervisor
                control.close()
                await asyncio.to_thread(process.wait)

    async def take_over(self) -> None:
        """Remove the processes and folders that a killed host left. The caller must hold the home's lock."""
        await asyncio.to_thread(self._marks.take_over)
        await asyncio.to_thread(self.temporary.sweep)

    async def kernel(self) -> Kernel:
        """What this machine can enforce."""
        return await asyncio.to_thread(probe, self._max_abi)

    async def plan(self, launch: Launch) -> Plan:
        """Do the costly part of a spawn. Keep the result to start many commands in one sandbox."""
        return await asyncio.to_thread(
            lambda: make_plan(launch, self._home, probe(self._max_abi), guarded=self._guards())
        )

    async def vet(self, launch: Launch, to_be_made: Collection[Path] = ()) -> None:
        """Raise `Refusal` if its sandbox would be refused. Nothing is started or written."""
        await asyncio.to_thread(lambda: vet(launch, self._home, probe(self._max_abi), to_be_made))

    async def spawn(self, launch: Launch | Plan) -> Process:
        """Return once the program is running, or raise `Refusal`."""
        async with self._starting:
            try:
                if isinstance(launch, Plan):
                    return await self._start(launch)
                self._control()  # A first supervisor boots while the plan is made.
                return await self._start(await self.plan(launch))
            except OSError as error:
                raise Refusal(
                    "spawn_failed", f"{launch.argv[0]} could not start: {error}.", "Fix that and try again."
                ) from error

    async def _start(self, plan: Plan) -> Process:
        self._check_descriptors(plan)
        writer = self.writers.admit(plan)
        # A supervisor that is being killed may still take a request. Nothing ran, so it is safe to repeat.
        for _ in range(2):
            confinement = Confinement(plan, probe(self._max_abi), self._marks.new())
            try:
                await confinement.open(self.temporary)
                request = _encode(confinement)
                process, setup = self._send_descriptors(confinement)
            except BaseException:
                await confinement.close()
                raise
            try:
                with setup:
                    answer = await _send_request(setup, request, confinement.listen)
                if len(answer) > supervisor.NUMBER.size:
                    raise _failure(plan, answer[supervisor.NUMBER.size :])
            except BaseException:
                _abandon(process)
                raise
            if answer:
                (process.pid,) = supervisor.NUMBER.unpack(answer)
                writer.add(process)
                process.end_with_listener()
                return process
            _abandon(process)
            await process.wait()
        raise Refusal(
            "spawn_failed",
            f"{plan.argv[0]} could not start: no process could be made for it.",
            "Check the limits on processes and open files with `ulimit -a`.",
        )

    def _check_descriptors(self, plan: Plan) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if limit > 0 and len(os.listdir("/dev/fd")) > limit - min(_KEPT_DESCRIPTORS, limit // 4):
            raise Refusal(
                "too_many_children",
                f"{plan.argv[0]} was not started: with {len(self._processes)} children, "
                f"the host is near its limit of {limit} open files.",
                "Close some sessions, `share` some servers, or raise `ulimit -Hn` and restart the host.",
            )

    def _send_descriptors(self, confinement: Confinement) -> tuple[Process, socket.socket]:
        control = self._control()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            sent, sockets, pipes = list[int](), list[socket.socket](), list[int]()
            for _ in range(2):
                near, far = socket.socketpair()
                sockets.append(ours.enter_context(near))
                sent.append(theirs.enter_context(far).fileno())
                near.setblocking(False)
            for child_reads in (True, False, False):
                far_end, near_end = os.pipe() if child_reads else os.pipe()[::-1]
                theirs.callback(os.close, far_end)
                ours.callback(os.close, near_end)
                sent.append(far_end)
                pipes.append(near_end)
            if (ruleset := confinement.open_ruleset()) is not None:
                sent.append(ruleset)
                theirs.callback(os.close, ruleset)
            with contextlib.suppress(ConnectionError):  # A dead supervisor shows as no answer.
                socket.send_fds(control, [supervisor.MARK.pack(confinement.mark)], sent)
            ours.pop_all()
        line, setup = sockets
        process = Process(line, (pipes[0], pipes[1], pipes[2]), confinement)
        self._processes.add(process)
        process.ended.add_done_callback(lambda _: self._processes.discard(process))
        return process, setup

    def _control(self) -> socket.socket:
        """The control socket of a running supervisor. Starts one if there is none."""
        if self._closed:
            raise Refusal("host_stopping", "The host is stopping.", "Try again in a moment.")
        if self._supervisor:
            process, control = self._supervisor
            if process.poll() is None:
                return control
            control.close()
        control, far = socket.socketpair()
        with far, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(control)
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", supervisor.__file__, str(far.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
                cwd="/",
                env={name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ},
                start_new_session=True,  # A signal to the host's group must spare it, so it can clean up.
            )
            on_failure.pop_all()
        control.setblocking(False)
        self._supervisor = process, control
        return control


def _encode(confinement: Confinement) -> bytes:
    plan, variables = confinement.plan, confinement.env
    argv = [os.fsencode(word) for word in plan.argv]
    env = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
    if any(b"\0" in text for text in (*argv, *env, *env.values())) or any(not n or b"=" in n for n in env):
        raise Refusal(
            "bad_command",
            f"The arguments or environment of {plan.argv[0]!r} hold a NUL, or a name that is not valid.",
            "Remove it from the entry, or from the value that is filled in.",
        )
    programs = filters(plan.profile, confinement.kernel) if plan.profile else []
    return marshal.dumps((argv[0], argv, env, os.fsencode(plan.cwd), programs, *plan.inheritance))


async def _send_request(setup: socket.socket, request: bytes, listen: Callable[[int], None]) -> bytes:
    """Returns the child's reply. Its end closes at exec, which needs its listener to be running."""
    loop, answer = asyncio.get_running_loop(), b""
    with contextlib.suppress(ConnectionError):
        await loop.sock_sendall(setup, request)
        setup.shutdown(socket.SHUT_WR)
        while True:
            await _readable(setup)
            chunk, extra, _, _ = setup.recvmsg(256, socket.CMSG_SPACE(supervisor.NUMBER.size), _CLOSE_ON_EXEC)
            if not chunk:
                break
            answer += chunk[:-1] if extra else chunk
            for _, _, listener in extra:
                listen(*supervisor.NUMBER.unpack(listener))
    return answer


async def _readable(connection: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(connection.fileno())


def _abandon(process: Process) -> None:
    process.begin_stop(0)
    for fd in (process.stdin, process.stdout, process.stderr):
        os.close(fd)


def _failure(plan: Plan, report: bytes) -> Refusal:
    (number,), step = supervisor.NUMBER.unpack_from(report), report[supervisor.NUMBER.size :].decode()
    remedy = _REMEDIES.get(number, "") if step == "be run" else ""
    return Refusal("spawn_failed", f"{plan.argv[0]} could not {step}: {os.strerror(number)}.", remedy)
