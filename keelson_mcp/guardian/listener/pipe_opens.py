"""Holds a child's open of a named pipe for reading until the pipe has a writer, as the kernel would."""

import errno
import os
import select
from collections.abc import Callable, Iterator

from keelson_mcp.guardian.linux.seccomp import Descriptor, Trap, checked, libc
from keelson_mcp.system.fds import closing

_MAX_WAITING = 256
_SPLICE_F_NONBLOCK = 2


class NoWriterYet(Exception):
    """The pipe is open, which lets a writer open it too. The child would read it as ended until one does."""

    def __init__(self, pipe: Descriptor) -> None:
        self.pipe = pipe


class PipeOpens:
    def __init__(self) -> None:
        self.waiting: dict[Trap, Descriptor] = {}

    def hold(self, trap: Trap, pipe: Descriptor) -> None:
        if len(self.waiting) >= _MAX_WAITING:  # Each takes one of the host's descriptors.
            os.close(pipe.fd)
            raise OSError(errno.ENFILE, "too many pipes wait for a writer")
        self.waiting[trap] = pipe

    def finish(self, still_waits: Callable[[Trap], bool]) -> Iterator[tuple[Trap, Descriptor]]:
        for trap, pipe in list(self.waiting.items()):
            if not still_waits(trap):
                os.close(self.waiting.pop(trap).fd)
            elif has_had_writer(pipe.fd):
                yield trap, self.waiting.pop(trap)

    def close(self) -> None:
        for pipe in self.waiting.values():
            os.close(pipe.fd)


def has_had_writer(pipe: int) -> bool:
    """`poll` shows a writer that has written or left. `tee`, which consumes nothing, shows a silent one."""
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    try:
        unused, copy = os.pipe()
        with closing(unused), closing(copy):
            return bool(poll.poll(0) or checked(libc.tee(pipe, copy, 1, _SPLICE_F_NONBLOCK)))
    except OSError as error:  # If the host is out of descriptors, it is asked again.
        return isinstance(error, BlockingIOError)
