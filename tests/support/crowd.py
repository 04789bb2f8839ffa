"""Clients of every transport and era behind one interface, and what the kernel says of a process."""

import contextlib
import http.client
import json
import os
import socket
import time
from pathlib import Path

from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from keelson_mcp.transports.stdio import host_launcher
from keelson_mcp.version import VERSION
from tests.support import web
from tests.support.waiting import PATIENCE_S, is_running

FULL = os.environ.get("LOAD") == "full"
SLACK_MB, SLACK_DESCRIPTORS = 4, 2
"""What still counts as flat. SQLite keeps a descriptor from the first checkpoint on, whenever that comes."""
HUNG_UP = (ConnectionError, http.client.HTTPException, WebSocketException)
"""What a client with no shim sees when the host dies. A timeout is not among them."""


class Client(contextlib.ExitStack):
    """Subclasses have `write(message)` and `read()`, which gives any one message."""

    def __init__(self, stateless):
        super().__init__()
        self.stateless = stateless

    def open(self):
        if self.stateless:
            return self
        self.write(web.request("initialize", protocolVersion="2025-11-25", capabilities={}))
        assert "result" in self.reply()
        return self

    def start(self, name, **arguments):
        message = web.call(name, web.ENVELOPE if self.stateless else None, **arguments)
        self.write(message)
        return message["id"]

    def reply(self):
        while "method" in (message := self.read()):
            pass
        return message

    def call(self, name, **arguments):
        id, reply = self.start(name, **arguments), self.reply()
        assert reply["id"] == id
        return web.text(reply)


class Stdio(Client):
    def __init__(self, keelson, site, stateless):
        super().__init__(stateless)
        self._wire = keelson.spawn()
        self.callback(self._wire.close)
        self.callback(self._wire.process.stdout.close)  # Or the shim waits for its answers to be read.
        self.write = self._wire.write

    def read(self):
        return json.loads(self._wire._read_line(time.monotonic() + PATIENCE_S))


class Socket(Client):
    """What a shim says, without the cost of starting one."""

    def __init__(self, keelson, site, stateless, folder=None):
        super().__init__(stateless)
        self._link = self.enter_context(socket.socket(socket.AF_UNIX))
        self._link.settimeout(PATIENCE_S)
        self._link.connect(str(keelson.home / host_launcher.SOCKET))
        self._lines = self.enter_context(self._link.makefile("rb"))
        cwd = str(folder or keelson.project)
        self.write({"version": VERSION, "role": "client", "cwd": cwd, "env": keelson.env, "method": "hello"})
        assert "pid" in self.read()

    def write(self, message):
        self._link.sendall(json.dumps(message).encode() + b"\n")

    def read(self):
        return json.loads(self._lines.readline())

    def wait_for_bytes(self):
        self._lines.peek(1)


class WebSocket(Client):
    def __init__(self, keelson, site, stateless):
        super().__init__(stateless)
        url, headers = f"ws://127.0.0.1:{site.port}/api/mcp/ws", {"Authorization": f"Bearer {site.token}"}
        limits = {"max_size": None, "max_queue": 1, "close_timeout": 0.1, "ping_interval": None}
        self._link = self.enter_context(connect(url, additional_headers=headers, proxy=None, **limits))

    def write(self, message):
        self._link.send(json.dumps(message))

    def read(self):
        return json.loads(self._link.recv(PATIENCE_S))


class Http(Client):
    """Each request in flight has a connection, which is then kept for the next."""

    def __init__(self, keelson, site, stateless):
        super().__init__(stateless)
        self._port, self._idle, self._busy = site.port, [], []
        self._headers = {"Authorization": f"Bearer {site.token}", "Content-Type": "application/json"}

    def _dial(self):
        link = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE_S)
        return self.enter_context(contextlib.closing(link))

    def write(self, message):
        link, headers = self._idle.pop() if self._idle else self._dial(), self._headers
        if self.stateless:
            mirrors = {"Mcp-Method": message["method"], "Mcp-Name": message["params"]["name"]}
            headers = headers | mirrors | {"MCP-Protocol-Version": web.STATELESS}
        link.request("POST", "/api/mcp", json.dumps(message).encode(), headers)
        self._busy.append(link)

    def read(self):
        with (link := self._busy.pop(0)).getresponse() as response:
            body = response.read()
        self._idle.append(link)
        if "Mcp-Session-Id" not in self._headers and (session := response.headers["mcp-session-id"]):
            self._headers["Mcp-Session-Id"] = session
            self.callback(self._end_session)
        return json.loads(body if body.startswith(b"{") else body.rpartition(b"\ndata: ")[2])

    def _end_session(self):
        link = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE_S)
        with contextlib.suppress(*HUNG_UP), contextlib.closing(link):
            link.request("DELETE", "/api/mcp", headers=self._headers)
            link.getresponse().close()


def megabytes(pid, field="RssAnon"):
    """`RssAnon` is the memory that is the process's own, and `VmHWM` the most that it ever had."""
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def processes(keelson, running=""):
    """Those that came of this product, at any remove, with this text in their command line."""
    mark, found = os.fsencode(f"HOME={keelson.root}/"), []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            ours = mark in (process / "environ").read_bytes() and is_running(process.name)
            if ours and running.encode() in (process / "cmdline").read_bytes():
                found.append(int(process.name))
    return sorted(found)
