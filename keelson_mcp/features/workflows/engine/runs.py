"""Every run of a host: starting, finding, answering, resuming and cancelling them, and their locks.

The store is the truth. A run is in memory only while it moves, so a paused one costs nothing and is the
same before and after a restart.
"""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.database.connection import read
from keelson_mcp.features.memory.passage import Passage
from keelson_mcp.features.workflows.catalog import WorkflowCatalog, WorkflowEntry
from keelson_mcp.features.workflows.engine import approvers, erasure
from keelson_mcp.features.workflows.engine.journal import RunJournal
from keelson_mcp.features.workflows.engine.recovery import prepare_resume, recover
from keelson_mcp.features.workflows.engine.run import EngineParts, Run
from keelson_mcp.features.workflows.engine.store import EngineState, Origin, RunRecord, RunStore
from keelson_mcp.features.workflows.engine.views import Event, NodeView, PauseView, RunView
from keelson_mcp.features.workflows.format.blocks import EXHAUST
from keelson_mcp.features.workflows.format.conversion import as_text
from keelson_mcp.features.workflows.format.definition import Workflow
from keelson_mcp.features.workflows.format.loader import prepare
from keelson_mcp.features.workflows.format.problems import Problem, invalid
from keelson_mcp.features.workflows.node_context import Decision
from keelson_mcp.features.workflows.nodes import Nodes
from keelson_mcp.features.workflows.run_owner import RunOwner
from keelson_mcp.features.workflows.workspace import Leases, WorkspaceFactory, lock_mode
from keelson_mcp.features.workflows.workspace.folders import Folders
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.tools.executor import Executor, new_trace
from keelson_mcp.tools.registry import Registry

Listener = Callable[[Event], object]
logger = logging.getLogger(__name__)


