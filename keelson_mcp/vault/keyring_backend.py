"""The vault's keyring backend. It picks the session bus, and runs `keyring_worker` with a time limit."""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple
from urllib.parse import quote

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.settings.home import Home
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.vault.files import INDEX, Env, PrivateFile, SecretIndex

ANSWER_SECONDS = 5
"""How long the keyring has to answer. The worker enforces this itself, so it cannot outlive the host."""
_WORKER_SECONDS = 20


class WorkerReply(NamedTuple):
    bus: str
    values: list[str | None]


class KeyringStore:
    """The keyring backend.

    An item is filed under the home's random id and the path that the home had when it was set. So a
    home that was moved, restored or copied finds its secrets, and a copy never alters the original's.
    """

    def __init__(self, home: Home, hold: Callable[[str], None]) -> None:
        self._path, self._config = str(home.root), str(home.config)
        self._index = PrivateFile(home.root / INDEX, SecretIndex)
        self._hold = hold
        self._tasks = Tasks()
        self._cache: dict[str, str] = {}
        self._loading: dict[tuple[str, ...], asyncio.Task[None]] = {}

    def names(self) -> list[str]:
        return sorted(self._index.read().secrets)

    async def get(self, name: str, env: Env) -> str | None:
        if name not in self._index.read().secrets:
            return None
        if name not in self._cache:
            await asyncio.shield(self.load(env))
        return self._cache.get(name)

    def load(self, env: Env) -> asyncio.Task[None]:
        # Only callers with the same buses share a read, since they also share its failure.
        index = self._index.read()
        route = buses(env, index.bus)
        if route not in self._loading:
            self._loading[route] = self._tasks.start(self._load(index, route))
        return self._loading[route]

    async def check(self, env: Env) -> None:
        index = self._index.read()
        await exchange(buses(env, index.bus), read=[_item(index, "check", self._path)], config=self._config)

    async def close(self) -> None:
        await self._tasks.close()

    async def _load(self, index: SecretIndex, route: tuple[str, ...]) -> None:
        """Read every secret at once: starting the worker costs far more than a read."""
        try:
            items = [_item(index, name, path) for name, path in index.secrets.items()]
            reply = await exchange(route, read=items, config=self._config)
        finally:
            del self._loading[route]
        for name, value in zip(index.secrets, reply.values, strict=True):
            if value is not None:
                self._hold(value)
                self._cache.setdefault(name, value)  # A value that was set meanwhile is newer.

    async def set(self, name: str, value: str, env: Env) -> None:
        index = self._index.read()
        item = _item(index, name, self._path)
        former = [other for other in self._owned(index, name) if other != item]
        route = buses(env, index.bus)
        reply = await exchange(route, write=[(*item, value)], delete=former, config=self._config)
        self._cache[name] = value
        updated = replace(index, bus=reply.bus, secrets=index.secrets | {name: self._path})
        if updated != index:
            await self._index.write(updated)

    async def remove(self, name: str, env: Env) -> None:
        index = self._index.read()
        if owned := self._owned(index, name):
            await exchange(buses(env, index.bus), delete=owned, config=self._config)
        await self._index.write(replace(index, secrets={n: p for n, p in index.secrets.items() if n != name}))
        self._cache.pop(name, None)

    def _owned(self, index: SecretIndex, name: str) -> list[tuple[str, str]]:
        """The name's item, unless it belongs to the home that this one was copied from."""
        path = index.secrets.get(name)
        if path is None or (path != self._path and Path(path, INDEX).exists()):
            return []
        return [_item(index, name, path)]


def _item(index: SecretIndex, name: str, path: str) -> tuple[str, str]:
    return f"keelson-mcp:{index.id}:{path}", name


def buses(env: Env, remembered: str | None) -> tuple[str, ...]:
    """The addresses to try for a caller with this environment, in order."""
    if sys.platform == "darwin":
        return ("",)
    if named := env.get("DBUS_SESSION_BUS_ADDRESS"):
        return (named,)
    runtime = env.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    usual = f"unix:path={quote(os.fsencode(runtime))}/bus"
    return (usual, remembered) if remembered and remembered != usual else (usual,)


async def exchange(
    buses: Sequence[str],
    *,
    write: Sequence[tuple[str, str, str]] = (),
    delete: Sequence[tuple[str, str]] = (),
    read: Sequence[tuple[str, str]] = (),
    config: str,
) -> WorkerReply:
    """Write, delete and read items, in that order. An item is a service and a name.

    `config` is the file that a refusal says to edit.
    """
    request = {"buses": buses, "seconds": ANSWER_SECONDS, "write": write, "delete": delete, "read": read}
    try:
        reply = json.loads(await _run_worker(json.dumps(request).encode()))
    except ChildProcessError as failure:
        reply = {"cause": str(failure)}
    alternative = (
        f'put `backend = "file"` under `[vault]` in {config}, which keeps the secrets that you set from '
        "then on in a file that only you can read (mode 0600, not encrypted)."
    )
    if reply.get("locked"):
        raise Refusal("keyring_locked", "The OS keyring is locked.", f"Unlock it, or {alternative}")
    if "cause" in reply:
        message = f"The OS keyring cannot be used: {reply['cause']}."
        raise Refusal("keyring_unavailable", message, f"Start one, or {alternative}")
    return WorkerReply(reply["bus"], reply["values"])


async def _run_worker(request: bytes) -> bytes:
    # These let the worker import what the host imports. It takes nothing else from the host.
    env = {key: os.environ[key] for key in ("HOME", "PYTHONPATH", "LD_LIBRARY_PATH") if key in os.environ}
    command = (sys.executable, "-P", "-m", "keelson_mcp.vault.keyring_worker")
    try:
        worker = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env, cwd="/"
        )
    except OSError as error:
        raise ChildProcessError(f"{sys.executable} did not start: {error.strerror}") from None
    try:
        async with asyncio.timeout(_WORKER_SECONDS):
            output, errors = await worker.communicate(request)
    except TimeoutError:
        raise ChildProcessError(f"it did not answer within {_WORKER_SECONDS} s") from None
    finally:
        if worker.returncode is None:
            with suppress(ProcessLookupError):
                worker.kill()
            await worker.wait()
    if worker.returncode == -signal.SIGALRM:
        raise ChildProcessError(f"it did not answer within {ANSWER_SECONDS} s")
    if worker.returncode:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildProcessError(last_line or f"its worker ended with status {worker.returncode}")
    return output
