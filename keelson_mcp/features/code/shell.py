"""A model's shell command, confined to its place. A run brings its own sandbox, and others get one here."""

import asyncio
import contextlib
import hashlib
import os
import shutil
import time
from pathlib import Path

from keelson_mcp.code.files.text import head, tail
from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.contract.caller import Caller, CommandResult
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian import Guardian, Launch, Sandbox
from keelson_mcp.guardian.pipes import read_pipe
from keelson_mcp.settings.loader import Settings

_KEPT_BYTES = 512 * 1024
"""Of each end of the output."""
KEPT_DAYS = 30
"""How long a home outlasts its last command."""


class _Output(asyncio.Protocol):
    def __init__(self) -> None:
        self.data, self.closed = bytearray(), asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.data += data
        if len(self.data) > 4 * _KEPT_BYTES:
            del self.data[_KEPT_BYTES:-_KEPT_BYTES]

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def run(
    guardian: Guardian, settings: Settings, caller: Caller, workspace: Workspace, command: str, seconds: float
) -> CommandResult:
    """Returns, or is cancelled, only once every process of the command is gone."""
    place, argv = workspace.place, ("bash", "-c", f"exec 2>&1; {command}")
    hidden = await asyncio.to_thread(_withheld, workspace) if workspace.refusal else ()
    if place.run:
        return await place.run(argv, seconds, hidden)
    # What one command leaves in its home, such as a cache, is for commands with the same reach alone.
    reach = hashlib.sha256(ascii((place.cwd, place.read, place.write, place.network)).encode()).hexdigest()
    home = settings.home.root / "shells" / reach[:16]
    await asyncio.to_thread(_sweep, home)
    launch = Launch(
        argv,
        place.cwd,
        {"GIT_TERMINAL_PROMPT": "0"},
        home,
        Sandbox((place.cwd, *place.read), place.write, place.network),
        caller.env,
        allow_unconfined=settings.config.unconfined,
        toolchains=True,
        hidden=hidden,
    )
    process, output, status = await guardian.spawn(launch), _Output(), None
    os.close(process.stdin)
    complaints, printed = os.fdopen(process.stderr, "rb", 0), os.fdopen(process.stdout, "rb", 0)
    early = _Output()
    try:
        await read_pipe(printed, output)
        await read_pipe(complaints, early)  # Bash parses before it redirects.
        async with asyncio.timeout(seconds):
            status = await process.wait()
    except TimeoutError:
        pass
    finally:
        await process.stop()
    await asyncio.gather(output.closed.wait(), early.closed.wait())
    if process.stopped_for:
        raise process.stopped_for
    text, denied = (output.data + early.data).decode(errors="replace"), process.denied(failed=status != 0)
    return CommandResult(status, f"{text}\n{denied}" if denied else text)


def _withheld(workspace: Workspace) -> tuple[Path, ...]:
    """The files that a rule on paths denies, whether or not git ignores them."""
    found: list[Path] = []
    # A run in a worktree may also read the checkout around it.
    top = next(filter(workspace.root.is_relative_to, workspace.place.read), workspace.root)
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if name not in (".git", "node_modules", "site-packages")]
        paths = (Path(folder, name) for name in names)
        found += [
            path for path in paths if workspace.withholds(workspace.name(path)) and not path.is_symlink()
        ]
    return tuple(found)


def _sweep(wanted: Path) -> None:
    """Note that this home is in use. When it is a new one, remove those that have long been out of use."""
    with contextlib.suppress(OSError):
        if wanted.exists():
            os.utime(wanted)
            return
        for home in wanted.parent.iterdir():
            if time.time() - home.stat().st_mtime > KEPT_DAYS * 24 * 3600:
                shutil.rmtree(home, ignore_errors=True)


def report(ran: CommandResult, seconds: float, room: int) -> str:
    """The output, or a `Refusal` that holds it. The end of a long one matters most."""
    output = ran.output
    if len(output.encode()) > room:
        output = (
            f"{head(output[:room], room // 4)}\n[The middle is cut.]\n{tail(output[-room:], room * 3 // 4)}"
        )
    if ran.status is None:
        message = f"The command was stopped after {seconds:g} s.\n{output}"
        raise Refusal("timeout", message.rstrip(), "Give a longer `timeout` if it needs one.")
    if ran.status:
        how = f"exited with code {ran.status}" if ran.status > 0 else f"died of signal {-ran.status}"
        raise Refusal("exit_status", f"The command {how}.\n{output}".rstrip())
    return output or "The command succeeded, and printed nothing."
