"""The vault: named secrets in the OS keyring or, where the config asks for it, in a private file.

It also owns the set of values that have passed through the host, which the redactor masks.
"""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.settings.home import Home
from keelson_mcp.system.signal import Signal
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.vault.files import Env, FileStore
from keelson_mcp.vault.keyring_backend import KeyringStore

Backend = Literal["keyring", "file"]

MAX_VALUE_BYTES = 64 * 1024
LEARN_SECONDS = 3.0
"""The longest that a host's first calls wait for the keyring. A later answer still counts."""


class NoSuchSecret(Refusal):
    """No backend has the name, as opposed to a secret that cannot be reached just now."""


def check_name(name: str) -> None:
    # The name is not repeated: a bad one is often NAME=value.
    if not re.fullmatch(r"[\w.-]{1,200}", name):
        raise Refusal(
            "bad_arguments",
            "A secret's name is 1 to 200 letters, digits, dots, dashes and underscores.",
            "Give the name alone, as in `keelson-mcp secret set github`.",
        )


def check_value(name: str, value: str) -> None:
    if not value:
        fault = "is empty"
    elif len(value.encode(errors="replace")) > MAX_VALUE_BYTES:
        fault = f"is over the limit of {MAX_VALUE_BYTES // 1024} KiB"
    elif re.search(r"[\x00\ud800-\udfff]", value):
        fault = "is not UTF-8 text without NUL characters"
    else:
        return
    raise Refusal("bad_arguments", f"The value for the secret {name} {fault}.", "Nothing was stored.")


class Vault:
    """One home's secrets. `env` is always the caller's environment, which locates their keyring."""

    def __init__(self, home: Home, backend: Callable[[], Backend]) -> None:
        self.held: frozenset[str] = frozenset()
        """Every value read or written so far, even replaced ones. It is a new object whenever it grows."""
        self.changed = Signal()
        """Fires when a secret has been set or removed."""
        self._backend = backend
        self._keyring, self._file = KeyringStore(home, self.hold), FileStore(home)
        self._stores: dict[Backend, KeyringStore | FileStore] = {"keyring": self._keyring, "file": self._file}
        self._preloading: asyncio.Task[None] | None = None
        self._has_read_ahead = False
        self._writing = asyncio.Lock()
        self._tasks = Tasks()

    @property
    def backend(self) -> Backend:
        return self._backend()

    def hold(self, value: str) -> None:
        """Mask a value from now on, without storing it."""
        if value and value not in self.held:
            self.held |= {value}

    def hold_file(self) -> None:
        with suppress(Refusal):  # A damaged file is reported to whoever needs a secret, and by `doctor`.
            for value in self._file.new_values():
                self.hold(value)

    async def hold_stored(self, env: Env) -> None:
        """Mask the stored values before anything uses them. The keyring is read only once."""
        if self.backend == "file":
            self.hold_file()
            return
        if self._preloading is None:
            self._preloading = self._tasks.start(self._preload(env))
        if not self._preloading.done():
            await asyncio.wait([self._preloading])

    async def read_ahead(self, env: Env) -> None:
        """Read the keyring before the first call. If it is still locked, that call tries again."""
        with suppress(Refusal):
            if self.backend == "keyring" and not (self._preloading or self._has_read_ahead) and self.names():
                await asyncio.shield(self._keyring.load(env))
                self._has_read_ahead = True

    async def _preload(self, env: Env) -> None:
        if not self._has_read_ahead and self._keyring.names():
            await asyncio.wait([self._keyring.load(env)], timeout=LEARN_SECONDS)

    async def close(self) -> None:
        """Cancel reads of the keyring. Writes are left to finish."""
        if self._preloading:
            self._preloading.cancel()
            await asyncio.wait([self._preloading])
        await self._keyring.close()

    def names(self) -> list[str]:
        """The names in the backend that is in use, sorted. This never touches the keyring."""
        return self._stores[self.backend].names()

    async def check(self, env: Env) -> None:
        """Refuse now if the keyring is the backend, and is locked or missing. Nothing is written."""
        if self.backend == "keyring":
            await self._keyring.check(env)

    async def get(self, name: str, env: Env) -> str:
        check_name(name)
        value = await self._stores[self.backend].get(name, env)
        if value is None:
            raise self._unknown(name, f"Run `keelson-mcp secret set {name}`.")
        self.hold(value)
        return value

    async def set(self, name: str, value: str, env: Env) -> None:
        check_name(name)
        check_value(name, value)
        self.hold(value)
        # Finish the write even if the caller is cancelled: a refreshed OAuth token is issued only once.
        await asyncio.shield(self._tasks.start(self._write(name, value, env)))

    async def remove(self, name: str, env: Env) -> None:
        check_name(name)
        await asyncio.shield(self._tasks.start(self._write(name, None, env)))

    async def _write(self, name: str, value: str | None, env: Env) -> None:
        async with self._writing:
            store, file = self._stores[self.backend], self._file
            if value is not None:
                await store.set(name, value, env)
            elif name in store.names():
                await store.remove(name, env)
            else:
                raise self._unknown(name, "Run `keelson-mcp secret list` to see the names.")
            try:
                if store is not file:
                    await file.remove(name, env)  # No plain copy stays behind after a move to the keyring.
            finally:
                self.changed.fire()

    def _unknown(self, name: str, remedy: str) -> Refusal:
        holders = [backend for backend, store in self._stores.items() if name in store.names()]
        if self.backend in holders:
            message = f"The secret {name} was set for this home, but this keyring does not have it."
        elif holders:
            message = f'The secret {name} is in the {holders[0]} vault, but the backend is "{self.backend}".'
        else:
            return NoSuchSecret("unknown_secret", f"There is no secret named {name}.", remedy)
        return Refusal("unknown_secret", message, remedy)
