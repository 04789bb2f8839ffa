"""Runs one server's calls from the same starting state: directly, or after `import` through the host."""

import json
import os
import shlex
import shutil
import subprocess
import tomllib
from dataclasses import dataclass, field
from fnmatch import fnmatch

import pytest

from tests.published.comparison import differences, record
from tests.published.home import PROJECT, Home
from tests.published.servers import filled
from tests.support.programs import CACHE, node, program
from tests.support.waiting import eventually
from tests.support.wire import HELLO, Wire

CAPABILITIES = {"roots": {"listChanged": True}, "elicitation": {"form": {}}}
INSTALL_S = 300
"""A start or a first call may have to install packages."""


@dataclass
class Run:
    record: dict[str, str] = field(default_factory=dict)
    plan: str = ""
    questions: list[str] = field(default_factory=list)
    """The message of each sandbox form, after the step during which it came."""


def _python_312():
    """The one that `scripts/install` fetched, or PATH's."""
    path = shutil.which("python3", path=CACHE / "python/bin") or shutil.which("python3")
    if subprocess.run([path, "-c", "import sys; sys.exit(sys.version_info < (3, 12))"]).returncode:
        pytest.skip("python3 is older than 3.12: run scripts/install python")
    return path


class Trial:
    def __init__(self, keelson, server, port):
        self.keelson, self.server = keelson.with_registries(), server
        self.home = Home(keelson.user_home, server.data)
        keelson.project = keelson.user_home / PROJECT
        (temporary := keelson.root / "tmp").mkdir()
        runtimes = [node(22), *([_python_312()] if server.python_312 else [])]
        path = os.pathsep.join([*map(os.path.dirname, runtimes), keelson.env["PATH"]])
        keelson.env |= {"PATH": path, "TMPDIR": str(temporary)}
        self.places = {name: program(name) for name in server.programs} | {
            "home": keelson.user_home,
            "project": keelson.project,
            "port": port,
            "package": server.package,
            "version": server.version,
        }
        self.entry = filled(server.entry, self.places)
        config = {".claude.json": json.dumps({"mcpServers": {server.id: self.entry}})}
        self.home.fill(filled(server.files, self.places) | config, keelson.env)
        self._share_downloads()
        if server.earlier:
            self._check(server.earlier, self._session(self._start(), server.earlier, Run()))
        self.home.save()

    def direct(self):
        """Also checks that the calls did their work, since two runs that fail alike would compare equal."""
        self.home.restore()
        before, run = record(self.server, [], self.home.files()), Run()
        replies = self._session(self._start(), self.server.calls, run)
        self._check(self.server.calls, replies)
        run.record = record(self.server, replies, self.home.files())
        changed = list(differences(before, run.record))
        for pattern in self.server.leaves:
            assert any(fnmatch(key, f"~/{pattern}") for key in changed), f"no {pattern} in {changed}"
        return run

    def hosted(self):
        self.home.restore()
        imported = subprocess.run(  # `Keelson.run` does not wait as long as a large install may take.
            [self.keelson.program, "import", "--yes"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            cwd=self.keelson.project,
            env=self.keelson.env,
            timeout=INSTALL_S,
        )
        run = Run(plan=imported.stdout + imported.stderr)
        assert imported.returncode == 0, run.plan
        (id,) = tomllib.loads(self.keelson.config.read_text("utf-8"))["servers"]
        for command in self.server.operator:
            self.keelson.data(*shlex.split(command.replace("~", str(self.home.path))))
        replies = self._session(self.keelson.spawn(), self.server.calls, run, prefix=f"mcp__{id}__")
        for command in self.server.afterwards:
            self.keelson.data(*shlex.split(command))
        run.record = record(self.server, replies, self.home.files())
        return run

    def _share_downloads(self):
        """npx still installs into this home, where some servers keep data and `import` looks for it."""
        (downloads := CACHE / "published/npm").mkdir(parents=True, exist_ok=True)
        (self.home.path / ".npm").mkdir()
        (self.home.path / ".npm/_cacache").symlink_to(downloads)

    def _start(self):
        runners = {
            "UV_CACHE_DIR": str(CACHE / "published/uv"),
            "UV_TOOL_DIR": str(CACHE / "published/uv-tools"),
            "npm_config_prefer_offline": "true",
            "npm_config_audit": "false",
            "npm_config_update_notifier": "false",
        }
        with self.keelson.stderr.open("ab") as log:
            process = subprocess.Popen(
                [self.entry["command"], *self.entry["args"]],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.keelson.project,
                env=self.keelson.env | runners | self.entry["env"],
            )
        self.keelson.wires.append(Wire(process))
        return self.keelson.wires[-1]

    def _session(self, wire, calls, run, prefix=""):
        """The reply to each call. When this returns, every process has ended and the files are final."""
        step, replies = "start", []

        def answer(request):
            if request["method"] == "roots/list":
                return {"roots": [{"uri": self.keelson.project.as_uri(), "name": "alpha"}]}
            if request["method"] != "elicitation/create":
                return {}
            if "allow" not in request["params"]["requestedSchema"]["properties"]:
                return {"action": "accept", "content": {"name": "Ada"}}
            run.questions.append(f"{step}: {request['params']['message']}")
            return {"action": "accept", "content": {"allow": "always", "write": self.server.also_write}}

        wire.answer = answer
        wire.request("initialize", HELLO | {"capabilities": CAPABILITIES}, INSTALL_S)
        wire.notify("notifications/initialized")
        wire.request("tools/list", timeout=INSTALL_S)
        if self.server.settles and not prefix:
            tool, arguments, shown = filled(self.server.settles, self.places)
            eventually(lambda: shown in wire.call(tool, **arguments), f"{tool} never showed {shown}")
        for number, (tool, arguments, _) in enumerate(filled(calls, self.places), 1):
            step, params = f"call {number}", {"name": prefix + tool, "arguments": arguments}
            reply = wire.reply(wire.send("tools/call", params), INSTALL_S)
            replies.append({key: reply[key] for key in ("result", "error") if key in reply})
        self.keelson.stop()
        self.keelson.close()
        self.keelson.stderr.unlink()  # `close` has printed it.
        return replies

    def _check(self, calls, replies):
        for (tool, _, shown), reply in zip(filled(calls, self.places), replies, strict=True):
            text = json.dumps(reply, ensure_ascii=False)
            assert shown in text, f"run directly, {tool} does not show {shown!r}: {text[:2000]}"
