"""One installed rib as a `Runner`. It picks the process for each caller, and reports the rib's status."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import asdict, replace

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.manifest import Manifest
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call, Tool
from keelson_mcp.core import Core
from keelson_mcp.features.ribs.launcher import PYTHON, child_target, sandbox_of, wants_project
from keelson_mcp.features.ribs.process import RibProcess, as_rib, reworded
from keelson_mcp.features.ribs.record import RibRecord
from keelson_mcp.features.servers.health import Health
from keelson_mcp.features.servers.log import ServerLog
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.tools.rib_services import RibHostLink
from keelson_mcp.tools.rib_source import RibSource


class InstalledRib:
    def __init__(self, record: RibRecord, core: Core, tasks: Tasks) -> None:
        id = self.id = record.manifest.id
        self.record = record
        self.source = RibSource(id, self, version=record.folder)
        self.log = ServerLog(core.home.server_log(id), core.redactor)
        self._data = core.home.rib_data(id)
        self.release = self._data.with_name(record.folder)
        self._core, self._tasks = core, tasks
        self._health = Health()
        self._own_caller = Caller("rib", id, None, core.env)
        self._processes: dict[Project | None, RibProcess] = {}
        self._stopping: set[asyncio.Task[None]] = set()
        """Processes that are stopping. Calls wait for them, so `start` finds what a `stop` hook saved."""
        self._retired = False

    @property
    def manifest(self) -> Manifest:
        return self.record.manifest

    async def invoke(self, name: str, call: Call, *, hook: bool) -> Json:
        seconds = (self.manifest.hooks if hook else self.manifest.tools)[name].bounds.seconds
        is_own = call.caller.kind == "rib" and call.caller.name == self.id  # Its `stop` hook may call.
        while self._stopping and not is_own:
            await asyncio.wait(self._stopping)
        return await self._process(call.caller).invoke(name, call, hook, seconds)

    def _process(self, caller: Caller) -> RibProcess:
        if self._retired:
            raise Refusal("rib_changed", f"The rib {self.id} was updated or removed just now.", "Call again.")
        needs = self.manifest.needs
        project = caller.project if wants_project(needs) else None
        if (process := self._processes.get(project)) and process.instance.active:
            return process
        sandbox = sandbox_of(self.id, needs, replace(caller, project=project), self._data)
        target = child_target(self._core, self.id, self.release, self._data, sandbox, caller, self.log)
        if process is None:
            host = RibHostLink(self.id, self._core.services)
            process = RibProcess(target, host, self._own_caller, self._health, self._tasks)
            self._processes[project] = process
            if project:
                self._tasks.start(self._expire(project, process))
        process.instance.target = target
        return process

    async def _expire(self, project: Project, process: RibProcess) -> None:
        """Stop a project's process once it is idle, so that short-lived checkouts leave none behind."""
        seconds = self._core.settings.config.host.idle_minutes * 60
        while process.busy or time.monotonic() < process.used + seconds:
            await asyncio.sleep(max(process.used + seconds - time.monotonic(), 1))
        if self._processes.get(project) is process:
            self._begin_stop(self._processes.pop(project))

    def _begin_stop(self, process: RibProcess) -> None:
        self._stopping.add(task := self._tasks.start(process.stop()))
        task.add_done_callback(self._stopping.discard)

    def hand_over(self, successor: "InstalledRib") -> None:
        """Refuse further calls, and hold the successor's calls until the idle processes have stopped."""
        self._retired = True
        for project in [project for project, process in self._processes.items() if not process.busy]:
            self._begin_stop(self._processes.pop(project))
        for task in self._stopping:
            successor._stopping.add(task)
            task.add_done_callback(successor._stopping.discard)

    async def start(self, caller: Caller) -> None:
        """Start the caller's process and import the rib. Its `start` hook runs at the first call."""
        with as_rib():
            await self._process(caller).instance.start(prefer_stateless=False)

    async def restart(self, caller: Caller) -> Mapping[str, Tool]:
        await self.stop()
        self._health.reset()
        await self.start(caller)
        return {name: t for name, t in self.source.listing(caller).tools.items() if not t.spec.operator_only}

    async def stop(self) -> None:
        for process in self._processes.values():
            self._begin_stop(process)
        if self._stopping:
            await asyncio.wait(self._stopping)
        self._core.registry.release(self._own_caller)

    async def retire(self, *, drain: bool) -> None:
        """Refuse further calls and stop. With `drain`, the calls in flight finish first."""
        self._retired = True
        if drain:
            await asyncio.gather(*(process.drain() for process in self._processes.values()))
        await self.stop()

    def describe(self, caller: Caller | None) -> Json:
        """A client is not shown the processes of other checkouts."""
        sees_all = caller is None or caller.is_operator
        own = (None, caller and caller.project)
        instances = [p.instance for project, p in self._processes.items() if sees_all or project in own]
        processes = [instance.client.connection.describe() for instance in instances if instance.client]
        states = {"running": processes, "starting": any(i.active for i in instances), "failed": self._error()}
        state = next((state for state, holds in states.items() if holds), "idle")
        return summary(self.record) | {"state": state, "error": self._error(), "processes": processes}

    def _error(self) -> str | None:
        if self._health.error is None:
            return None
        text = self._core.redactor.records.apply(str(reworded(self._health.error)))
        if self.record.python != PYTHON:
            built = f"It was built for Python {self.record.python}, and the host now runs {PYTHON}"
            return f"{text}\n{built}: run `keelson-mcp rib update {self.id}`."
        return text


def summary(record: RibRecord) -> Json:
    manifest = record.manifest
    return {
        "id": manifest.id,
        "title": manifest.title,
        "package": record.package,
        "version": record.version,
        "commit": record.commit,
        "source": record.source,
        "needs": asdict(manifest.needs),
        "judges": sorted({pattern for patterns in manifest.policies.values() for pattern in patterns}),
        "tools": sum(not tool.operator_only for tool in manifest.tools.values()),
    }
