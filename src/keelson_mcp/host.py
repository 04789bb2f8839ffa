"""The composition root: the only module that knows every part, and the order in which they start."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from keelson_mcp import doctor, status
from keelson_mcp.chat import acts as chat_acts
from keelson_mcp.clients import import_acts, trials
from keelson_mcp.clients.connect import acts as connect_acts
from keelson_mcp.code import hands
from keelson_mcp.code import tools as code_tools
from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.in_process import InProcess
from keelson_mcp.contract.payload import Json
from keelson_mcp.contract.provider import Effort, Event, Provider, Reply, Request
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib
from keelson_mcp.contract.tasks import Tasks
from keelson_mcp.contract.tool import Call, Policy, Shelf
from keelson_mcp.guardian import Guardian
from keelson_mcp.lookup import tools as lookup_tools
from keelson_mcp.lookup.results import Results
from keelson_mcp.memory import acts as memory_acts
from keelson_mcp.memory import tools as memory_tools
from keelson_mcp.memory.access import Access
from keelson_mcp.providers import acts as provider_acts
from keelson_mcp.providers import asking, usage
from keelson_mcp.retrieval import health as search_health
from keelson_mcp.ribs import acts as rib_acts
from keelson_mcp.ribs.installed import Surroundings
from keelson_mcp.ribs.launches import Launcher
from keelson_mcp.ribs.rack import Ribs
from keelson_mcp.servers import acts as server_acts
from keelson_mcp.servers import grant_acts, update
from keelson_mcp.servers.catalog import Catalogs
from keelson_mcp.servers.fleet import Servers
from keelson_mcp.servers.packages.installs import Installs
from keelson_mcp.servers.permissions import Records
from keelson_mcp.servers.pins import Pins
from keelson_mcp.servers.remote import oauth, oauth_acts
from keelson_mcp.servers.targets import Targets
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import Settings, parse_config, read_text
from keelson_mcp.settings.section import check_id
from keelson_mcp.snapshots.keys import Snapshots
from keelson_mcp.snapshots.shelf import SnapshotShelf
from keelson_mcp.store import acts as ledger_acts
from keelson_mcp.store import audit, backup, project_names, token, trust_acts, vault_acts
from keelson_mcp.store.database import open_database
from keelson_mcp.store.ledger import Ledger
from keelson_mcp.store.projects import find_project
from keelson_mcp.store.retention import Retention
from keelson_mcp.store.trust import Trust
from keelson_mcp.store.vault import Vault
from keelson_mcp.tools.declared import RibSource
from keelson_mcp.tools.definitions import presentable
from keelson_mcp.tools.disk_watch import DiskWatch
from keelson_mcp.tools.executor import Executor, new_trace
from keelson_mcp.tools.policy import acts as approval_acts
from keelson_mcp.tools.policy.approvals import Approvals
from keelson_mcp.tools.policy.judges import RibPolicies
from keelson_mcp.tools.policy.reach import Reach
from keelson_mcp.tools.policy.rules import Rules
from keelson_mcp.tools.redaction import Redactor
from keelson_mcp.tools.registry import Registry
from keelson_mcp.tools.services import Guest, Services, provide_basics
from keelson_mcp.tools.telemetry import Telemetry
from keelson_mcp.viewer import pages, passes
from keelson_mcp.workflows.catalog import Catalog
from keelson_mcp.workflows.surfaces import acts as workflow_acts
from keelson_mcp.workflows.surfaces import pages as run_pages
from keelson_mcp.workflows.surfaces import tools as workflow_tools
from keelson_mcp.workflows.surfaces.desk import Desk
from keelson_mcp.workflows.surfaces.flows import Flows
from keelson_mcp.workflows.surfaces.ribs import RibRuns

if TYPE_CHECKING:
    from keelson_mcp.chat.chats import Chats
    from keelson_mcp.memory.library import Library
    from keelson_mcp.providers.turns import Providers
    from keelson_mcp.retrieval.embedder import Embedder
    from keelson_mcp.retrieval.index import Index
    from keelson_mcp.retrieval.tool_search import ToolSearch
    from keelson_mcp.workflows.engine.runs import Runs
    from keelson_mcp.workflows.site import Sites

Folder = str | os.PathLike[str]
logger = logging.getLogger(__name__)


class Host:
    """The host of one home, with no transport: `async with Host(home) as host`.

    `ribs` run inside this process, unconfined, so they must be trusted. `env` is given by `serve` and
    `start` alone: its `KEELSON_*` variables override the config.
    """

    def __init__(
        self,
        home: Folder,
        *,
        ribs: Iterable[Rib] = (),
        providers: Iterable[Provider] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.home = Home.at(home)
        self.persistent = env is not None
        self.env = dict(env or {})
        """The parts share this one object, which `persist` fills."""
        self.stopping = asyncio.Event()
        self._ribs = list(ribs)
        self._providers = list(providers)
        self._embedders: dict[Path, Caller] = {}
        self._runs: Runs | None = None
        self._chats: Chats | None = None
        self._library: Library | None = None

    def persist(self, env: Mapping[str, str]) -> None:
        """Go on as if begun by `start` in this environment. Sessions go on. Raises `Refusal`."""
        parse_config(read_text(self.home.config), self.home.config, env)
        self.persistent = True
        self.env.update(env)
        self.settings.reload(changed=True)
        self.ribs.narrow()
        for server in self.servers:
            server.doubt_seats_with(self.env)

    @property
    def busy(self) -> bool:
        """Whether work is going on that no caller waits for."""
        return bool((self._runs and self._runs.busy) or (self._chats and self._chats.live))

    @cached_property
    def providers(self) -> "Providers":
        from keelson_mcp.providers.surroundings import Surroundings
        from keelson_mcp.providers.turns import Providers

        around = Surroundings(
            self.settings, self.ledger.db, self.vault, self.guardian, self.redactor, self.ledger
        )
        return Providers(self.registry, self.executor, around, self._providers)

    @cached_property
    def embedder(self) -> "Embedder":
        from keelson_mcp.retrieval.embedder import Embedder

        embedder = Embedder(self.home, self.guardian, lambda: self.settings.config.search.model)
        self._retrieval.push_async_callback(embedder.close)
        return embedder

    @cached_property
    def index(self) -> "Index":
        from keelson_mcp.retrieval.index import Index

        index = Index(self.ledger.db, self.embedder)
        self._retrieval.push_async_callback(index.close)
        return index

    @cached_property
    def tool_search(self) -> "ToolSearch":
        from keelson_mcp.retrieval.tool_search import ToolSearch

        search = ToolSearch(self.ledger.db, self.embedder)
        self._retrieval.push_async_callback(search.close)
        return search

    @property
    def library(self) -> "Library":
        """Memory's store, with the operator's powers. `memory` is the way that meets the policies."""
        if self._library is None:
            from keelson_mcp.memory.erasure import Eraser
            from keelson_mcp.memory.library import Library

            erasers: dict[str, Eraser] = {
                "runs": lambda passage, traces: self.runs.erase(passage, traces),
                "turns": lambda passage, _: self.chats.store.erase(passage),
            }
            self._library = Library(self.ledger, self.index, self.redactor, Results(self.home), erasers)
        return self._library

    @cached_property
    def sites(self) -> "Sites":
        from keelson_mcp.workflows.site import Sites

        return Sites(self.home, self.settings, self.guardian, self.vault, self.redactor, self.ledger.db)

    @property
    def runs(self) -> "Runs":
        """The workflow engine. Like what it is built on, it is loaded on first use."""
        if self._runs is None:
            from keelson_mcp.workflows.engine.runs import Runs
            from keelson_mcp.workflows.nodes import Nodes

            nodes = Nodes(self.providers, self.executor, self.registry, self.memory)
            self._runs = Runs(self.workflows, self.ledger, self.executor, self.registry, nodes, self.sites)
            for listener in self._desk.listeners:
                self._runs.subscribe(listener)
        return self._runs

    @property
    def chats(self) -> "Chats":
        if self._chats is None:
            from keelson_mcp.chat.chats import Chats
            from keelson_mcp.chat.store import Conversations

            store = Conversations(self.ledger, self.redactor)
            self._chats = Chats(store, self.providers, self.registry, self.guardian, self.memory)
        return self._chats

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as parts:
            await self._boot(parts)
            self._parts = parts.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._parts.aclose()

    async def _boot(self, parts: contextlib.AsyncExitStack) -> None:
        """Each step builds on those before it, and its parts close before theirs."""
        await self._open_home(parts)
        await self._build_call_path(parts)
        self._add_ribs_and_servers(parts)
        await self._add_features(parts)
        self._add_host_rib(parts)
        parts.push_async_callback(self.snapshots.close)  # Before the ribs, so that no cadence wakes one.
        parts.push_async_callback(self._stop_runs)
        parts.push_async_callback(self._stop_chats)
        self._start_upkeep(parts)

    async def _open_home(self, parts: contextlib.AsyncExitStack) -> None:
        parts.enter_context(self.home.locked())
        self.home.repair_modes()
        settings = self.settings = Settings(self.home, self.env)
        database = parts.enter_context(contextlib.closing(open_database(self.home)))
        self.ledger = parts.enter_context(contextlib.closing(Ledger(database, self.home)))
        self._retention = Retention(self.ledger, lambda: settings.config.ledger.max_mb)
        self._results = Results(self.home)
        self.vault = Vault(self.home, lambda: settings.config.vault.backend)
        self.vault.hold_file()
        parts.push_async_callback(self.vault.close)
        self.token = token.Token(self.home)
        self.projects = project_names.ProjectNames(database)
        self.trust = Trust(database, self.home)
        self.redactor = Redactor(lambda: self.vault.held, lambda: settings.config.redact.patterns)
        self.guardian = await parts.enter_async_context(
            Guardian(self.home, guards=lambda: settings.config.guard_projects)
        )
        await self.guardian.take_over()
        self._retrieval = await parts.enter_async_context(contextlib.AsyncExitStack())
        self._disks = DiskWatch(self.home, self.guardian.writers, self.ledger)

    async def _build_call_path(self, parts: contextlib.AsyncExitStack) -> None:
        """What every call passes through, and the services that a rib may use during one."""
        settings = self.settings
        self.registry = Registry(settings)
        judges = RibPolicies(self.registry, self.redactor, lambda call, hook: self.executor.call(call, hook))
        rules = self._rules = Rules(settings, self.trust)
        self.approvals = Approvals(settings, rules, self.ledger, self.redactor)
        parts.callback(self.approvals.close)
        self._policies: list[Policy] = [rules, Reach(self.registry), judges]
        self.executor: Executor = Executor(
            self.registry, self.ledger, self.redactor, self._policies, self.approvals, self.vault, self._disks
        )
        self._telemetry = Telemetry(settings, self.vault, self.executor, self.env)
        await parts.enter_async_context(self._telemetry)
        self.services = Services(self.home)
        provide_basics(self.services, self.executor, self.vault)
        asking.provide(self.services, self.registry, self.executor, lambda: self.providers)
        self.snapshots = Snapshots(self.registry, self.executor)
        self.snapshots.provide(self.services)

    def _add_ribs_and_servers(self, parts: contextlib.AsyncExitStack) -> None:
        settings, database = self.settings, self.ledger.db
        for rib in self._ribs:
            self._embed(_checked(rib), parts)
        launcher = Launcher(settings, self.guardian)
        self.ribs = Ribs(Surroundings(launcher, self.registry, self.services, self.redactor, self.env))
        self._policies.append(self.ribs)
        installs = Installs(database, self.home)
        parts.push_async_callback(installs.close)
        records = Records(settings, self.ledger, self.redactor)
        self._targets = Targets(
            settings, self.guardian, self.vault, self.redactor, installs, Pins(database), self.trust, records
        )
        self.servers = Servers(self.registry, self._targets, Catalogs(database), self.trust)
        parts.push_async_callback(oauth.refreshes(self.vault).close)
        parts.push_async_callback(self.servers.close)
        parts.push_async_callback(self.ribs.close)

    async def _add_features(self, parts: contextlib.AsyncExitStack) -> None:
        """The tools of memory, workflows and code."""
        self.memory = Access(self.executor, lambda: self.library, self.caller)
        self._embed(memory_tools.rib(lambda: self.library), parts)
        self.workflows = Catalog(self.home, self.trust, self._rib_workflows)
        desk = self._desk = Desk(
            self.workflows, self.registry, self.executor, lambda: self.runs, lambda: self.status.url
        )
        self.registry.add(workflow_tools.source(desk, self.services))
        self.registry.add(parts.enter_context(contextlib.closing(Flows(desk))))
        parts.push_async_callback(RibRuns(desk, self.snapshots, self.services).close)
        closing = await parts.enter_async_context(contextlib.AsyncExitStack())
        around = code_tools.Surroundings(
            self.home, self.settings, self.guardian, self.registry, self.executor, self._rules, closing
        )
        await hands.recover(around)
        code_tools.declare(code := Rib("code", title="Code"), around)
        self._embed(code, parts)

    def _add_host_rib(self, parts: contextlib.AsyncExitStack) -> None:
        """The host's own tools and pages, and the acts behind the CLI."""
        rib = Rib("host", title="Host")
        self._declare_health(rib)
        self._declare_servers(rib)
        self._declare_store(rib)
        self._declare_features(rib)
        self._embed(rib, parts, SnapshotShelf(self.snapshots, self.redactor, self.approvals))

    def _declare_health(self, rib: Rib) -> None:
        settings, finding = self.settings, doctor.Finding
        self.status = status.Status(
            settings, self.guardian, self.servers, self._telemetry, self.trust, self.ribs, self._retention
        )
        status.declare(rib, self.status, self.stopping)
        self.doctor = doctor.Doctor(self.status, self.vault, self.ledger, self.executor)
        self.doctor.add("workflows", partial(workflow_acts.examine, self._desk, finding))
        self.doctor.add(
            "providers", partial(provider_acts.examine, settings, lambda: self.providers, finding)
        )
        self.doctor.add("search", partial(search_health.examine, lambda: self.embedder, finding))
        doctor.declare(rib, self.doctor)
        pages.declare(rib, self.status.report, self.registry, self.executor, self.ledger)
        self.passes = passes.Passes(self.registry.release)
        passes.declare(rib, self.passes, self.status)

    def _declare_servers(self, rib: Rib) -> None:
        settings, servers, targets = self.settings, self.servers, self._targets
        server_acts.declare(rib, settings, self.vault, servers, self.guardian.writers, self.ribs.supervised)
        rib_acts.declare(rib, self.ribs, self.registry, self.vault)
        update.declare(rib, targets, servers)
        import_acts.declare(rib, settings, self.vault, servers)
        trials.declare(rib, servers, self.home)
        grant_acts.declare(rib, targets, servers)
        connect_acts.declare(rib, settings, self.vault, self.token, servers, self.registry.changed, self.env)
        oauth_acts.declare(rib, targets, servers)

    def _declare_store(self, rib: Rib) -> None:
        ledger_acts.declare(rib, self.ledger)
        vault_acts.declare(rib, self.vault)
        trust_acts.declare(rib, self.trust, self.settings)
        token.declare(rib, self.token)
        project_names.declare(rib, self.projects)
        backup.declare(rib, self.home)

    def _declare_features(self, rib: Rib) -> None:
        run_pages.declare(rib, self._desk)
        workflow_acts.declare(rib, self._desk)
        approval_acts.declare(rib, self.approvals)
        chat_acts.declare(rib, lambda: self.chats, lambda: self._chats.changes if self._chats else 0)
        memory_acts.declare(
            rib,
            lambda: self.library,
            lambda: self._library.changes if self._library else 0,
            lambda: self.embedder,
            lambda: self.index,
        )
        usage.declare(rib, self.ledger.path, self.registry)
        provider_acts.declare(rib, self.settings, self.vault, lambda: self.providers)
        lookup_tools.declare(
            rib, self.registry, self.ledger, self.executor.redactor, self._results, lambda: self.tool_search
        )

    def _start_upkeep(self, parts: contextlib.AsyncExitStack) -> None:
        tasks = Tasks()
        parts.push_async_callback(tasks.close)
        tasks.start(self.settings.watch())
        tasks.start(self._results.expire())
        tasks.start(self._retention.keep())
        tasks.start(self._disks.keep())
        self.settings.changed.subscribe(self._record_reload)

    def _embed(self, rib: Rib, parts: contextlib.AsyncExitStack, shelf: Shelf | None = None) -> None:
        runner = InProcess(rib, Guest(rib.id, self.services))
        parts.push_async_callback(runner.close)
        self.registry.add(RibSource(rib.id, runner, shelf))

    def _rib_workflows(self) -> dict[str, dict[str, str]]:
        return {id: rib.manifest.workflows for id, rib in self.registry.ribs().items()}

    async def _stop_runs(self) -> None:
        if self._runs is not None:
            await self._runs.close()

    async def _stop_chats(self) -> None:
        if self._chats is not None:
            await self._chats.close()

    def _record_reload(self) -> None:
        error = self.settings.error
        payload = {"sha256": self.settings.digest, "error": error and str(error)}
        name = "config.rejected" if error else "config.reloaded"
        try:
            self.ledger.event(
                name,
                actor="operator:config",
                project=None,
                trace=new_trace(),
                payload=self.redactor.record(payload),
            )
        except Refusal as refusal:
            logger.error("A config reload is not in the ledger: %s", refusal)

    def caller(self, cwd: Folder | None = None) -> Caller:
        """The embedding program, working in `cwd`. It keeps its server processes until the host closes."""
        project = find_project(Path(cwd or os.getcwd()).resolve())
        if project.checkout not in self._embedders:
            self._embedders[project.checkout] = Caller("embedder", "python", project, os.environ)
        return self._embedders[project.checkout]

    async def tools(self, *, cwd: Folder | None = None) -> list[Json]:
        """The MCP definition of every tool."""
        caller = self.caller(cwd)
        await self.registry.explore(caller)
        return [
            presentable(tool.spec.definition) | {"name": tool.spec.name}
            for tool in self.registry.tools(caller)
        ]

    async def call(self, name: str, arguments: Json | None = None, *, cwd: Folder | None = None) -> Json:
        """Call a tool as an agent would. Returns the MCP result, or raises `Refusal`."""
        return await self.executor.call(Call(name, arguments or {}, self.caller(cwd)))

    async def turn(
        self,
        prompt: str,
        *,
        provider: str | None = None,
        model: str | None = None,
        system: str | None = None,
        effort: Effort | None = None,
        tools: str | Iterable[str] = (),
        session: str | None = None,
        cwd: Folder | None = None,
        on_event: Callable[[Event], None] | None = None,
    ) -> Reply:
        """Ask a model, which may call the tools that `tools` names or matches. Raises `Refusal`."""
        request = Request(
            prompt,
            Call(asking.TURN, {}, self.caller(cwd)),
            provider=provider,
            model=model,
            system=system,
            effort=effort,
            session=session,
            allowed_tools=[tools] if isinstance(tools, str) else list(tools),
            labels={"source": "embedder"},
        )
        return await asking.ask(self.executor, self.providers, request, on_event)

    async def verify_ledger(self) -> Json:
        """Check the whole ledger. Returns a summary, or raises `Refusal` naming the first damaged rows."""
        return await audit.verify(self.ledger)


def _checked(rib: Rib) -> Rib:
    try:
        check_id(rib.id)
    except ValueError as error:
        raise Refusal("bad_rib", f"A rib cannot be used: {error}.") from None
    rib.manifest().check()
    return rib
