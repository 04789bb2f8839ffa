"""The one small process that forks, confines and ends every child of a host.

It is run as a script under `python -I -S` and imports little, so that it is cheap to keep and to
fork. It decides nothing: the host sends a finished ruleset and filter.

A child and its descendants are a *family*. A process can leave its session or group, so a family is
identified by a random *mark*, kept as the hard RLIMIT_LOCKS: Linux ignores that limit, but passes it on
through every fork and exec. The supervisor is a subreaper, so it adopts orphans, and it kills any that
lacks the mark of a living family. A process therefore gains nothing by changing its mark.

For each child the host sends the mark on the control socket, with these descriptors:

    line     host: a grace period, to stop; closing it stops too.
             Supervisor: the exit code, once the whole family has ended.
    setup    host: the request. Child: its pid; a byte that carries its listener, if it is to have one;
             then an errno and a step if it could not exec.
    stdin, stdout, stderr and, if it is to be confined, a Landlock ruleset
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` and `socket` would load `enum`.
import _socket
import ctypes
import marshal
import os
import resource
import select
import struct
import sys
import time

MARK, GRACE, NUMBER = struct.Struct("q"), struct.Struct("d"), struct.Struct("i")
LINUX = sys.platform == "linux"
_RLIMIT_LOCKS = 10
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 36, 38
_SECCOMP_SET_MODE_FILTER, _LANDLOCK_RESTRICT_SELF, _CAPABILITY_VERSION_3 = 1, 446, 0x20080522
_LAST_GRACE = 1.0
_MAX_FDS = 6
_OOM_SCORE_LEAD, _OOM_SCORE_MAX = 500, 1000

_libc = ctypes.CDLL(None, use_errno=True)
if LINUX:
    _prctl, _syscall, _capset = _libc.prctl, _libc.syscall, _libc.capset
    _prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    _syscall.argtypes = [ctypes.c_long] * 4


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("program", ctypes.c_char_p))


def signal_family(mark: int, leader: int, number: int) -> bool:
    """Signal each member once, and return whether there were any. Without Linux, signal the group."""
    if not LINUX:
        return leader > 0 and _kill(-leader, number)
    return any([_kill(pid, number) for pid in pids() if mark_of(pid) == mark])  # noqa: C419


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def mark_of(pid: int) -> int | None:
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[1]
    except OSError:
        return None


def _kill(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return None


def is_running(pid: int) -> bool:
    """False for a zombie too."""
    return (stat := _read(f"/proc/{pid}/stat")) is not None and stat.rpartition(b") ")[2][:1] != b"Z"


def raise_oom_score(pid: int) -> None:
    """When memory runs out, have the kernel kill that process, and what it starts, before this one."""
    try:
        score = int(_read("/proc/self/oom_score_adj") or 0) + _OOM_SCORE_LEAD
        with open(f"/proc/{pid}/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"%d" % min(score, _OOM_SCORE_MAX))
    except OSError:
        pass  # It has ended, or this system has no such score.


def _children() -> list[int]:
    if not LINUX:
        return []
    me = os.getpid()
    if (listed := _read(f"/proc/self/task/{me}/children")) is not None:
        return [int(pid) for pid in listed.split()]
    stats = ((pid, _read(f"/proc/{pid}/stat")) for pid in pids())  # Built without CONFIG_PROC_CHILDREN.
    return [pid for pid, stat in stats if stat and int(stat.rpartition(b")")[2].split()[1]) == me]


def _check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), "")


def drop_capabilities() -> None:
    """Drop the capabilities of the calling thread."""
    _check(_capset(struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24)))


def add_filter(seccomp: int, flags: int, program: bytes) -> int:
    """Add a filter to this thread. `seccomp` is the system call's number. Returns the listener, if any."""
    _check(_prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    bpf = _Filter(len(program) // 8, program)
    _check(listener := _syscall(seccomp, _SECCOMP_SET_MODE_FILTER, flags, ctypes.addressof(bpf)))
    return int(listener)


def _confine(ruleset: int, filters: list[tuple[int, int, bytes]], setup: int) -> None:
    _check(_prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _check(_syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0, 0))
    drop_capabilities()
    host = _socket.socket(fileno=setup)
    try:
        for seccomp, flags, program in filters:
            listener = add_filter(seccomp, flags, program)
            if flags:
                host.sendmsg([b"L"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, NUMBER.pack(listener))])
                os.close(listener)
    finally:
        host.detach()


def _become_child(supervisor: int, mark: int, setup: int, fds: list[int]) -> None:
    """Runs after the fork and never returns, so a slow request or folder holds up no other child."""
    step = b"start"
    try:
        os.setsid()
        if LINUX:
            resource.setrlimit(_RLIMIT_LOCKS, (mark, mark))
            _check(_prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0))
        if os.getppid() != supervisor:
            return
        os.write(setup, NUMBER.pack(os.getpid()))
        request = b"".join(iter(lambda: os.read(setup, 1 << 16), b""))
        executable, argv, env, cwd, filters, umask, open_files = marshal.loads(request)
        raise_oom_score(os.getpid())
        if umask is not None:
            os.umask(umask)
        for target, fd in enumerate(fds[:3]):
            os.dup2(fd, target)
        step = b"enter its folder"
        os.chdir(cwd)
        if filters:
            step = b"be confined"
            _confine(fds[3], filters, setup)
        step = b"be run"
        if open_files is not None:  # Last, since the supervisor's descriptors are still open.
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(open_files, hard) if hard > 0 else open_files, hard)
            )
        os.execve(executable, argv, env)
    except OSError as error:
        os.write(setup, NUMBER.pack(error.errno) + step)
    finally:
        os._exit(127)


