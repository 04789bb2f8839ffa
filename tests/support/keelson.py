"""The installed product in a scratch folder, driven as its users drive it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import tomlkit

from keelson_mcp.guardian import Launch
from keelson_mcp.guardian.environment import inherited, registry_settings
from tests.support.waiting import eventually, is_running
from tests.support.wire import Wire

PROGRAM = str(Path(sys.executable).with_name("keelson-mcp"))
FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


def child(script, *args, **settings):
    """A server entry that runs a Python script from `tests/fixtures`, or from an absolute path."""
    path = FIXTURES / script
    entry = {"command": sys.executable, "args": ["-B", str(path), *args], **settings}
    if (sandbox := entry.get("sandbox", {})) is not False:
        entry["sandbox"] = sandbox | {"read": [str(path.parent), *sandbox.get("read", [])]}
    return entry


def faulty(tag, *faults, **settings):
    """An entry for `fault_server.py`, whose docstring lists the faults."""
    return child("fault_server.py", tag, *faults, **settings)


class Keelson:
    """A user's home, a keelson home and a project, side by side. Nothing runs until it is asked for."""

    def __init__(self, root):
        self.root = root.resolve()
        self.user_home = self.root / "user"
        self.home = self.root / "keelson"
        self.project = self.root / "project"
        for folder in (self.user_home, self.home, self.project):
            folder.mkdir(mode=0o700)
        self.config = self.home / "config.toml"
        self.stderr = self.root / "stderr.log"
        self.program = PROGRAM
        # Built from nothing: no key of the developer's gets in, and Python caches its bytecode.
        self.env = {
            "PATH": os.pathsep.join([str(Path(PROGRAM).parent), os.environ["PATH"]]),
            "HOME": str(self.user_home),
            "KEELSON_HOME": str(self.home),
            "LANG": "C.UTF-8",
            "HF_HUB_OFFLINE": "1",
            "XDG_RUNTIME_DIR": str(self.root / "no-runtime"),  # So no test finds a real keyring.
        }
        self.wires = []
        self.configure()

    def configure(self, servers=None, **tables):
        """Replace the whole config. Keywords are its other top-level keys and tables."""
        tables["http"] = {"port": 0} | tables.get("http", {})
        tables["host"] = {"warm_servers": 0} | tables.get("host", {})  # So only calls start servers.
        tables.setdefault("search", {"model": False})  # Or see `tests.support.embedding`.
        self.write_config(tomlkit.dumps(tables | ({"servers": servers} if servers else {})))
        return self

    def with_registries(self):
        """Give it this machine's way to the package registries: their addresses, proxies and CAs."""
        settings = registry_settings(Launch((), None, {}, self.home, None, os.environ)) | inherited(
            os.environ
        )
        self.env |= {name: text for name, text in settings.items() if not name.startswith(("GIT_", "EMAIL"))}
        return self

    def user_file(self, name, text="old"):
        path = self.user_home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def write_config(self, text):
        """Save it in one step, so that a running host never reads half."""
        draft = self.root / "config.draft"
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.config)

    def spawn(self, *args, cwd=None, **env):
        """Start `keelson-mcp stdio ARGS`, and say nothing to it yet."""
        with self.stderr.open("ab") as log:
            process = subprocess.Popen(
                [self.program, "stdio", *args],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=cwd or self.project,
                env=self.env | env,
            )
        self.wires.append(Wire(process))
        return self.wires[-1]

    def connect(self, *args, cwd=None, stateless=False, **env):
        """A client that has opened, in the handshake protocol unless it is `stateless`."""
        wire = self.spawn(*args, cwd=cwd, **env)
        return wire.discover() if stateless else wire.initialize()

    def run(self, *args, input="", cwd=None, **env):
        """Run a command as a person would, and return the completed process."""
        return subprocess.run(
            [self.program, *map(str, args)],
            input=input,
            capture_output=True,
            encoding="utf-8",
            cwd=cwd or self.project,
            env=self.env | env,
            timeout=90,
        )

    def cli(self, *args, **options):
        """The same with `--json`."""
        return self.run("--json", *args, **options)

    def data(self, *args, **options):
        """The `data` of a command that must succeed."""
        done = self.cli(*args, **options)
        assert done.returncode == 0, f"{args} exited {done.returncode}: {done.stdout}{done.stderr}"
        return json.loads(done.stdout)["data"]

    def pid(self):
        """The running host's."""
        return self.data("status")["pid"]

    def stop(self):
        """Hang up every client, then stop the host."""
        while self.wires:
            self.wires.pop().close()
        if (self.home / "host.lock").exists():
            self.cli("stop")

    def close(self):
        """Leave no process behind, and spend no time on goodbyes."""
        try:
            while self.wires:
                self.wires.pop().close()
        finally:
            eventually(lambda: not self._kill_strays(), "a process of this test cannot be ended")
            if self.stderr.exists():
                print(self.stderr.read_text(errors="replace"), end="", file=sys.stderr)

    def _kill_strays(self):
        """What this object started, at any remove, has its own scratch folder in its environment."""
        mark, strays = os.fsencode(f"HOME={self.root}/"), []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (process / "environ").read_bytes() and is_running(process.name):
                    os.kill(int(process.name), signal.SIGKILL)
                    strays.append(process.name)
        return strays
