"""The CLI's connection to the host. Most commands are one request on it."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import TYPE_CHECKING, Any, NoReturn, Self

from keelson_mcp.cli.output import note
from keelson_mcp.contract.json import Json, decode, encode, text_of
from keelson_mcp.contract.progress import NEEDS_USER
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.protocol.errors import INVALID_PARAMS
from keelson_mcp.transports.stdio import host_launcher

if TYPE_CHECKING:
    from keelson_mcp.settings.home import Home


def home_path() -> str:
    return host_launcher.home_path(os.environ)


def keelson_home() -> "Home":
    from keelson_mcp.settings.home import Home

    return Home.at(home_path())


def start_host() -> None:
    """Start a host that runs until it is stopped, or make the running one persistent."""
    with _launch_errors():
        host_launcher.start_host(home_path(), persistent=True)


@contextmanager
def _launch_errors() -> Iterator[None]:
    """Turn the errors of `host_launcher`, which cannot import `Refusal`, into refusals."""
    try:
        yield
    except host_launcher.NoHost as error:
        raise Refusal("no_host", str(error)) from None
    except host_launcher.HostFailed as error:
        raise Refusal(error.code, error.message) from None


@contextmanager
def time_limit(seconds: int, what: str, remedy: str) -> Iterator[None]:
    """Refuse with `host_silent` if the block takes longer."""

    def give_up(*_: object) -> NoReturn:
        raise Refusal("host_silent", f"{what} did not answer in {seconds} s.", remedy)

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


class HostClient:
    """The operator's connection to the host of a home, by default the user's.

    Closing it, as Ctrl-C does, cancels the request in flight.
    """

    def __init__(self, home: str | None = None, *, start: bool = True) -> None:
        attempt = host_launcher.ConnectAttempt(home or home_path(), role="operator", start=start)
        with _launch_errors():
            self._socket = attempt.complete()
        self.pid: int = attempt.welcome["pid"]
        self.is_persistent: bool = attempt.welcome["persistent"]
        self._lines = self._socket.makefile("rb")
        self._ids = count(1)
        self._shown_progress: set[str] = set()
        self.listeners: dict[str, Callable[[Json], None]] = {"notifications/progress": self._note_progress}
        """Callbacks, by method, for the notifications that arrive during a request."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._lines.close()
        self._socket.close()

    def tools(self) -> list[Json]:
        """The definitions of the tools that an agent in this folder would see."""
        return list(self._request("tools/list", {})["tools"])

    def call(self, name: str, arguments: Json) -> Json:
        """Call a tool and return its MCP result, which may be the tool's own error. Raises `Refusal`."""
        params = {"name": name, "arguments": arguments, "_meta": {"progressToken": "cli"}}
        result = self._request("tools/call", params)
        if result.get("isError") and (refusal := result.get("_meta", {}).get("keelson/refusal")):
            raise Refusal(refusal["code"], refusal["message"], refusal.get("remedy", ""))
        return result

    def request(self, name: str, /, **arguments: object) -> Any:
        """Call `mcp__host__<name>` and return its value. Raises `Refusal`."""
        result = self.call(f"mcp__host__{name}", arguments)
        if result.get("isError"):
            raise Refusal("tool_failed", text_of(result))
        return result["structuredContent"] if "structuredContent" in result else text_of(result)

    def _request(self, method: str, params: Json) -> Json:
        id = next(self._ids)
        with suppress(ConnectionError):
            self._socket.sendall(
                encode({"jsonrpc": "2.0", "id": id, "method": method, "params": params}) + b"\n"
            )
        while True:
            message = self._receive()
            if listener := self.listeners.get(message.get("method", "")):
                listener(message["params"])
            # A request that the host could not read is answered without an id.
            elif "method" not in message and message.get("id") in (id, None):
                if error := message.get("error"):
                    code = "bad_arguments" if error["code"] == INVALID_PARAMS else "protocol_error"
                    raise Refusal(code, error["message"])
                return dict(message["result"])

    def _note_progress(self, params: Json) -> None:
        """Show each line once, since the reminders of several servers alternate."""
        needs_user = isinstance(meta := params.get("_meta"), dict) and NEEDS_USER in meta
        if (needs_user or sys.stderr.isatty()) and (
            text := _progress_text(params)
        ) not in self._shown_progress:
            self._shown_progress.add(text)
            note(text)

    def _receive(self) -> Json:
        with suppress(ConnectionError):
            if (line := self._lines.readline()).endswith(b"\n"):
                return dict(decode(line))
        raise Refusal(
            "host_gone",
            "The host stopped before it answered.",
            "`keelson-mcp ledger list` shows whether the call ran.",
        )


def request(name: str, /, **arguments: object) -> Any:
    """Run one operator command on the user's host, and start the host if needed. Raises `Refusal`."""
    with HostClient() as host:
        return host.request(name, **arguments)


def _progress_text(params: Json) -> str:
    if params.get("message") and "total" not in params and isinstance(params.get("progress"), float):
        return str(params["message"])  # In the host's reminders, the amount means nothing.
    amount = "/".join(str(params[key]).removesuffix(".0") for key in ("progress", "total") if key in params)
    return f"[{amount}] {params.get('message') or ''}".rstrip()
