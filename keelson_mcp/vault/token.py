"""The bearer token that MCP clients present over HTTP and WebSocket. It cannot run operator commands."""

import secrets

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.settings.home import Home
from keelson_mcp.system.atomic_write import replace_file, sync
from keelson_mcp.system.signal import Signal


class Token:
    """The token is created on first use. It has its own file, so that no copy of the database holds it."""

    def __init__(self, home: Home) -> None:
        self.rotated = Signal()
        self._path = home.token
        self._value = ""

    @property
    def value(self) -> str:
        if not self._value:
            try:
                self._value = self._path.read_text(encoding="utf-8-sig").strip() or self._make()
            except FileNotFoundError:
                self._value = self._make()
            except (OSError, UnicodeDecodeError) as error:
                remedy = "Replace it with `keelson-mcp token --rotate`."
                raise Refusal("bad_token", f"{self._path} cannot be read: {error}.", remedy) from None
        return self._value

    def matches(self, presented: bytes) -> bool:
        return secrets.compare_digest(presented, self.value.encode())

    def rotate(self) -> None:
        self._value = self._make()
        self.rotated.fire()

    def _make(self) -> str:
        value = f"keelson_{secrets.token_hex(32)}"
        try:
            replace_file(self._path, f"{value}\n".encode())
            sync(self._path.parent)  # A power cut must not bring back a token that was withdrawn.
        except OSError as error:
            message = f"{self._path} cannot be written: {error.strerror}."
            raise Refusal("bad_home", message, "Check that its disk has room.") from None
        return value
