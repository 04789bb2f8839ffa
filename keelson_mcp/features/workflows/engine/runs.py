"""Starts, finds, answers, resumes and cancels the runs of a host.

The store is the source of truth. A run is in memory only while it is active, so a paused run costs nothing
and is the same after a restart. The exception is the last few that paused in a fan-out.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.features.memory.text_copies import Passage
from keelson_mcp.features.workflows.catalog import WorkflowCatalog, WorkflowEntry
from keelson_mcp.features.workflows.engine import approvers, erasure
from keelson_mcp.features.workflows.engine.journal import RunJournal
from keelson_mcp.features.workflows.engine.locks import check_lock, lock_mode
from keelson_mcp.features.workflows.engine.logs import RunLogs, StoredLog
from keelson_mcp.features.workflows.engine.recovery import recover
from keelson_mcp.features.workflows.engine.resume import apply_resume, plan_resume
from keelson_mcp.features.workflows.engine.run import ActiveRun
from keelson_mcp.features.workflows.engine.store import EngineState, Origin, RunRecord, RunStore
from keelson_mcp.features.workflows.engine.views import (
    Event,
    ItemView,
    NodeView,
    RunFilter,
    RunView,
    describe_failures,
)
from keelson_mcp.features.workflows.format.conversion import as_text
from keelson_mcp.features.workflows.node_context import Decision
from keelson_mcp.features.workflows.nodes.models import preflight
from keelson_mcp.features.workflows.run_owner import RunOwner
from keelson_mcp.features.workflows.workspace.factory import WorkspaceFactory
from keelson_mcp.features.workflows.workspace.folders import Folders
from keelson_mcp.features.workflows.workspace.leases import Leases
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.tools.executor import new_trace

MAX_KEPT = 4
"""How many paused runs stay loaded, so that each answer to a fan-out need not read all its items."""
Listener = Callable[[Event], object]
logger = logging.getLogger(__name__)


class Runs:
    def __init__(self, core: Core, catalog: WorkflowCatalog, listeners: Sequence[Listener]) -> None:
        self._core, self._catalog, self._listeners = core, catalog, list(listeners)
        self._store = RunStore(core.db)
        self._workspaces, self.leases = WorkspaceFactory(core), Leases(core)
        self._new_run = partial(ActiveRun, core, self.leases, self._cancel_children)
        self._tasks = Tasks()
        self._active: dict[str, tuple[ActiveRun, asyncio.Task[None]]] = {}
        self._envs: dict[str, Mapping[str, str]] = {}
        """The environments of paused runs. They contain secrets, so they are never stored."""
        self._kept: dict[str, ActiveRun] = {}
        self._needs_recovery, self._closing = True, False

    @property
    def busy(self) -> bool:
        return bool(self._active)

    @property
    def any_unfinished(self) -> bool:
        return self._store.any_unfinished()

    async def close(self) -> None:
        """Stop the nodes that are running. The next host finds their runs interrupted."""
        self._closing = True
        await self._tasks.close()

    @contextmanager
    def subscribed(self, listener: Listener) -> Iterator[None]:
        """Call `listener` with every committed event of every run."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def start(
        self,
        entry: WorkflowEntry,
        call: Call,
        *,
        arguments: str = "",
        inputs: Mapping[str, Any] | None = None,
        provider: str | None = None,
    ) -> RunView:
        """Store a run and start it. It outlives `call`, and its nodes are recorded under that call."""
        caller, project = call.caller, call.caller.project
        workflow, warnings = self._catalog.with_files(entry, project)
        bound = workflow.bind({**(inputs or {}), **({"ARGUMENTS": arguments} if arguments else {})})
        bound["ARGUMENTS"] = as_text(bound.pop("ARGUMENTS", None) or "")
        preflight(self._core, workflow, provider)
        id = secrets.token_hex(8)
        parent = caller.session_key if isinstance(caller.session_key, RunOwner) else None
        view = RunView(
            id,
            workflow.name,
            "running",
            project=caller.project_id,
            checkout=str(project.checkout) if project else None,
            actor=caller.actor,
            trace=call.trace or new_trace(),
            started=time.time(),
            parent=parent.run if parent else None,
            nodes=tuple(NodeView(node.id, node.kind, node.depends_on) for node in workflow.nodes),
        )
        state = EngineState(parent.root if parent else id, lock_mode(workflow), callers=caller.chain)
        state.agent, state.profile = caller.agent, caller.profile
        self._recover()
        check_lock(view, state, self._store.unfinished())
        git_dirs = [str(path) for path in project.git_dirs] if project else []
        intent = call.intent or call.parent
        given = [name for name, value in (inputs or {}).items() if value is not None]
        files = dict(workflow.files)
        origin = Origin(entry.text, files, provider, git_dirs, intent, call.depth, entry.path, given)
        with self._store.commit():
            journal = self._journal(self._store.add(view, state, origin))
            journal.bind(bound)
        self._launch(self._new_run(journal, workflow, origin, caller.env))
        journal.begin(caller.actor, resumed=False)
        for problem in warnings:
            journal.report(None, "warning", str(problem))
        return self._view(journal.record)

    def rerun(self, id: str, call: Call, changes: Mapping[str, Any]) -> RunView:
        """Start a new run of today's file, with an earlier run's project, provider and inputs."""
        record = self._find(id, call.caller)
        origin = self._store.origin(record.key)
        caller = replace(call.caller, project=record.project(origin))
        entry = self._catalog.find(record.view.workflow, caller.project)
        inputs = self._journal(record).original_inputs(caller.env.values()) | dict(changes)
        arguments = inputs.pop("ARGUMENTS")
        call = replace(call, caller=caller)
        return self.start(entry, call, arguments=arguments, inputs=inputs, provider=origin.provider)

    def get(self, id: str, caller: Caller, item: str = "") -> RunView:
        """Find a run by its id, or by a unique prefix of it. If `item` is an item's id, it is listed."""
        return self._view(self._find(id, caller), item)

    def result_for(self, run: RunView, caller: Caller) -> RunView:
        """Return a run that `caller` waited for. A node of another run gets the values unmasked."""
        if caller.kind == "workflow" and run.status == "succeeded":
            return self._journal(self._find(run.id)).unmasked()
        return run

    def list(self, caller: Caller, *, limit: int = 50, everywhere: bool = False) -> Sequence[RunView]:
        """The project's latest and unfinished runs, without nodes. `everywhere` is for the operator."""
        self._recover()
        everywhere = caller.is_operator and (everywhere or caller.project is None)
        return [
            record.view for record in self._store.latest(caller.project_id, everywhere, limit, caller.profile)
        ]

    def search(self, wanted: RunFilter, offset: int, limit: int) -> tuple[Sequence[RunView], int]:
        """A page of all projects' runs, so only for the operator, and how many match in all."""
        self._recover()
        records, total = self._store.search(wanted, offset, limit)
        return [record.view for record in records], total

    def children(self, run: RunView) -> Sequence[RunView]:
        """The runs that were started by the nodes of one that `get` gave, newest first."""
        return [record.view for record in self._store.children(self._find(run.id))]

    def items(self, run: RunView, node: str, offset: int, limit: int) -> Sequence[ItemView]:
        """A page of a node's items, in a run that `get` gave."""
        return self._store.items.page(self._find(run.id).key, node, offset, limit)

    def events(self, id: str, caller: Caller, after: int = 0, limit: int = 200) -> Sequence[Event]:
        return self._store.events(self._find(id, caller), after, max(limit, 0))

    def logs(self, run: RunView, node: str = "") -> Sequence[StoredLog]:
        """The logs of a run that `get` gave: all, or those of a node, or of one item as `node[index]`."""
        if active := self._active.get(run.id):
            stored = active[0].logs.stored()
        else:
            stored = RunLogs(Folders.of(self._core.home, run.id).logs, self._core.redactor).stored()
        found = [log for log in stored if node in ("", log.key.node, str(log.key))]
        if node and not found and node not in (ids := [each.id for each in run.nodes]):
            raise Refusal("unknown_node", f"The run {run.id} has no node {node[:100]!r}.", nearest(node, ids))
        return found

    async def wait(
        self, id: str, timeout: float | None, on_event: Listener | None = None, *, after: int | None = None
    ) -> RunView:
        """Wait until the run ends or pauses, or `timeout` seconds pass. `id` must be a full id.

        `on_event` gets the events that follow the number `after`, or by default only new events.
        """
        if on_event and after is not None:
            for event in self._store.events(self._find(id), after, -1):
                on_event(event)
        with self.subscribed(lambda e: on_event and e.run == id and on_event(e)), suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while id in self._active:
                    await asyncio.wait([self._active[id][1]])
        return self._view(self._find(id))

    def respond(
        self,
        id: str,
        call: Call,
        decision: Decision,
        text: str = "",
        node: str | None = None,
        pause_id: str | None = None,
        answered_by: str | None = None,
    ) -> RunView:
        """Answer a pause. `answered_by` names the human, if the caller only relays what they details."""
        record = self._find(id, call.caller)
        if isinstance(owner := call.caller.session_key, RunOwner) and owner.root == record.state.root:
            raise Refusal("denied", "A run cannot answer its own approvals.", "Leave that to the user.")
        active = self._active.get(record.view.id)
        if active and active[0].halting:
            raise Refusal("not_paused", f"The run {record.view.id} is ending, and waits for no answer.")
        pause = approvers.choose_pause(record.view, node, pause_id)
        if not (answered_by or self._may_answer(call.caller, record)):
            raise approvers.needs_person(record.view, pause)
        run = active[0] if active else self._load_run(record, call.caller.env)
        by = answered_by or call.caller.actor
        details = {"node": pause.node, "decision": decision, "text": text, "through": call.caller.actor}
        self._record_event("workflow.answered", record, by, details)
        try:
            run.answer(pause, decision, text, by)
        except Refusal as refusal:
            run.halt(refusal)
            raise
        if not active:
            self._launch(run)
        return self._view(run.journal.record)

    def resume(self, id: str, call: Call) -> RunView:
        """Continue a failed or cancelled run in the same folders, with its files as they are now."""
        record = self._find(id, call.caller)
        view = record.view
        if not view.resumable:
            remedy = f"Answer it with `keelson-mcp workflow respond {view.id}`." if view.pauses else ""
            message = f"The run {view.id} is {view.status}; only a failed or cancelled run can be resumed."
            raise Refusal("not_resumable", message, remedy)
        journal, origin = self._journal(record), self._store.origin(record.key)
        plan = plan_resume(self._core, self._catalog, journal, origin, call.caller.env)
        check_lock(view, replace(record.state, lock=lock_mode(plan.workflow)), self._store.unfinished())
        events = self._store.events(record, 0, -1)
        if not self._may_answer(call.caller, record):
            approvers.check_resume(view, plan.reuse, events)
        details = {"edited": sorted(plan.reuse.edited)} if plan.edited else {}
        self._record_event("workflow.resumed", record, call.caller.actor, details)
        before = record.state.callers or [view.actor]
        record.state.callers = [*(actor for actor in call.caller.chain if actor not in before), *before]
        record.state.agent = call.caller.agent or record.state.agent
        apply_resume(journal, plan, events, call.caller.actor)
        self._launch(self._new_run(journal, plan.workflow, plan.origin, call.caller.env, resumed=True))
        return self._view(record)

    async def cancel(self, id: str, call: Call) -> RunView:
        """Cancel a run and its child runs. On return their processes are gone and their locks are free."""
        record = self._find(id, call.caller)
        view = record.view
        if view.over and view.status != "cancelled":
            raise Refusal("run_over", f"The run {view.id} has already {view.status}.")
        if not view.over:
            self._record_event("workflow.cancelled", record, call.caller.actor, {})
            self._halt(record, f"It was cancelled by {call.caller.actor}.", call.caller.env)
        return await self.wait(view.id, None)

    async def abandon(self, id: str, caller: Caller) -> None:
        """Cancel a run because its caller stopped waiting. Does nothing while the host is stopping."""
        if not self._closing and not (record := self._find(id)).view.over:
            self._record_event("workflow.cancelled", record, caller.actor, {})
            self._halt(record, f"It was cancelled, as {caller.actor} stopped waiting for it.", caller.env)
            await self.wait(id, None)

    async def erase(self, passage: Passage, traces: Collection[str]) -> int:
        self._recover()
        return await erasure.erase(
            self._core, passage, traces, self._active, lambda id: self._kept.pop(id, None)
        )

    def _may_answer(self, caller: Caller, record: RunRecord) -> bool:
        """A rib, a model or a node does not count as a person, even if the operator started it."""
        return (
            caller.is_operator
            or self._core.settings.config.workflows.agents_may_answer
            or self._store.origin(record.key).load_workflow().agents_may_answer
        )

    async def _cancel_children(self, parent: str, env: Mapping[str, str]) -> None:
        children = [record for record in self._store.unfinished() if record.view.parent == parent]
        for child in children:
            self._halt(child, f"It was cancelled by the run {parent}, which started it.", env)
        for child in children:
            await self.wait(child.view.id, None)

    def _halt(self, record: RunRecord, reason: str, env: Mapping[str, str]) -> None:
        if record.view.id not in self._active:
            self._launch(self._load_run(record, env))
        self._active[record.view.id][0].halt(Refusal("run_cancelled", reason))

    def _launch(self, run: ActiveRun) -> None:
        self._envs.pop(run.id, None)
        self._active[run.id] = run, self._tasks.start(self._drive(run))

    async def _drive(self, run: ActiveRun) -> None:
        try:
            await run.drive()
        except BaseException:
            self._needs_recovery = True
            raise
        finally:
            del self._active[run.id]
        if not run.journal.record.view.over:
            self._envs[run.id] = run.env
            # Secrets are not kept, as a run that continues must find that one has changed.
            if run.has_fan_out and not run.journal.has_secrets:
                self._kept = dict([*self._kept.items(), (run.id, run)][-MAX_KEPT:])
            return
        self._warn_parent(self._view(run.journal.record))
        for old in self._store.surplus():
            with self._store.commit():
                self._store.drop(old.key)
            caller, id, state = Caller("host", "runs", None, run.env), old.view.id, old.state
            self._tasks.start(self._workspaces.prune(id, state.location, caller, succeeded=state.succeeded))

    def _warn_parent(self, run: RunView) -> None:
        """A node gets only the result of a run that it started, which does not show what failed in it."""
        if run.despite and run.parent in self._active:
            failures = describe_failures([node for node in run.nodes if node.failure])
            parent, _ = self._active[run.parent]
            parent.journal.report(None, "warning", f"{run.workflow}, run {run.id}: {failures}")

    def _load_run(self, record: RunRecord, env: Mapping[str, str]) -> ActiveRun:
        """Load a paused run. It uses `env` only if this host does not have the run's own environment."""
        if kept := self._kept.pop(record.view.id, None):
            return kept
        origin, env = self._store.origin(record.key), self._envs.get(record.view.id, env)
        return self._new_run(self._journal(record), origin.load_workflow(), origin, env)

    def _recover(self) -> None:
        """Recover runs that are stored as running but are not active, after a crash or a failed commit."""
        if not self._needs_recovery:
            return
        self._needs_recovery = False  # Listeners may look at the runs meanwhile.
        try:
            for record in self._store.unfinished():
                if record.view.status == "running" and record.view.id not in self._active:
                    recover(self._journal(record), self._store.origin(record.key).load_workflow)
        except Refusal:
            self._needs_recovery = True
            raise

    def _find(self, id: str, caller: Caller | None = None) -> RunRecord:
        self._recover()
        if caller is None:
            return self._store.find(id, None, everywhere=True)
        return self._store.find(id, caller.project_id, caller.is_operator, caller.profile)

    def _view(self, record: RunRecord, item: str = "") -> RunView:
        active = self._active.get(record.view.id)
        nodes = active[0].journal.nodes.values() if active else self._store.nodes(record.key)
        return replace(record.view, nodes=self._store.items.with_progress(record.key, list(nodes), item))

    def _journal(self, record: RunRecord) -> RunJournal:
        return RunJournal(record, self._store, self._core.redactor, self._publish)

    def _publish(self, event: Event) -> None:
        for listener in tuple(self._listeners):
            try:
                listener(event)
            except Exception:
                logger.exception("A listener to runs failed")

    def _record_event(self, name: str, record: RunRecord, actor: str, details: Json) -> None:
        """Record a ledger event in the run's own trace, not in the trace of the call that caused it."""
        view, parent = record.view, self._store.origin(record.key).intent
        payload = self._core.redactor.record({"run": view.id, "workflow": view.workflow} | details)
        self._core.ledger.event(
            name, actor=actor, project=view.project, trace=view.trace, parent=parent, payload=payload
        )
