"""A bare MCP client over stdio, for both eras of the protocol.

It uses no MCP library, so it can send what libraries refuse to send.
"""

import contextlib
import itertools
import json
import os
import select
import subprocess
import time
from decimal import Decimal

from tests.support.waiting import PATIENCE_S

HANDSHAKE = "2025-11-25"
STATELESS = "2026-07-28"
CLIENT = {"name": "test", "version": "1"}
CAPABILITIES = {"elicitation": {"form": {}}}
HELLO = {"protocolVersion": HANDSHAKE, "capabilities": CAPABILITIES, "clientInfo": CLIENT}
ENVELOPE = {
    "io.modelcontextprotocol/protocolVersion": STATELESS,
    "io.modelcontextprotocol/clientCapabilities": CAPABILITIES,
    "io.modelcontextprotocol/clientInfo": CLIENT,
}


def text_of(result):
    return "".join(part.get("text", "") for part in result["content"])


class Wire:
    """One connection to a process with piped stdin and stdout. A line that is not JSON is an error."""

    def __init__(self, process):
        self.process = process
        self.opening = None
        """The result of `initialize` or `server/discover`."""
        self.envelope = {}
        """What every request carries in `_meta`. `discover` sets it."""
        self.notifications = []
        self.answer = lambda request: {}
        """Gives the result for a request from the other side."""
        self.last_line = b""
        self._buffer = bytearray()
        self._replies = {}
        self._ids = itertools.count(100)

    def initialize(self, version=HANDSHAKE, capabilities=CAPABILITIES):
        """Open in the handshake protocol."""
        self.envelope = {}
        hello = HELLO | {"protocolVersion": version, "capabilities": capabilities}
        self.opening = self.request("initialize", hello)
        self.notify("notifications/initialized")
        return self

    def discover(self, capabilities=CAPABILITIES):
        """Open in the stateless protocol."""
        self.envelope = ENVELOPE | {"io.modelcontextprotocol/clientCapabilities": capabilities}
        self.opening = self.request("server/discover")
        return self

    def write_bytes(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def write(self, message):
        self.write_bytes(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def notify(self, method, params=None):
        self.write({"method": method} | ({} if params is None else {"params": params}))

    def send(self, method, params=None, id=None):
        """Send a request without waiting, and return its id."""
        id = next(self._ids) if id is None else id
        params = params or {}
        if self.envelope:
            params = params | {"_meta": self.envelope | params.get("_meta", {})}
        self.write({"id": id, "method": method, "params": params})
        return id

    def pump(self, until, timeout=PATIENCE_S):
        """Handle incoming messages until the condition holds."""
        deadline = time.monotonic() + timeout
        while not until():
            self.last_line = self._read_line(deadline)
            message = json.loads(self.last_line)
            if "method" not in message:
                self._replies.setdefault(repr(message.get("id")), []).append(message)
            elif "id" in message:
                self.write({"id": message["id"], "result": self.answer(message)})
            else:
                self.notifications.append(message)

    def _read_line(self, deadline):
        stdout, searched = self.process.stdout.fileno(), 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            if not select.select([stdout], [], [], max(0, deadline - time.monotonic()))[0]:
                raise TimeoutError("no answer")
            if not (chunk := os.read(stdout, 1 << 20)):
                raise EOFError("the other side closed its stdout")
            self._buffer += chunk
        line = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        return line

    def exact_last_message(self):
        """The last message read, with no number rounded to a float."""
        return json.loads(self.last_line, parse_float=Decimal)

    def answered(self, id):
        """Whether a reply with this id has been read and not yet taken."""
        return bool(self._replies.get(repr(id)))

    def reply(self, id, timeout=PATIENCE_S):
        """The whole reply to a request. `None` waits for an error that names no request."""
        self.pump(lambda: self.answered(id), timeout)
        return self._replies[repr(id)].pop(0)

    def heard(self, method):
        """The parameters of the notifications read so far whose method ends so."""
        return [n.get("params", {}) for n in self.notifications if n["method"].endswith(method)]

    def hear(self, method, count=1):
        """Wait until there are so many of them."""
        self.pump(lambda: len(self.heard(method)) >= count)
        return self.heard(method)

    def request(self, method, params=None, timeout=PATIENCE_S):
        """The result of a request that must succeed."""
        reply = self.reply(self.send(method, params), timeout)
        assert "result" in reply, f"{method} failed: {reply.get('error')}"
        return reply["result"]

    def tools(self, **params):
        """The first page only, since that is all that some real clients read."""
        return self.request("tools/list", params)["tools"]

    def names(self):
        return [tool["name"] for tool in self.tools()]

    def find(self, marker):
        """The exposed name of the one tool whose description holds the marker."""
        names = [tool["name"] for tool in self.tools() if marker in tool.get("description", "")]
        assert len(names) == 1, f"{len(names)} tools are described as {marker}"
        return names[0]

    def start(self, name, /, **arguments):
        """Send a call that asks for progress, and return its id, which is also its progress token."""
        id = next(self._ids)
        params = {"name": name, "arguments": arguments, "_meta": {"progressToken": id}}
        return self.send("tools/call", params, id)

    def result(self, name, /, **arguments):
        """A call's whole result, be it an error or not."""
        return self.request("tools/call", {"name": name, "arguments": arguments})

    def call(self, name, /, **arguments):
        """The text of a call that must succeed."""
        result = self.result(name, **arguments)
        assert not result.get("isError"), f"{name} failed: {text_of(result)}"
        return text_of(result)

    def data(self, name, /, **arguments):
        """The same, where the text is JSON."""
        return json.loads(self.call(name, **arguments))

    def refused(self, name, /, **arguments):
        """The text of a call that must come back as an `isError` result."""
        result = self.result(name, **arguments)
        assert result.get("isError"), f"{name} succeeded: {result!r:.500}"
        return text_of(result)

    def close(self):
        """Hang up, and return the process's exit status."""
        with contextlib.suppress(OSError):
            self.process.stdin.close()
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self.process.stdout.close()
        return self.process.wait()
