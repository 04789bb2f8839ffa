"""`login`: the user's half of an OAuth login. The host does the rest, and alone sees the tokens."""

import sys
import threading
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Annotated
from urllib.parse import parse_qsl

import typer

from keelson_mcp.cli.host_client import HostClient, request
from keelson_mcp.cli.output import emit, note, say
from keelson_mcp.cli.terminal import has_display
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system.plural import count

if TYPE_CHECKING:
    from http.server import HTTPServer

app = typer.Typer()

_PATIENCE_SECONDS = 600


@app.command()
def login(
    id: Annotated[str, typer.Argument(help="A remote server's id.")],
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
    logout: Annotated[bool, typer.Option("--logout", help="Revoke the login and forget it.")] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The redirect's port, if the issuer wants a fixed one.")
    ] = 0,
) -> None:
    """Log in to a remote server with OAuth, once for all agents."""
    if logout:
        ended = request("logout", id=id)
        unrevoked = "" if ended["revoked"] else " Its issuer did not confirm that the tokens are revoked."
        emit(ended, lambda: say(f"Logged out of {id}.{unrevoked}"))
        return
    landing = _Landing()
    # One connection throughout, so that the host does not take the wait for idleness.
    with landing.listen(port) as server, HostClient() as link:
        begun = link.request("login_begin", id=id, port=server.server_port)
        note(f"To log in to {id}, open this address in a browser:\n\n  {begun['url']}\n")
        note("On another machine, it ends at a page that cannot load. Paste that page's address here.")
        address = landing.wait(server, begun["state"], None if no_browser else begun["url"])
        if address is None:
            message = f"The login to {id} was not finished in {_PATIENCE_SECONDS // 60} minutes."
            raise Refusal("login_failed", message, f"Run `keelson-mcp login {id}` again.")
        done = link.request("login_finish", id=id, address=address)
    emit(done, lambda: say(f"Logged in to {id}, which has {count(len(done['tools']), 'tool')}."))


class _Landing:
    """The address that the issuer sends the browser to, from the browser itself or pasted by the user."""

    def __init__(self) -> None:
        self._state = ""
        self._addresses: SimpleQueue[str] = SimpleQueue()

    def _is_ours(self, address: str) -> bool:
        return ("state", self._state) in parse_qsl(address.partition("?")[2].partition("#")[0])

    def listen(self, port: int) -> "HTTPServer":
        from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

        is_ours, addresses = self._is_ours, self._addresses

        class Page(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                if not is_ours(self.path):
                    self.send_error(404)
                    return
                try:
                    self.send_response(200)
                    self.send_header("Content-Type", "text/plain")
                    self.end_headers()
                    self.wfile.write(b"You can close this tab and return to the terminal.")
                finally:
                    addresses.put(f"http://127.0.0.1:{server.server_port}{self.path}")

            def log_message(self, format: str, *args: object) -> None:
                """The request line holds the code."""

        try:
            server = ThreadingHTTPServer(("127.0.0.1", port), Page)
        except OSError as error:
            message = f"The login cannot listen on port {port}: {error.strerror}."
            raise Refusal("port_taken", message, "Free the port, or give another with --port.") from None
        return server

    def wait(self, server: "HTTPServer", state: str, browse: str | None) -> str | None:
        self._state = state
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        threading.Thread(target=self._read_pastes, daemon=True).start()
        if browse:
            threading.Thread(target=_browse, args=[browse], daemon=True).start()
        try:
            return self._addresses.get(timeout=_PATIENCE_SECONDS)
        except Empty:
            return None
        finally:
            server.shutdown()

    def _read_pastes(self) -> None:
        # Unbuffered: Python cannot exit while a thread holds the lock of a buffered stdin.
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as pastes:
            for line in pastes:
                address = line.decode("utf-8-sig", "replace").strip().strip("'\"<>")
                if self._is_ours(address) and "127.0.0.1" in address.partition("?")[0]:
                    self._addresses.put(address if address.startswith("http") else f"http://{address}")
                    return
                if address:
                    note(
                        "That is not where this login ended. Paste the whole address, from http://127.0.0.1."
                    )


def _browse(url: str) -> None:

    import webbrowser

    if has_display():
        webbrowser.open(url)
