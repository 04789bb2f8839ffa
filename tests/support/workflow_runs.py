"""Workflow runs in an embedded host."""

import asyncio
import subprocess
from dataclasses import replace
from itertools import count

import pytest
import yaml

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.host import Host
from tests.support.features import runs_of, workflows_of


class RunHarness:
    """An embedded host, a project, and short ways to run workflows in it."""

    def __init__(self, root, providers=()):
        self.home, self.project = root / "home", root / "project"
        self.project.mkdir()
        self.providers = list(providers)
        (self.home / "workflows").mkdir(parents=True)
        self.host, self._names = None, (f"flow{n}" for n in count())

    async def restart(self):
        await self.stop()
        self.host = await Host(self.home, providers=self.providers).__aenter__()

    async def stop(self):
        if host := self.host:
            self.host = None
            await host.__aexit__()

    def call(self, cwd=None, **caller):
        return Call("test", {}, replace(self.host.caller(cwd or self.project), **caller))

    def git(self, *args, cwd=None):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *map(str, args)]
        return subprocess.run(command, cwd=cwd or self.project, check=True, capture_output=True, text=True)

    def save(self, *nodes, name=None, **keys):
        name = name or next(self._names)
        text = yaml.safe_dump({"name": name, "description": "A test.", "nodes": list(nodes), **keys})
        (self.home / "workflows" / f"{name}.yaml").write_text(text)
        return name

    def start(self, name, call=None, **options):
        call = call or self.call()
        return runs_of(self.host).start(
            workflows_of(self.host).find(name, call.caller.project), call, **options
        )

    async def settled(self, run):
        run = await runs_of(self.host).wait(run.id, 60)
        assert run.status != "running"
        return run

    async def run(self, *nodes, **keys):
        return await self.settled(self.start(self.save(*nodes, **keys)))

    async def answer(self, run, decision="approve", text="", **options):
        person = self.call(kind="operator")
        return await self.settled(runs_of(self.host).respond(run.id, person, decision, text, **options))

    async def resume(self, run):
        return await self.settled(runs_of(self.host).resume(run.id, self.call()))

    def events(self, run, type):
        events = runs_of(self.host).events(run.id, self.call().caller, 0, 100_000)
        return [event for event in events if event.type == type]

    def words(self, name="log"):
        path = self.project / name
        return path.read_text().split() if path.exists() else []


def sh(id, source, *after, **keys):
    return {"id": id, "bash": source, "depends_on": list(after), **keys}


def ask(id, *after, message="Go on?"):
    return {"id": id, "approval": {"message": message}, "depends_on": list(after)}


def statuses(run):
    return {node.id: node.status for node in run.nodes}


def outputs(run):
    return {node.id: node.output for node in run.nodes}


def refusal(function, *args, **options):
    with pytest.raises(Refusal) as caught:
        function(*args, **options)
    return caught.value.code


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)
