import asyncio
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from keelson_mcp.guardian import Guardian, Launch, Sandbox
from keelson_mcp.settings.home import Home

DEFAULT = Sandbox()


@dataclass
class Outcome:
    code: int
    out: str
    err: str
    denied: list[str]


class World:
    """A user's home that holds the keelson home and a project."""

    def __init__(self, root):
        self.user = root / "user"
        self.project = self.user / "project"
        self.project.mkdir(parents=True)
        self.home = Home.at(self.user / ".keelson")
        self.private = self.home.server_home("a")
        self.env = {"HOME": str(self.user), "PATH": "/usr/bin:/bin"}
        self.guardian = Guardian(self.home)

    def file(self, name, text="", mode=0o644):
        path = self.user / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        return path

    def launch(self, *argv, sandbox=DEFAULT, cwd=None, env=None, **more):
        return Launch(tuple(map(str, argv)), cwd, env or {}, self.private, sandbox, self.env, **more)

    async def run(self, *argv, guardian=None, **more):
        return await self.finish(await (guardian or self.guardian).spawn(self.launch(*argv, **more)))

    async def python(self, code, **more):
        return await self.run(sys.executable, "-I", "-S", "-c", code, **more)

    async def finish(self, process):
        os.close(process.stdin)
        with open(process.stdout) as out, open(process.stderr) as err:
            texts = await asyncio.gather(asyncio.to_thread(out.read), asyncio.to_thread(err.read))
        code, denials = await process.wait(), process.denials.unclaimed.all(probes=False)
        return Outcome(code, *(text.strip() for text in texts), [denial.what for denial in denials])

    async def line(self, process):
        with open(process.stdout, "rb", buffering=0, closefd=False) as out:
            return (await asyncio.to_thread(out.readline)).decode().strip()

    @staticmethod
    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False


@pytest.fixture
async def world(tmp_path):
    world = World(tmp_path)
    async with world.guardian:
        yield world
