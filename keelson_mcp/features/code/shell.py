"""Runs a shell command, confined to the caller's workplace. A workflow run brings its own sandbox."""

import asyncio
import hashlib
import os
from pathlib import Path

from keelson_mcp.code.files.listing import INSTALLED
from keelson_mcp.code.files.text import head, tail
from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.contract.caller import Caller, CommandResult
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.code import private_homes
from keelson_mcp.guardian import Launch, Sandbox
from keelson_mcp.guardian.pipes import read_pipe

_KEPT_BYTES = 512 * 1024
"""Bytes kept at each end of the output."""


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
    core: Core, caller: Caller, workspace: Workspace, command: str, seconds: float
) -> CommandResult:
    """Returns, or is cancelled, only once every process of the command is gone."""
    place, argv = workspace.place, ("bash", "-c", f"exec 2>&1; {command}")
    hidden = await asyncio.to_thread(_withheld, workspace) if workspace.refusal else ()
    if place.run:
        return await place.run(argv, seconds, hidden)
    # Only commands with the same grants share a home, and so the caches in it.
    grants = hashlib.sha256(ascii((place.cwd, place.read, place.write, place.network)).encode()).hexdigest()
    home = core.home.root / "shells" / grants[:16]
    await asyncio.to_thread(private_homes.sweep, home)
    launch = Launch(
        argv,
        place.cwd,
        {"GIT_TERMINAL_PROMPT": "0"},
        home,
        Sandbox((place.cwd, *place.read), place.write, place.network),
        caller.env,
        allow_unconfined=core.settings.config.unconfined,
        toolchains=True,
        hidden=hidden,
    )
    process, output, status = await core.guardian.spawn(launch), _Output(), None
    os.close(process.stdin)
    stdout, stderr = os.fdopen(process.stdout, "rb", 0), os.fdopen(process.stderr, "rb", 0)
    early = _Output()
    try:
        await read_pipe(stdout, output)
        await read_pipe(stderr, early)  # Bash reports a syntax error before it redirects.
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
        folders[:] = [name for name in folders if name not in (".git", *INSTALLED)]
        paths = (Path(folder, name) for name in names)
        found += [
            path for path in paths if workspace.withholds(workspace.name(path)) and not path.is_symlink()
        ]
    return tuple(found)


def report(result: CommandResult, seconds: float, room: int) -> str:
    """The output, or a `Refusal` that holds it. The end of a long one matters most."""
    output = result.output
    if len(output.encode()) > room:
        output = (
            f"{head(output[:room], room // 4)}\n[The middle is cut.]\n{tail(output[-room:], room * 3 // 4)}"
        )
    if result.status is None:
        message = f"The command was stopped after {seconds:g} s.\n{output}"
        raise Refusal("timeout", message.rstrip(), "Give a longer `timeout` if it needs one.")
    if result.status:
        how = f"exited with code {result.status}" if result.status > 0 else f"died of signal {-result.status}"
        raise Refusal("exit_status", f"The command {how}.\n{output}".rstrip())
    return output or "The command succeeded, and printed nothing."
