"""The short-lived process that talks to the OS keyring, so the host neither imports nor waits on it.

It reads one JSON request from stdin and writes one JSON reply. It names its backend itself, because
`keyring`'s own choice may be a plaintext file, and it disables everything that would prompt.
"""

import ctypes.util
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

import keyring.errors

Json = dict[str, Any]


def _secret_service(bus: str) -> Any:
    import secretstorage
    from keyring.backends import SecretService
    from secretstorage.defines import SS_PATH
    from secretstorage.util import SERVICE_IFACE, DBusAddressWrapper

    class Unprompted(SecretService.Keyring):
        def get_preferred_collection(self) -> secretstorage.Collection:
            try:
                collection = secretstorage.Collection(secretstorage.dbus_init())
            except secretstorage.ItemNotFoundException:
                raise LookupError("the Secret Service has no default keyring") from None
            self.unlock(collection)
            return collection

        def unlock(self, item: secretstorage.Collection | secretstorage.Item) -> None:
            if not item.is_locked():
                return
            # A keyring with no password opens on request. Any other offers a prompt, which is not run.
            path = item.item_path if isinstance(item, secretstorage.Item) else item.collection_path
            DBusAddressWrapper(SS_PATH, SERVICE_IFACE, item.connection).call("Unlock", "ao", [path])
            if item.is_locked():
                raise keyring.errors.KeyringLocked

    os.environ["DBUS_SESSION_BUS_ADDRESS"] = bus
    return Unprompted()  # type: ignore[no-untyped-call]


def _keychain(bus: str) -> Any:
    from keyring.backends import macOS

    ctypes.CDLL(ctypes.util.find_library("Security")).SecKeychainSetUserInteractionAllowed(False)
    return macOS.Keyring()  # type: ignore[no-untyped-call]


def _escape(text: str) -> str:
    """GNOME Keyring saves a passwordless keyring unescaped: one line break makes all of it unreadable."""
    return quote(text, safe="!\"#$&'()*+,/:;<=>?@[]^`{|}")


def _serve(backend: Any, request: Json) -> list[str | None]:
    for item in request["write"]:
        backend.set_password(*map(_escape, item))
    for item in request["delete"]:
        if backend.get_password(*map(_escape, item)) is not None:
            backend.delete_password(*map(_escape, item))
    found = (backend.get_password(*map(_escape, item)) for item in request["read"])
    return [value and unquote(value) for value in found]


def _answer(request: Json, connect: Callable[[str], Any]) -> Json:
    """Use the first bus that has an open keyring. A locked keyring is reported before a missing one."""
    failure: Json = {}
    for bus in request["buses"]:
        try:
            backend = connect(bus)
            # The clock starts after the imports, so a busy machine is not taken for a stuck keyring.
            signal.alarm(request["seconds"])
            return {"bus": bus, "values": _serve(backend, request)}
        except keyring.errors.KeyringLocked:
            failure["locked"] = True
        except Exception as error:  # D-Bus, SecretStorage and keyring have no common base for theirs.
            failure["cause"] = f"{error} (on {bus})" if bus else str(error)
    return failure


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        connect = _keychain if sys.platform == "darwin" else _secret_service
        print(json.dumps(_answer(json.load(sys.stdin), connect)), flush=True)
