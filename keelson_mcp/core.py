"""The parts that every feature uses: the home, its stores, the sandbox and the executor."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import apsw

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.in_process import InProcess
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.provider import Provider
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib
from keelson_mcp.contract.tool import Call, ResourceProvider, Tool
from keelson_mcp.database.connection import open_database
from keelson_mcp.feature import Features
from keelson_mcp.guardian import Guardian
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.ledger.retention import Retention
from keelson_mcp.projects.names import ProjectNames
from keelson_mcp.projects.trust import Trust
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import Settings
from keelson_mcp.snapshots.keys import Snapshots
from keelson_mcp.system.lazy import Lazy
from keelson_mcp.system.signal import Signal
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.tools.disk_watch import DiskWatch
from keelson_mcp.tools.executor import Executor, new_trace
from keelson_mcp.tools.large_results import LargeResults
from keelson_mcp.tools.policy.approvals import Approvals
from keelson_mcp.tools.policy.caller_limits import CallerLimits
from keelson_mcp.tools.policy.rib_policies import RibPolicies
from keelson_mcp.tools.policy.rules import Rules
from keelson_mcp.tools.redaction.redactor import Redactor
from keelson_mcp.tools.registry import Registry
from keelson_mcp.tools.rib_services import RibHostLink, RibServices, provide_basics
from keelson_mcp.tools.rib_source import RibSource
from keelson_mcp.tools.telemetry.tracer import Telemetry
from keelson_mcp.vault.token import Token
from keelson_mcp.vault.vault import Vault

if TYPE_CHECKING:
    from keelson_mcp.embeddings.embedder import Embedder

logger = logging.getLogger(__name__)


@dataclass
class HttpAddress:
    """Where the host listens. The HTTP server fills this in."""

    url: str | None = None
    error: str | None = None
    """Why there is no URL, unless `[http]` turns it off."""


@dataclass(frozen=True)
class Core:
    home: Home
    env: Mapping[str, str]
    """The host's own environment. Only `serve` and `start` give it one."""
    settings: Settings
    db: apsw.Connection
    ledger: Ledger
    retention: Retention
    large_results: LargeResults
    disks: DiskWatch
    vault: Vault
    token: Token
    project_names: ProjectNames
    trust: Trust
    redactor: Redactor
    guardian: Guardian
    embedder: "Lazy[Embedder]"
    registry: Registry
    rules: Rules
    rib_policies: RibPolicies
    approvals: Approvals
    executor: Executor
    telemetry: Telemetry
    services: RibServices
    snapshots: Snapshots
    extra_providers: Sequence[Provider]
    """The model providers of a program that embeds the host."""
    features: Features = field(default_factory=Features)
    http: HttpAddress = field(default_factory=HttpAddress)
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the operator asks the host to stop."""
    instructions_changed: Signal = field(default_factory=Signal)
    """A feature fires it when no handshake that was saved earlier may be given to a client."""

    def add_rib(self, rib: Rib, stack: AsyncExitStack, resources: ResourceProvider | None = None) -> None:
        """Serve a rib's tools from this process, unconfined, until `stack` is closed."""
        runner = InProcess(rib, RibHostLink(rib.id, self.services))
        stack.push_async_callback(runner.close)
        self.registry.add(RibSource(rib.id, runner, resources))

    async def warm(self, caller: Caller, only: str | None) -> None:
        """Do now what the first calls of an MCP client would otherwise wait for."""
        if self.settings.config.host.warm_servers:
            await self.vault.read_ahead(caller.env)
            for feature in self.features:
                await feature.warm(caller, only)
            await self.executor.warm()

    def start_upkeep(self, stack: AsyncExitStack) -> None:
        """Watch the config and the disks, and prune what has expired, until `stack` is closed."""
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        tasks.start(self.settings.watch())
        tasks.start(self.large_results.expire())
        tasks.start(self.retention.keep())
        tasks.start(self.disks.keep())


async def open_core(
    home: Home, env: Mapping[str, str], providers: Sequence[Provider], stack: AsyncExitStack
) -> Core:
    """Lock the home and open the core's parts. Closing `stack` closes them in reverse order."""
    stack.enter_context(home.locked())
    home.repair_modes()
    settings = Settings(home, env)
    db = stack.enter_context(closing(open_database(home)))
    ledger = stack.enter_context(closing(Ledger(db, home)))
    vault = Vault(home, lambda: settings.config.vault.backend)
    vault.hold_file()
    stack.push_async_callback(vault.close)
    trust = Trust(db, home)
    redactor = Redactor(lambda: vault.held, lambda: settings.config.redact.patterns)
    guardian = await stack.enter_async_context(Guardian(home, guards=lambda: settings.config.guard_projects))
    await guardian.take_over()
    on_demand = await stack.enter_async_context(AsyncExitStack())

    @Lazy
    def embedder() -> "Embedder":
        from keelson_mcp.embeddings.embedder import Embedder

        made = Embedder(home, guardian, lambda: settings.config.search.model)
        on_demand.push_async_callback(made.close)
        return made

    async def execute(call: Call, tool: Tool) -> Json:
        return await executor.call(call, tool)

    registry, rules = Registry(settings), Rules(settings, trust)
    rib_policies = RibPolicies(registry, redactor, execute)
    approvals = stack.enter_context(closing(Approvals(settings, rules, ledger, redactor)))
    guardian.writers.watch()
    disks = DiskWatch(home, guardian.writers, ledger)
    policies = (rules, CallerLimits(registry), rib_policies)
    telemetry = await stack.enter_async_context(Telemetry(settings, vault, redactor, env))
    executor = Executor(registry, ledger, redactor, policies, approvals, vault, disks, telemetry)
    services, snapshots = RibServices(home), Snapshots(registry, executor)
    provide_basics(services, executor, vault)
    snapshots.provide(services)
    stack.push_async_callback(snapshots.close)  # A feature may start a composer while it stops.
    settings.changed.subscribe(lambda: _record_reload(settings, ledger, redactor))

    return Core(
        home=home,
        env=env,
        settings=settings,
        db=db,
        ledger=ledger,
        retention=Retention(ledger, lambda: settings.config.ledger.max_mb),
        large_results=LargeResults(registry),
        disks=disks,
        vault=vault,
        token=Token(home),
        project_names=ProjectNames(db),
        trust=trust,
        redactor=redactor,
        guardian=guardian,
        embedder=embedder,
        registry=registry,
        rules=rules,
        rib_policies=rib_policies,
        approvals=approvals,
        executor=executor,
        telemetry=telemetry,
        services=services,
        snapshots=snapshots,
        extra_providers=providers,
    )


def _record_reload(settings: Settings, ledger: Ledger, redactor: Redactor) -> None:
    error = settings.error
    name = "config.rejected" if error else "config.reloaded"
    payload = redactor.record({"sha256": settings.digest, "error": error and str(error)})
    try:
        ledger.event(name, actor="operator:config", project=None, trace=new_trace(), payload=payload)
    except Refusal as refusal:
        logger.error("A config reload is not in the ledger: %s", refusal)
