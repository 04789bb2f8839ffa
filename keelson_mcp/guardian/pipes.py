"""Hands a process's pipes to the event loop, so that each descriptor is closed exactly once.

uvloop closes a pipe's descriptor and then its file. By then another thread may have been given the same
number, and loses what it opened. So under uvloop the file does not own the descriptor.
"""

import asyncio
import os
from typing import BinaryIO


async def read_pipe(pipe: BinaryIO, protocol: asyncio.BaseProtocol) -> asyncio.ReadTransport:
    """The transport takes over, and `pipe` is closed."""
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, _for_the_loop(pipe))
    return transport


async def write_pipe(pipe: BinaryIO) -> asyncio.WriteTransport:
    """The transport takes over, and `pipe` is closed."""
    transport, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, _for_the_loop(pipe))
    return transport


def _for_the_loop(pipe: BinaryIO) -> BinaryIO:
    closes_only_the_file = isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop)
    with pipe:
        return os.fdopen(
            os.dup(pipe.fileno()), "wb" if pipe.writable() else "rb", 0, closefd=closes_only_the_file
        )