class _Family:
    def __init__(self, mark: int, leader: int, line: int) -> None:
        self.mark, self.leader, self.line = mark, leader, line
        self.code: int | None = None
        self.deadline: float | None = None
        """When a family that was asked to stop is killed."""

    def stop(self, grace: float) -> None:
        deadline = time.monotonic() + grace
        if self.deadline is None and grace:
            signal_family(self.mark, self.leader, signal.SIGTERM)
        self.deadline = deadline if self.deadline is None else min(deadline, self.deadline)

    def may_live(self, now: float) -> bool:
        return self.code is None if self.deadline is None else now < self.deadline


class _Supervisor:
    def __init__(self, control: int, host: int) -> None:
        self._control = _socket.socket(fileno=control)
        self._families: dict[int, _Family] = {}
        self._exiting = False
        self._poll = select.poll()
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        os.set_inheritable(control, False)
        _catch_signals(wakeup)
        if LINUX:
            _check(_prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
        for fd in (control, self._signals, *_watch(host)):
            self._poll.register(fd, select.POLLIN)

    def run(self) -> None:
        while self._families or not self._exiting:
            for fd, _ in self._poll.poll(self._poll_timeout()):
                if fd == self._signals:
                    if signal.SIGTERM in os.read(fd, 4096):
                        self._shut_down()
                elif fd in self._families:
                    self._read_stop_request(self._families[fd])
                elif fd != self._control.fileno() or not self._spawn():
                    self._poll.unregister(fd)
                    self._shut_down()
            self._reap()
            self._kill_and_report()

    def _poll_timeout(self) -> float | None:
        """In milliseconds. The last of a dying family may be no child of ours, and send no SIGCHLD."""
        ending = any(f.deadline is not None or f.code is not None for f in self._families.values())
        return 20 if ending else None

    def _spawn(self) -> bool:
        try:
            message, extra, _, _ = self._control.recvmsg(MARK.size, _socket.CMSG_SPACE(_MAX_FDS * 4))
        except ConnectionError:
            return False
        if not message:
            return False
        fds = [fd for _, _, data in extra for (fd,) in NUMBER.iter_unpack(data)]
        for fd in fds:
            os.set_inheritable(fd, False)
        (mark,), me = MARK.unpack(message), os.getpid()
        try:
            if len(fds) >= _MAX_FDS - 1 and not self._exiting:
                if not (leader := os.fork()):
                    _become_child(me, mark, fds[1], fds[2:])
                line = fds.pop(0)
                self._families[line] = _Family(mark, leader, line)
                self._poll.register(line, select.POLLIN)
        except OSError:
            pass  # Out of processes. The host sees `setup` close with no pid; the others live on.
        for fd in fds:
            os.close(fd)
        return True

    def _read_stop_request(self, family: _Family) -> None:
        try:
            message = os.read(family.line, GRACE.size)
        except ConnectionError:
            message = b""
        if message:
            family.stop(*GRACE.unpack(message))
        else:
            self._poll.unregister(family.line)
            family.stop(_LAST_GRACE)

    def _shut_down(self) -> None:
        self._exiting = True
        for family in self._families.values():
            family.stop(_LAST_GRACE)

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            for family in self._families.values():
                if family.leader == pid and family.code is None:
                    family.code = os.waitstatus_to_exitcode(status)

    def _kill_and_report(self) -> None:
        """Kill the processes of ended families, and report each family that has none left."""
        now, families = time.monotonic(), list(self._families.values())
        living = {family.mark for family in families if family.may_live(now)}
        leaders = {family.leader for family in families if family.code is None}
        orphans = {pid: mark_of(pid) for pid in _children() if pid not in leaders}
        # Killing an orphan makes orphans of its children, so each round reaches one generation more.
        dying = [pid for pid, mark in orphans.items() if mark not in living and _kill(pid, signal.SIGKILL)]
        for family in families:
            if family.mark not in living and (family.code is None or not LINUX):
                _kill(-family.leader, signal.SIGKILL)
            if family.code is not None and not dying and family.mark not in orphans.values():
                self._report(family.line, family.code)

    def _report(self, line: int, code: int) -> None:
        del self._families[line]
        try:
            self._poll.unregister(line)
            os.write(line, NUMBER.pack(code))
        except (KeyError, OSError):
            pass  # The host has hung up.
        os.close(line)


def _catch_signals(wakeup: int) -> None:
    """Leave none ignored or blocked: exec would pass that on, whereas it resets one that is caught."""
    for number in signal.valid_signals():
        if number in (signal.SIGCHLD, signal.SIGTERM) or signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _watch(host: int) -> list[int]:
    """The control socket closes with the host too, but not if a fork of the host still holds it."""
    try:
        return [os.pidfd_open(host)]
    except (AttributeError, OSError):
        return []


if __name__ == "__main__":
    _Supervisor(*map(int, sys.argv[1:])).run()
