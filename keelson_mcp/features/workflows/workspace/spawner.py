"""Starts one command after another inside a sandbox, so that the sandbox is built only once.

It is run confined, as a script under `python -I -S`, and kills nothing. It adopts its command's orphans,
so it knows when all have exited. If any linger, the supervisor stops them and the spawner together.

    stdin    a length, then the marshalled (argv, variables, cwd)
    stdout   frames: OUT and ERR as they come, EXIT or FAILED, and IDLE once nothing of the command is left
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` would load `enum`.
import marshal
import os
import select
import struct
import sys

FRAME, NUMBER = struct.Struct("=BI"), struct.Struct("=i")
OUT, ERR, EXIT, FAILED, IDLE = range(5)
_LINUX = sys.platform == "linux"
_PR_SET_CHILD_SUBREAPER = 36
_CHUNK = 1 << 16


def _frame(kind: int, data: bytes = b"") -> bytes:
    return FRAME.pack(kind, len(data)) + data


def _send(frames: bytes) -> None:
    while frames:
        frames = frames[os.write(1, frames) :]


def _start(argv: list[bytes], env: dict[bytes, bytes], cwd: bytes, out: int, err: int) -> int:
    os.chdir(cwd)
    files = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_DUP2, out, 1),
        (os.POSIX_SPAWN_DUP2, err, 2),
    ]
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    # Its own group keeps `kill 0` from us. Without Linux, the supervisor finds it only in ours.
    # Pythons built for an old libc, such as conda's, have no `setsid` here.
    group = 0 if _LINUX else os.getpgrp()
    return os.posix_spawn(
        argv[0], argv, env, file_actions=files, setpgroup=group, setsigdef=ignored_by_python
    )


def _relay(leader: int, pipes: dict[int, int], signals: int) -> None:
    alive = True
    while True:
        frames = b""
        for fd in select.select([signals, *pipes], [], [])[0]:
            data = os.read(fd, _CHUNK)
            if fd in pipes and data:
                frames += _frame(pipes[fd], data)
            elif fd in pipes:
                del pipes[fd]
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == leader:
                    frames += _frame(EXIT, NUMBER.pack(os.waitstatus_to_exitcode(ended[1])))
        except ChildProcessError:
            alive = False
        if not (alive or pipes):
            _send(frames + _frame(IDLE) if _LINUX else frames)  # Elsewhere, orphans go unseen.
            return
        _send(frames)


def _serve() -> None:
    if _LINUX:
        import ctypes

        if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
            sys.exit("it cannot adopt orphans")
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):  # What a command prints as it is stopped still counts.
        signal.signal(number, lambda *_: None)
    inherited, requests = dict(os.environb), sys.stdin.buffer
    while size := requests.read(NUMBER.size):
        argv, variables, cwd = marshal.loads(requests.read(*NUMBER.unpack(size)))
        (out, far_out), (err, far_err) = os.pipe(), os.pipe()
        try:
            leader = _start(argv, inherited | variables, cwd, far_out, far_err)
        except OSError as error:
            _send(_frame(FAILED, NUMBER.pack(error.errno)))
            return
        os.close(far_out)
        os.close(far_err)
        _relay(leader, {out: OUT, err: ERR}, signals)
        os.close(out)
        os.close(err)


if __name__ == "__main__":
    _serve()
