"""Runs a vendor's program, such as Claude Code, with the host's tools in place of its own.

The program runs unconfined, in the caller's real home, since that is where its login is. The guardian still
starts it, so it sees nothing of the host's environment and never outlives its turn or the host.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.provider import Turn
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.models.refusals import MAX_QUOTED
from keelson_mcp.features.models.variables import config_variables
from keelson_mcp.guardian import Launch, Process
from keelson_mcp.guardian.pipes import read_pipe, write_pipe
from keelson_mcp.settings.providers import ProviderEntry

# The guardian adds HOME, PATH, the locale and certificates. These are a proxy with its login, and the way
# to the desktop's keyring.
_SHARED = ("*_PROXY", "*_proxy", "XDG_*_HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS", "TMPDIR")
_LONGEST_LINE = 256 * 1024 * 1024


@dataclass(frozen=True)
class Setup:
    """A provider's entry, filled in for one caller."""

    id: str
    caller: Caller
    folder: Path
    """The provider's private folder. It persists across hosts, and no repository can configure it."""
    command: str | None
    base_url: str | None
    api_key: str | None = field(repr=False)
    env: Mapping[str, str] = field(repr=False)


async def set_up(id: str, entry: ProviderEntry, core: Core, caller: Caller, logins: Iterable[str]) -> Setup:
    """`logins` are patterns for the caller's variables that this vendor signs in with. No others pass."""
    values = config_variables(core.home, id, caller.env, caller.project)
    patterns = (*_SHARED, *logins)
    env = {name: value for name, value in caller.env.items() if any(fnmatchcase(name, p) for p in patterns)}
    env |= {name: await values.read(core.vault, template) for name, template in entry.env.items()}
    command, base_url, api_key = [
        text and await values.read(core.vault, text)
        for text in (entry.command, entry.base_url, entry.api_key)
    ]
    if command and command.startswith("~/") and "HOME" in caller.env:
        command = caller.env["HOME"] + command[1:]
    if command and "/" in command and not os.path.isabs(command):  # A repository could supply that file.
        message = f"The command of the provider {id}, {command!r}, is a relative path."
        raise Refusal("bad_config", message, "Give its full path, or a name that is on PATH.")
    if api_key:
        core.vault.hold(api_key)
    return Setup(id, caller, values.private_home, command, base_url, api_key, env)


async def spawn(
    core: Core, setup: Setup, argv: Sequence[str], env: Mapping[str, str], install: str = ""
) -> Process:
    """The entry's `command` replaces `argv[0]`, and `env` overrides the entry's.

    `install` is the remedy for a program that is not on the caller's PATH.
    """
    argv = (setup.command or argv[0], *argv[1:])
    launch = Launch(argv, None, {**setup.env, **env}, setup.folder, None, setup.caller.env)
    try:
        return await core.guardian.spawn(launch)
    except Refusal as refusal:
        if refusal.code == "command_not_found" and install and not setup.command:
            raise Refusal(refusal.code, refusal.message, install) from None
        raise


class Program(asyncio.Protocol):
    """A running program's pipes. As a protocol, it keeps the end of stderr."""

    stdin: asyncio.WriteTransport

    def __init__(self, process: Process) -> None:
        self.process = process
        self.stdout = asyncio.StreamReader(_LONGEST_LINE)
        self._stderr, self._stderr_closed = b"", asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self._stderr = (self._stderr + data)[-MAX_QUOTED:]

    def connection_lost(self, exc: Exception | None) -> None:
        self._stderr_closed.set()

    async def stderr_tail(self) -> str:
        """Stop the program, and return the end of its stderr."""
        await self.process.stop()
        await self._stderr_closed.wait()
        return self._stderr.decode(errors="replace").strip()


@contextlib.asynccontextmanager
async def attached(process: Process) -> AsyncIterator[Program]:
    """However the block is left, the process and its descendants are gone afterwards."""
    program = Program(process)
    async with contextlib.AsyncExitStack() as stack:
        stdin = stack.enter_context(os.fdopen(process.stdin, "wb", 0))
        stdout = stack.enter_context(os.fdopen(process.stdout, "rb", 0))
        stderr = stack.enter_context(os.fdopen(process.stderr, "rb", 0))
        stack.push_async_callback(process.stop)
        for pipe, reader in ((stdout, asyncio.StreamReaderProtocol(program.stdout)), (stderr, program)):
            transport = await read_pipe(pipe, reader)
            stack.callback(transport.close)
        program.stdin = await write_pipe(stdin)
        stack.callback(lambda: None if program.stdin.is_closing() else program.stdin.abort())
        yield program


def system_prompt(turn: Turn) -> str:
    """The program runs in its own folder, so the system prompt says where the project is."""
    parts = [turn.request.system]
    if place := turn.request.place:
        parts.append(
            f"Your working folder is {place.cwd}. Ignore any other that is named. "
            "Only the host's tools reach files and commands."
        )
    return "\n\n".join(filter(None, parts))


def parts_of(result: Json) -> Iterator[Json]:
    """An MCP result as text and image parts, which is what these programs can show a model."""
    for part in result.get("content") or ():
        match part:
            case {"type": "image", "data": str(data), "mimeType": str(kind)}:
                yield {"type": "image", "data": data, "mimeType": kind}
            case {"resource": {"text": str(text)}} | {"text": str(text)}:
                yield {"type": "text", "text": text}
            case {"resource": dict(described)} | dict(described):
                plain = {key: value for key, value in described.items() if key not in ("data", "blob")}
                yield {"type": "text", "text": to_text(plain)}
    if not result.get("content"):
        yield {"type": "text", "text": to_text(result.get("structuredContent", {}))}
