"""Receives the redirect that ends an OAuth login, from the browser or pasted by the user."""

import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Empty, SimpleQueue
from urllib.parse import parse_qsl

from keelson_mcp.cli.output import note
from keelson_mcp.contract.refusal import Refusal

_LOOPBACK = re.compile(r"(?:http://)?(?:127\.0\.0\.1|localhost)[:/]")


class RedirectServer(ThreadingHTTPServer):
    def __init__(self, port: int) -> None:
        self.addresses: SimpleQueue[str] = SimpleQueue()
        self._state = ""
        try:
            super().__init__(("127.0.0.1", port), _RedirectHandler)
        except OSError as error:
            message = f"The login cannot listen on port {port}: {error.strerror}."
            raise Refusal("port_taken", message, "Free the port, and log in again.") from None

    def has_state(self, address: str) -> bool:
        return ("state", self._state) in parse_qsl(address.partition("?")[2].partition("#")[0])

    def wait(self, state: str, seconds: float) -> str | None:
        """Return the first address that carries this OAuth `state`, or None after `seconds`."""
        self._state = state
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        threading.Thread(target=self._read_pastes, daemon=True).start()
        try:
            return self.addresses.get(timeout=seconds)
        except Empty:
            return None
        finally:
            self.shutdown()

    def _read_pastes(self) -> None:
        # Unbuffered: Python cannot exit while a thread holds the lock of a buffered stdin.
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as pastes:
            for line in pastes:
                address = line.decode("utf-8-sig", "replace").strip().strip("'\"<>")
                if self.has_state(address) and _LOOPBACK.match(address):
                    self.addresses.put(address if address.startswith("http") else f"http://{address}")
                    return
                if address:
                    note("That is not where this login ended. Paste the whole address of the last page.")


class _RedirectHandler(BaseHTTPRequestHandler):
    server: RedirectServer

    def do_GET(self) -> None:
        if not self.server.has_state(self.path):
            self.send_error(404)
            return
        try:
            self.send_response(200)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(b"You can close this tab and return to the terminal.")
        finally:
            self.server.addresses.put(f"http://127.0.0.1:{self.server.server_port}{self.path}")

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, because the request line contains the authorization code."""
