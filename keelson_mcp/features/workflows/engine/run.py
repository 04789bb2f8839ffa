"""Drives one run, from a start, an answer or a resume until it ends or pauses."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.progress import capture_progress
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.features.servers.inline_credentials import suspects
from keelson_mcp.features.workflows.engine.attempt import attempt, retry_delay
from keelson_mcp.features.workflows.engine.fan_out import FanOut
from keelson_mcp.features.workflows.engine.journal import RunJournal
from keelson_mcp.features.workflows.engine.logs import LogKey, RunLogs
from keelson_mcp.features.workflows.engine.scheduler import Again, Exhausted, Schedule, Skip, Start
from keelson_mcp.features.workflows.engine.store import Origin
from keelson_mcp.features.workflows.engine.views import NodeStatus, PauseView
from keelson_mcp.features.workflows.format.conditions import evaluate, reads_item
from keelson_mcp.features.workflows.format.definition import EXHAUST, ModelNode, Node, Workflow
from keelson_mcp.features.workflows.format.substitution import TemplateValues
from keelson_mcp.features.workflows.node_context import Answer, Decision, Done, NodeContext, Pause
from keelson_mcp.features.workflows.run_owner import RunOwner
from keelson_mcp.features.workflows.workspace.factory import WorkspaceFactory
from keelson_mcp.features.workflows.workspace.folders import Folders
from keelson_mcp.features.workflows.workspace.leases import Leases
from keelson_mcp.features.workflows.workspace.run import RunWorkspace

MAX_PARALLEL = 32
logger = logging.getLogger(__name__)


class ActiveRun:
    def __init__(
        self,
        core: Core,
        leases: Leases,
        cancel_children: Callable[[str, Mapping[str, str]], Awaitable[None]],
        journal: RunJournal,
        workflow: Workflow,
        origin: Origin,
        env: Mapping[str, str],
        *,
        resumed: bool = False,
    ) -> None:
        view = journal.record.view
        self.id, self.journal, self.env = view.id, journal, env
        self._core, self._leases, self._cancel_children = core, leases, cancel_children
        self._workflow, self._origin, self._resumed = workflow, origin, resumed
        passed: dict[str, NodeStatus] = {id: "succeeded" for id, node in journal.nodes.items() if node.passed}
        self._schedule = Schedule(workflow, journal.statuses | passed, view.round)
        self._caller = Caller(
            "workflow",
            workflow.name,
            journal.record.project(origin),
            env,
            session_key=RunOwner(view.id, journal.record.state.root),
            origins=tuple(journal.record.state.callers or [view.actor]),
            agent=journal.record.state.agent,
            profile=journal.record.state.profile,
        )
        self.logs = RunLogs(Folders.of(core.home, view.id).logs, core.redactor)
        self._workspace: RunWorkspace | None = None
        self._variables: Mapping[str, str] = {}
        self._call: Call | None = None
        """The parent of every node's call. It is set while the workspace is open."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._fan_outs: dict[str, FanOut] = {}
        self._answered: deque[tuple[str, Answer]] = deque()
        self._wakeup = asyncio.Event()
        self._halt: Refusal | None = None

    def halt(self, reason: Refusal) -> None:
        """End the run early: as cancelled if the code is `run_cancelled`, otherwise as failed."""
        self._halt = self._halt or reason
        self._wakeup.set()

    @property
    def halting(self) -> bool:
        return self._halt is not None

    @property
    def has_fan_out(self) -> bool:
        """Whether a node with `for_each` is under way."""
        return bool(self._fan_outs)

    def answer(self, pause: PauseView, decision: Decision, text: str, answered_by: str) -> None:
        journal = self.journal
        with journal.transaction():
            state = journal.resolve(pause, decision=decision, text=text, answered_by=answered_by)
            if "exhausted" not in state:
                if (item := journal.items.get(pause.node)) and journal.nodes[item.node].status == "paused":
                    journal.start(item.node, continued=True)
                journal.start(pause.node, continued=True)
                self._answered.append((pause.node, Answer(decision, text, state)))
            elif decision == "approve":
                for id in self._schedule.waive():
                    journal.waive(id)
                journal.waive(pause.node.removesuffix(EXHAUST), text)
            else:
                self._abandon(Refusal("rejected", f"{state['exhausted']} It was rejected. {text}".strip()))
        self._wakeup.set()

    async def drive(self) -> None:
        """Run until the run ends or pauses. No process of the run is left on return.

        Cancelling this, as a stopping host does, leaves the store as a crash would.
        """
        try:
            while not await self._run_until_pause():
                pass
        finally:
            await self._stop_tasks()
            await self._close_workspace(succeeded=False)

    async def _run_until_pause(self) -> bool:
        """Return False if an answer or a cancellation arrived while the run was pausing."""
        journal = self.journal
        await self._run_nodes()
        if error := self._halt:
            await self._cancel_nodes(error)
        elif journal.record.view.pauses:
            await self._close_workspace(succeeded=False)
            if self._wakeup.is_set():
                return False
            journal.change(status="paused")
            return True
        else:
            try:
                result = self._result()
            except Refusal as refusal:
                error = refusal
            else:
                journal.record.state.succeeded = True
                journal.change(result=result)
        await self._close_workspace(succeeded=error is None)
        if error and error.code == "run_cancelled":
            state = journal.record.state
            state.leftovers = (*state.leftovers, *await self._leases.withdraw(self.id, self._caller))
        journal.finish(error)
        return True

    async def _run_nodes(self) -> None:
        if not self._halt:
            self._spawn(self._open_workspace())
        while not self._halt:
            self._wakeup.clear()
            if self._workspace and self._call:
                await self._advance()
            if not self._tasks and not self._wakeup.is_set():
                return
            await self._wakeup.wait()

    async def _open_workspace(self) -> None:
        state = self.journal.record.state
        if self._resumed:  # A node that waited for a child run starts a new one.
            await self._cancel_children(self.id, self.env)
            self._resumed = False
        workspace = await WorkspaceFactory(self._core).open(
            self.id, self._workflow, self._caller, record=state.location
        )
        self._workspace, state.location = workspace, workspace.record
        self.journal.change(artifacts=str(workspace.artifacts))
        servers = self._core.settings.config.servers.values()
        self.journal.restore(chain(self.env.values(), *(suspects(entry, self.env) for entry in servers)))
        found = await workspace.variables(self.id, self._workflow, self.journal.inputs)
        self._variables = self.journal.keep_variables(found)
        for note in (*workspace.notes, *await self._leases.restore(self.id, self._caller)):
            self.journal.report(None, "warning", note)
        caller = replace(
            self._caller, project=workspace.project or self._caller.project, place=workspace.place
        )
        view, origin = self.journal.record.view, self._origin
        self._call = Call("", {}, caller, trace=view.trace, intent=origin.intent, depth=origin.depth)

    async def _close_workspace(self, *, succeeded: bool) -> None:
        workspace, self._workspace, self._call = self._workspace, None, None
        if workspace is not None:
            self._core.registry.release(self._caller)
            self.journal.record.state.leftovers = await workspace.close(succeeded)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._wakeup.set()
        if task.cancelled() or (error := task.exception()) is None:
            return
        if not isinstance(error, Refusal):
            logger.error("The run %s broke", self.id, exc_info=error)
            error = Refusal("run_broke", f"The run broke with {type(error).__name__}: {error}.")
        self.halt(error)

    async def _stop_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _cancel_nodes(self, reason: Refusal) -> None:
        await self._stop_tasks()
        with self.journal.transaction():
            for item in list(self.journal.items.values()):
                if item.status in ("running", "paused"):
                    self.journal.end(item.id, "cancelled")
            begun = {item.node for item in self.journal.items.values()}
            for id, status in self.journal.statuses.items():
                if status in ("running", "paused") or (status == "pending" and id in begun):
                    self.journal.end(id, "cancelled")
                elif status == "pending" and reason.code == "run_cancelled":
                    self.journal.end(id, "skipped")
            self.journal.change(pauses=())
        if reason.code == "run_cancelled":
            await self._cancel_children(self.id, self.env)

    async def _advance(self) -> None:
        journal, moves = self.journal, 0
        while self._answered:
            id, answer = self._answered.popleft()
            self._spawn(self._run_node(id, answer))
        while self._has_room and (move := self._schedule.next()):
            match move:
                case Start(id):
                    self._start(id)
                case Skip(id):
                    journal.end(id, "skipped")
                case Again(ids):
                    with journal.transaction():
                        journal.drop_items(set(ids))
                        for id in ids:
                            journal.reset(id)
                        journal.change(round=self._schedule.round)
                case Exhausted():
                    self._exhaust()
            if (moves := moves + 1) % 100 == 0:
                await asyncio.sleep(0)  # A long cascade of skips must not block the event loop.
        self._advance_items()

    @property
    def _has_room(self) -> bool:
        return not self._halt and len(self._tasks) < MAX_PARALLEL

    def _advance_items(self) -> None:
        for id, fan_out in list(self._fan_outs.items()):
            while self._has_room and (item := fan_out.next()):
                self._start(item)
            if not self._halt and (status := fan_out.settle()):
                del self._fan_outs[id]
                self._schedule.end(id, status)
                self._wakeup.set()

    def _start(self, id: str) -> None:
        """A `when` that reads `$item` decides for each item. Any other decides for the whole node."""
        node, values = self._node_and_values(id)
        applies = reads_item(node.when, self._workflow.by_id) == (id != node.id)
        condition = evaluate(node.when if applies else None, values)
        if condition.warning:
            self.journal.report(id, "warning", f"{id} was skipped. {condition.warning}")
        if not condition:
            self._spawn(self._skip(id))
        elif node.for_each is None or id != node.id:
            self._spawn(self._run_node(id, None))
        else:
            self.journal.start(id)
            try:
                self._fan_out(node)
            except Refusal as refusal:
                self.journal.end(id, "failed", "", refusal)
                self._ended(id, "failed")

    async def _skip(self, id: str) -> None:
        """It is a task, so that a long list of skipped items does not block the event loop."""
        self.journal.end(id, "skipped")
        self._ended(id, "skipped")

    def _fan_out(self, node: Node) -> FanOut:
        if node.id not in self._fan_outs:
            self._fan_outs[node.id] = FanOut(self.journal, node, self._values(node), MAX_PARALLEL)
            self._wakeup.set()
        return self._fan_outs[node.id]

    def _node_and_values(self, id: str) -> tuple[Node, TemplateValues]:
        item = self.journal.items.get(id)
        node = self._workflow.by_id[item.node if item else id]
        return node, self._fan_out(node).values(id) if item else self._values(node)

    def _ended(self, id: str, status: NodeStatus) -> None:
        if item := self.journal.items.get(id):
            self._fan_outs[item.node].item_ended(id)
        else:
            self._schedule.end(id, status)

    async def _run_node(self, id: str, answer: Answer | None) -> None:
        """Run a node, or one of its items."""
        journal, (node, values) = self.journal, self._node_and_values(id)
        if answer is None:
            journal.start(id)
        while True:
            with capture_progress(lambda text: self.journal.emit("node_held", id, text=text)):
                outcome = await attempt(self._context(id, node, values, answer))
            if isinstance(outcome, Done):
                journal.end(id, "succeeded", outcome.output, session=outcome.session)
                return self._ended(id, "succeeded")
            if isinstance(outcome, Pause):
                return journal.pause(id, id, outcome.message, outcome.state)
            delay = retry_delay(node.retry, journal.view_of(id).attempts, outcome)
            if delay is None:
                if outcome.code == "run_cancelled":
                    self.halt(outcome)
                journal.end(id, "failed", outcome.output, outcome)
                return self._ended(id, "failed")
            journal.flush(id)
            journal.report(id, "log", f"{outcome.message} Trying again in {delay:g} s.")
            await asyncio.sleep(delay)
            journal.start(id)

    def _context(self, id: str, node: Node, values: TemplateValues, answer: Answer | None) -> NodeContext:
        assert self._workspace and self._call
        index = self.journal.items[id].index if id != node.id else None
        return NodeContext(
            self._core,
            self.id,
            self._workflow,
            node,
            values,
            self._workspace,
            self._call,
            partial(self.journal.report, id),
            self._origin.provider,
            self._session_before(node),
            answer,
            index,
            log=self.logs.start(LogKey(node.id, index), continued=answer is not None),
        )

    def _values(self, reader: Node | None = None) -> TemplateValues:
        """A node sees only the outputs that it waits for, because any other depends on timing."""
        view, outputs = self.journal.record.view, self.journal.outputs
        if reader:
            outputs = {id: outputs[id] for id in self._workflow.waits_for[reader.id] if id in outputs}
        round = view.round if self._workflow.converge else 0
        return TemplateValues(self.journal.inputs, outputs, view.artifacts or "", round, run=self._variables)

    def _session_before(self, node: Node) -> str | None:
        if not (isinstance(node, ModelNode) and node.context == "shared"):
            return None
        nearest_first, seen = deque(node.depends_on), set(node.depends_on)
        while nearest_first:
            ancestor = self.journal.nodes[nearest_first.popleft()]
            if ancestor.session:
                return ancestor.session
            nearest_first += (id for id in ancestor.depends_on if id not in seen)
            seen.update(ancestor.depends_on)
        return None

    def _exhaust(self) -> None:
        converge = self._workflow.converge
        assert converge is not None
        gate = self.journal.nodes[converge.gate]
        why = gate.error or "It was skipped."
        message = f"The gate {gate.id} had not passed by round {converge.max_rounds}, the last. {why}"
        if converge.on_exhaust == "approval":
            question = f"{message}\nApprove to go on regardless, or reject to fail the run."
            self.journal.pause(gate.id, gate.id + EXHAUST, question, {"exhausted": message})
        else:
            self._abandon(Refusal("converge_exhausted", message))

    def _abandon(self, error: Refusal) -> None:
        self._schedule.abandon()
        (gate,) = self._schedule.failures()
        self.journal.end(gate, "failed", self.journal.outputs.get(gate, ""), error)

    def _result(self) -> object:
        """Return the workflow's result, or raise `Refusal` if the run failed."""
        if failed := [self.journal.nodes[id] for id in self._schedule.failures()]:
            first, others = failed[0], [node.id for node in failed[1:]]
            more = f"So did {', '.join(others[:10])}{' and more' if others[10:] else ''}." if others else ""
            raise Refusal(first.code or "failed", f"The node {first.id} failed. {first.error}", more)
        return self._workflow.result(self._values())