class Runs:
    def __init__(
        self,
        catalog: WorkflowCatalog,
        ledger: Ledger,
        executor: Executor,
        registry: Registry,
        nodes: Nodes,
        sites: WorkspaceFactory,
    ) -> None:
        self._catalog, self._ledger, self._redactor = catalog, ledger, executor.redactor
        self._store = RunStore(ledger.db)
        self.leases = Leases(sites)
        self._means = EngineParts(executor, registry, nodes, sites, self.leases, self._cancel_children)
        self._tasks = Tasks()
        self._moving: dict[str, tuple[Run, asyncio.Task[None]]] = {}
        self._envs: dict[str, Mapping[str, str]] = {}
        """Those of the paused runs. They hold keys, so they last only as long as this host."""
        self._listeners: dict[object, Listener] = {}
        self._in_doubt, self._closing = True, False

    @property
    def busy(self) -> bool:
        return bool(self._moving)

    async def close(self) -> None:
        """Stop the nodes that are running. The next host finds their runs interrupted."""
        self._closing = True
        await self._tasks.close()

    def subscribe(self, listener: Listener) -> Callable[[], object]:
        """Hear every event of every project's runs, once it is committed. Returns what stops that."""
        key = object()
        self._listeners[key] = listener
        return partial(self._listeners.pop, key, None)

    def start(
        self,
        entry: WorkflowEntry,
        call: Call,
        *,
        arguments: str = "",
        inputs: Mapping[str, Any] | None = None,
        provider: str | None = None,
    ) -> RunView:
        """Commit a run and set it going. It outlives `call`, under whose intent its nodes are recorded."""
        caller, project = call.caller, call.caller.project
        workflow, warnings = self._with_files(entry, caller)
        given = workflow.bind({**(inputs or {}), **({"ARGUMENTS": arguments} if arguments else {})})
        bound = dict(given)
        bound["ARGUMENTS"] = as_text(bound.pop("ARGUMENTS", None) or "")
        self._means.nodes.preflight(workflow, provider)
        id, parent = (
            secrets.token_hex(8),
            caller.session_key if isinstance(caller.session_key, RunOwner) else None,
        )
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
        keeping = EngineState(parent.root if parent else id, lock_mode(workflow), callers=caller.chain)
        self._check_lock(view, keeping)
        git_dirs = [str(path) for path in project.git_dirs] if project else []
        intent = call.intent or call.parent
        origin = Origin(entry.text, dict(workflow.files), provider, git_dirs, intent, call.depth)
        with self._store.commit():
            journal = self._journal(self._store.add(view, keeping, origin))
            journal.bind(bound)
        self._launch(Run(self._means, journal, workflow, origin, caller.env))
        journal.begin(caller.actor, resumed=False)
        for problem in warnings:
            journal.say(None, "warning", str(problem))
        return self._view(journal.record)

    def get(self, id: str, caller: Caller) -> RunView:
        """The run with this id, or with the only id that starts so."""
        return self._view(self._find(id, caller))

    def result_for(self, run: RunView, caller: Caller) -> RunView:
        """A run that `caller` waited for. Another run's node gets what it made unmasked."""
        if caller.kind == "workflow" and run.status == "succeeded":
            return self._journal(self._find(run.id)).unmasked()
        return run

    def list(self, caller: Caller, *, limit: int = 50, everywhere: bool = False) -> Sequence[RunView]:
        """The project's runs, newest first and without their nodes. `everywhere` is for the operator."""
        self._recover()
        everywhere = caller.is_operator and (everywhere or caller.project is None)
        return [record.view for record in self._store.latest(caller.project_id, everywhere, limit)]

    def events(self, id: str, caller: Caller, after: int = 0, limit: int = 200) -> Sequence[Event]:
        return self._store.events(self._find(id, caller), after, max(limit, 0))

    async def wait(
        self, id: str, timeout: float | None, on_event: Listener | None = None, *, after: int | None = None
    ) -> RunView:
        """The run, once it has ended, or is paused with nothing else running, or the seconds have passed.

        `id` is a whole one, from a view. `on_event` hears what follows the event `after`, or else now.
        """
        if on_event and after is not None:
            for event in self._store.events(self._find(id), after, -1):
                on_event(event)
        unsubscribe = self.subscribe(lambda event: on_event and event.run == id and on_event(event))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while id in self._moving:
                        await asyncio.wait([self._moving[id][1]])
        finally:
            unsubscribe()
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
        """Answer a pause. `answered_by` names the human, if the caller only relays what they said."""
        record = self._find(id, call.caller)
        if isinstance(seat := call.caller.session_key, RunOwner) and seat.root == record.keeping.root:
            raise Refusal("denied", "A run cannot answer its own approvals.", "Leave that to the user.")
        moving = self._moving.get(record.view.id)
        if moving and moving[0].halting:
            raise Refusal("not_paused", f"The run {record.view.id} is ending, and waits for no answer.")
        pause = _choose(record.view, node, pause_id)
        if not (answered_by or self._may_answer(call.caller, record)):
            raise approvers.unanswerable(record.view, pause)
        run = moving[0] if moving else self._revive(record, self._envs.get(record.view.id, call.caller.env))
        by = answered_by or call.caller.actor
        said = {"node": pause.node, "decision": decision, "text": text, "through": call.caller.actor}
        self._note("workflow.answered", record, by, said)
        try:
            run.answer(pause, decision, text, by)
        except Refusal as refusal:
            run.halt(refusal)
            raise
        if not moving:
            self._launch(run)
        return self._view(run.journal.record)

    def resume(self, id: str, call: Call) -> RunView:
        """Go on with a failed or cancelled run, in the same folders, reusing the nodes that succeeded."""
        record = self._find(id, call.caller)
        view = record.view
        if not view.resumable:
            remedy = f"Answer it with `keelson-mcp workflow respond {view.id}`." if view.pauses else ""
            message = f"The run {view.id} is {view.status}; only a failed or cancelled run can be resumed."
            raise Refusal("not_resumable", message, remedy)
        self._check_lock(view, record.keeping)
        origin = self._store.origin(record.key)
        workflow, journal = _workflow_of(origin), self._journal(record)
        if not self._may_answer(call.caller, record):
            answers = (e for e in self._store.events(record, 0, -1) if e.type == "approval_resolved")
            approved = {
                (e.node or "").removesuffix(EXHAUST) for e in answers if e.data["decision"] == "approve"
            }
            approvers.check_resume(view, workflow, journal.statuses, approved)
        self._note("workflow.resumed", record, call.caller.actor, {})
        before = record.keeping.callers or [view.actor]
        record.keeping.callers = [*(actor for actor in call.caller.chain if actor not in before), *before]
        prepare_resume(journal, workflow, call.caller.actor)
        self._launch(Run(self._means, journal, workflow, origin, call.caller.env, resumed=True))
        return self._view(record)

    async def cancel(self, id: str, call: Call) -> RunView:
        """End a run and those that it started. Their processes are gone, and their locks free, on return."""
        record = self._find(id, call.caller)
        view = record.view
        if view.over and view.status != "cancelled":
            raise Refusal("run_over", f"The run {view.id} has already {view.status}.")
        if not view.over:
            self._note("workflow.cancelled", record, call.caller.actor, {})
            self._halt(record, f"It was cancelled by {call.caller.actor}.", call.caller.env)
        return await self.wait(view.id, None)

    async def abandon(self, id: str, caller: Caller) -> None:
        """Cancel a run whose starter has stopped waiting, unless that is because the host stops."""
        if not self._closing and not (record := self._find(id)).view.over:
            self._note("workflow.cancelled", record, caller.actor, {})
            self._halt(record, f"It was cancelled, as {caller.actor} stopped waiting for it.", caller.env)
            await self.wait(id, None)

    async def erase(self, passage: Passage, traces: Collection[str]) -> int:
        """Erase a memory's text from every project's runs, and count those that held it."""
        self._recover()
        keys = await read(self._ledger.path, partial(erasure.holders, passage=passage))
        records, erased = self._store.latest(None, True, -1), set[str]()
        for record in records:
            view = record.view
            if record.key in keys or view.trace in traces:
                if view.id in self._moving:
                    message = f"The memory is hidden, but not erased: the run {view.id} is at work with it."
                    remedy = f"Let it end, or run `keelson-mcp workflow cancel {view.id}`. Then forget again."
                    raise Refusal("run_busy", message, remedy)
                if erasure.erase_rows(self._store, record, passage):
                    erased.add(view.id)
        for id in (record.view.id for record in records):
            own = Folders.of(self._means.sites.home, id)
            kept = (own.artifacts, own.scratch, own.home, own.given)
            if id not in self._moving and await asyncio.to_thread(erasure.erase_files, kept, passage):
                erased.add(id)
        return len(erased)

    def _may_answer(self, caller: Caller, record: RunRecord) -> bool:
        """A rib, a model or a node is no person, even if the operator set it going."""
        return (
            caller.is_operator
            or self._means.registry.settings.config.workflows.agents_may_answer
            or _workflow_of(self._store.origin(record.key)).agents_may_answer
        )

    def _with_files(self, entry: WorkflowEntry, caller: Caller) -> tuple[Workflow, Sequence[Problem]]:
        """The workflow with its commands and named scripts, and the warnings about any of them."""
        if entry.workflow is None:
            raise invalid(entry.errors)
        if not any(node.kind in ("command", "script") for node in entry.workflow.nodes):
            return entry.workflow, entry.warnings
        loaded = self._catalog.check(entry.text, entry.path, caller.project)
        if loaded.workflow is None:
            raise invalid(loaded.errors)
        return loaded.workflow, (*entry.warnings, *loaded.warnings)

    async def _cancel_children(self, parent: str, env: Mapping[str, str]) -> None:
        children = [record for record in self._store.unfinished() if record.view.parent == parent]
        for child in children:
            self._halt(child, f"It was cancelled by the run {parent}, which started it.", env)
        for child in children:
            await self.wait(child.view.id, None)

    def _halt(self, record: RunRecord, reason: str, env: Mapping[str, str]) -> None:
        if record.view.id not in self._moving:
            self._launch(self._revive(record, self._envs.get(record.view.id, env)))
        self._moving[record.view.id][0].halt(Refusal("run_cancelled", reason))

    def _launch(self, run: Run) -> None:
        self._envs.pop(run.id, None)
        self._moving[run.id] = run, self._tasks.start(self._drive(run))

    async def _drive(self, run: Run) -> None:
        try:
            await run.drive()
        except BaseException:
            self._in_doubt = True
            raise
        finally:
            del self._moving[run.id]
        if not run.journal.record.view.over:
            self._envs[run.id] = run.env
            return
        for old in self._store.surplus():
            with self._store.commit():
                self._store.drop(old.key)
            caller, keeping = Caller("host", "runs", None, run.env), old.keeping
            self._tasks.start(
                self._means.sites.prune(old.view.id, keeping.site, caller, succeeded=keeping.succeeded)
            )

    def _revive(self, record: RunRecord, env: Mapping[str, str]) -> Run:
        origin = self._store.origin(record.key)
        return Run(self._means, self._journal(record), _workflow_of(origin), origin, env)

    def _recover(self) -> None:
        """Settle the runs that are stored as running but do not move: after a crash or a failed commit."""
        if not self._in_doubt:
            return
        self._in_doubt = False  # Listeners may look at the runs meanwhile.
        try:
            for record in self._store.unfinished():
                if record.view.status == "running" and record.view.id not in self._moving:
                    recover(self._journal(record), partial(_workflow_of, self._store.origin(record.key)))
        except Refusal:
            self._in_doubt = True
            raise

    def _check_lock(self, view: RunView, keeping: EngineState) -> None:
        self._recover()
        if keeping.lock is None or view.checkout is None:
            return
        for other in self._store.unfinished():
            rival = other.view.checkout == view.checkout and other.keeping.root != keeping.root
            if rival and other.keeping.lock and "exclusive" in (keeping.lock, other.keeping.lock):
                holder = other.view
                raise Refusal(
                    "project_locked",
                    f"{view.checkout} is locked by the run {holder.id} of {holder.workflow}, "
                    f"which is {holder.status}.",
                    f"Let it end, run `keelson-mcp workflow cancel {holder.id}`, "
                    f"or give {view.workflow} `worktree: {{enabled: true}}`.",
                )

    def _find(self, id: str, caller: Caller | None = None) -> RunRecord:
        self._recover()
        prefix, everywhere = id.strip().lower(), caller is None or caller.is_operator
        project = caller.project_id if caller else None
        found = self._store.find(prefix, project, everywhere) if re.fullmatch(r"[0-9a-f]+", prefix) else []
        if not found:
            where = "" if everywhere else " in this project"
            remedy = "`keelson-mcp workflow runs` lists the runs."
            raise Refusal("unknown_run", f"There is no run {id[:100]!r}{where}.", remedy)
        if found[1:]:
            ids = ", ".join(record.view.id for record in found)
            raise Refusal(
                "bad_arguments", f"Several runs start with {prefix}: {ids}.", "Give more of the id."
            )
        return found[0]

    def _view(self, record: RunRecord) -> RunView:
        moving = self._moving.get(record.view.id)
        nodes = moving[0].journal.nodes.values() if moving else self._store.nodes(record.key)
        return replace(record.view, nodes=tuple(nodes))

    def _journal(self, record: RunRecord) -> RunJournal:
        return RunJournal(record, self._store, self._redactor, self._publish)

    def _publish(self, event: Event) -> None:
        for listener in tuple(self._listeners.values()):
            try:
                listener(event)
            except Exception:
                logger.exception("A listener to runs failed")

    def _note(self, name: str, record: RunRecord, actor: str, details: Json) -> None:
        """Put an act into the run's own trace, whichever call it came by."""
        view, parent = record.view, self._store.origin(record.key).intent
        payload = self._redactor.record({"run": view.id, "workflow": view.workflow} | details)
        self._ledger.event(
            name, actor=actor, project=view.project, trace=view.trace, parent=parent, payload=payload
        )


def _workflow_of(origin: Origin) -> Workflow:
    return prepare(origin.text, origin.files)


def _choose(view: RunView, node: str | None, pause_id: str | None) -> PauseView:
    """The one pause that an answer is for."""
    fitting = [
        pause
        for pause in view.pauses
        if node in (None, pause.node, pause.node.removesuffix(EXHAUST)) and pause_id in (None, pause.pause_id)
    ]
    waiting = ", ".join(f"{pause.node} (pause {pause.pause_id})" for pause in view.pauses)
    if not view.pauses:
        raise Refusal("not_paused", f"The run {view.id} is {view.status}, and waits for no answer.")
    if not fitting:
        message = f"The run {view.id} is not asking that, or has had its answer. It waits at {waiting}."
        raise Refusal("stale_answer", message, f"Read the question: `keelson-mcp workflow status {view.id}`.")
    if fitting[1:]:
        raise Refusal("bad_arguments", f"The run {view.id} waits at {waiting}.", "Name the node to answer.")
    return fitting[0]
