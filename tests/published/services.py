"""What servers connect to, each on a free loopback port. Each context manager yields the port."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.programs import program
from tests.support.waiting import eventually

PAGE = """<!doctype html><title>Tides</title><link rel="icon" href="data:,">
<nav><a href="/">Home</a></nav><article><h1>Tide table</h1>
<p>High water at Dover is at noon, and low water follows some six hours later, as it does every day.</p>
<button onclick="this.textContent = 'Moored'">Moor</button></article>"""
IAM_USERS = """<ListUsersResponse><ListUsersResult><IsTruncated>false</IsTruncated><Users><member>
<UserName>owner-of-{key}</UserName><UserId>AIDAEXAMPLE</UserId><Path>/</Path>
<Arn>arn:aws:iam::123456789012:user/ada</Arn><CreateDate>2020-01-01T00:00:00Z</CreateDate>
</member></Users></ListUsersResult></ListUsersResponse>"""


class _Handler(BaseHTTPRequestHandler):
    def send(self, kind, text):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class _Site(_Handler):
    def do_GET(self):
        if self.path == "/":
            self.send("text/html", PAGE)
        else:
            self.send("application/json", "{}")


class _Iam(_Handler):
    """Names the access key that signed the request, so a result shows which credentials were read."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        key = re.search(r"Credential=(\w+)", self.headers["Authorization"])[1]
        self.send("text/xml", IAM_USERS.format(key=key))


@contextlib.contextmanager
def _http(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _running(command, probe, stop, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            eventually(
                lambda: subprocess.run(probe, capture_output=True).returncode == 0,
                f"{command[0]} did not start",
            )
            yield
        finally:
            process.send_signal(stop)


@contextlib.contextmanager
def _redis():
    port = str(_free_port())
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    probe = [program("redis-cli"), "-p", port, "set", "harbour", "Dover"]
    with tempfile.TemporaryDirectory() as folder, _running(command, probe, signal.SIGTERM, cwd=folder):
        yield port


@contextlib.contextmanager
def _postgres():
    # Debian keeps these programs off PATH, and they refuse to run as root.
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None) or Path(program("initdb"))
    user, port = "nobody" if os.geteuid() == 0 else None, str(_free_port())
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder, "env": {"LANG": "C.UTF-8"}}
        subprocess.run([initdb, "--no-sync", "--auth=trust", "-U", "ada", "data"], check=True, **options)
        command = [initdb.with_name("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", ""]
        table = "create table tides as select 'Dover' as port, 12 as hour"
        probe = [initdb.with_name("psql"), "-X", f"postgresql://ada@127.0.0.1:{port}/postgres", "-c", table]
        with _running(command, probe, signal.SIGINT, **options):
            yield port


SERVICES = {
    None: contextlib.nullcontext,
    "site": lambda: _http(_Site),
    "iam": lambda: _http(_Iam),
    "redis": _redis,
    "postgres": _postgres,
}
