"""Runs one of the host's own modules as a confined process, for work on data that may be hostile.

It gets this Python, its packages, and the paths that it is given. Where the kernel cannot confine, it runs
all the same: the code is the host's own.
"""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from keelson_mcp.guardian import Guardian, Launch, Process, Sandbox
from keelson_mcp.guardian.pipes import read_pipe, write_pipe
from keelson_mcp.settings.home import Home

_LINE_BYTES = 1 << 24
_BOOT = (
    "import os, runpy, sys; os.dup2(os.open(os.devnull, os.O_WRONLY), 2); "
    "sys.path += sys.argv.pop(1).split(os.pathsep); runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


@dataclass(frozen=True)
class WorkerProcess:
    process: Process
    input: asyncio.WriteTransport
    output: asyncio.StreamReader


@contextlib.asynccontextmanager
async def run_module(
    guardian: Guardian,
    home: Home,
    module: str,
    *args: str,
    env: Mapping[str, str] | None = None,
    read: Sequence[Path] = (),
    write: Sequence[Path] = (),
    network: bool = False,
) -> AsyncIterator[WorkerProcess]:
    """The process is killed on leaving. Raises `Refusal` if it cannot start."""
    packages = await asyncio.to_thread(_package_folders)
    loader = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    libraries = [Path(p) for path in loader.values() for p in path.split(":") if os.path.isabs(p)]
    own_python = [Path(sys.prefix)] if Path(sys.prefix).is_relative_to(home.root) else []
    launch = Launch(
        (sys.executable, "-I", "-X", "utf8", "-c", _BOOT, os.pathsep.join(map(str, packages)), module, *args),
        None,
        {**loader, **(env or {})},
        home.root / "caches" / "workers" / module,
        Sandbox(network=network),
        {"HOME": "/nonexistent", "PATH": "/usr/bin:/bin"},  # None of the user's settings concern it.
        allow_unconfined=True,
        own_read=(*filter(os.path.isdir, (*own_python, *packages, *libraries)), *read),
        own_write=tuple(write),
    )
    process, output = await guardian.spawn(launch), asyncio.StreamReader(_LINE_BYTES)
    os.close(process.stderr)
    async with contextlib.AsyncExitStack() as stack:
        stdin = stack.enter_context(os.fdopen(process.stdin, "wb", 0))
        stdout = stack.enter_context(os.fdopen(process.stdout, "rb", 0))
        stack.push_async_callback(process.stop, 0)
        stack.callback((await read_pipe(stdout, asyncio.StreamReaderProtocol(output))).close)
        input = await write_pipe(stdin)
        stack.callback(lambda: None if input.is_closing() else input.abort())
        yield WorkerProcess(process, input, output)


@cache
def _package_folders() -> tuple[Path, ...]:
    """Where this package and the installed ones lie. An embedding program's own folder is not among them."""
    folders = (Path(entry) for entry in sys.path if os.path.isabs(entry))
    installed = [folder for folder in folders if any(folder.glob("*.dist-info"))]
    return tuple(dict.fromkeys([Path(__file__).parents[2], *installed]))
