"""Records one run's state and events. Each change is masked, then committed, then published."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.engine.scheduler import ENDED
from keelson_mcp.features.workflows.engine.secret_values import restore, withhold
from keelson_mcp.features.workflows.engine.store import INPUTS, RESULT, Origin, RunRecord, RunStore
from keelson_mcp.features.workflows.engine.views import (
    Event,
    EventType,
    ItemView,
    NodeStatus,
    NodeView,
    PauseView,
    RunView,
    describe_failures,
)
from keelson_mcp.features.workflows.format.definition import Workflow
from keelson_mcp.features.workflows.format.item_lists import item_id
from keelson_mcp.tools.redaction.masks import MaskedStream
from keelson_mcp.tools.redaction.redactor import Redactor

MAX_WARNINGS = 100
MAX_STREAMED = 1024 * 1024
"""How many characters of recent chunks and logs a run keeps. Node outputs are stored whole, separately."""
EVENT_OVERHEAD = 100
_WITH_OUTPUT = frozenset({*ENDED, "paused"})
"""A gate that runs out of rounds is paused, and keeps the output of its last round."""
_ENGINE_FIELDS = frozenset({"attempt", "round", "status"})
"""Event fields that only the engine writes. They hold no secrets, and masking them would slow each node."""


class RunJournal:
    def __init__(
        self, record: RunRecord, store: RunStore, redactor: Redactor, publish: Callable[[Event], None]
    ) -> None:
        self.record = record
        self.nodes = {node.id: node for node in store.nodes(record.key)}
        self.outputs = {id: node.output for id, node in self.nodes.items() if node.status in _WITH_OUTPUT}
        self.inputs = {**record.view.inputs, "ARGUMENTS": record.view.arguments}
        """Nodes read `inputs` and `outputs`. After `restore`, both are unmasked."""
        stored = store.items.all(record.key)
        self.items = {item.id: item for item, _ in stored}
        """The methods that take a node's id take an item's too."""
        self.outputs |= {id: item.output for id, item in self.items.items() if item.status == "succeeded"}
        self._item_marks = {item.id: marks for item, marks in stored if marks}
        self._masked = {*record.state.withheld, *self._item_marks}
        self._store, self._redactor, self._publish = store, redactor, publish
        self._positions = {id: position for position, id in enumerate(self.nodes)}
        weights = store.weights(record.key)
        self._seq = weights[-1][0] if weights else 0
        self._droppable = deque(entry for entry in weights if entry[1])
        self._weight = sum(weight for _, weight in self._droppable)
        self._unpublished: list[Event] | None = None
        self._streams: dict[str, MaskedStream] = {}

    @property
    def statuses(self) -> dict[str, NodeStatus]:
        return {id: node.status for id, node in self.nodes.items()}

    @property
    def has_secrets(self) -> bool:
        """Whether a secret was taken out of any value that is stored."""
        return bool(self.record.state.withheld or self._item_marks)

    def view_of(self, id: str) -> NodeView:
        return self.items.get(id) or self.nodes[id]

    @contextmanager
    def transaction(self) -> Iterator[list[Event]]:
        """Commit the enclosed changes together. If the commit fails, discard this journal."""
        if self._unpublished is not None:
            yield self._unpublished
            return
        unpublished = self._unpublished = []
        try:
            with self._store.commit():
                yield unpublished
        finally:
            self._unpublished = None
        for event in unpublished:
            self._publish(event)

    def change(self, **changes: Any) -> None:
        """Commit these fields of the run's view, along with the engine state."""
        for name in changes.keys() & {"error", "warnings", "notes"}:
            masked = self._redactor.runs.apply(changes[name])
            changes[name] = tuple(masked) if isinstance(changes[name], tuple) else masked
        if "result" in changes:
            changes["result"] = self._withhold(RESULT, changes["result"])
        with self.transaction():
            self.record.view = replace(self.record.view, **changes)
            self._store.save(self.record)

    def bind(self, inputs: Json) -> None:
        """Commit the run's inputs, which have `ARGUMENTS` last."""
        self.inputs = inputs
        shown = dict(self._withhold(INPUTS, inputs))
        self.change(arguments=shown.pop("ARGUMENTS"), inputs=shown)

    def keep_variables(self, found: dict[str, str]) -> dict[str, str]:
        """Return the run variables, each with the value that it first had. No secret is stored."""
        kept, mask = self.record.state.variables, self._redactor.records.apply
        for name, value in found.items():
            if kept.get(name, value) != value:
                text = f"{name} is now {value}, but this run keeps {kept[name]}. A new run would use {value}."
                self.report(None, "warning", text)
        if new := {name: value for name, value in found.items() if name not in kept and mask(value) == value}:
            kept.update(new)
            self.change()
        return found | kept

    def redefine(self, workflow: Workflow, origin: Origin) -> None:
        """Commit the workflow that a resumed run continues with. Reset the nodes that differ first."""
        nodes = (
            replace(self.nodes.get(n.id) or NodeView(n.id, n.kind, ()), kind=n.kind, depends_on=n.depends_on)
            for n in workflow.nodes
        )
        self.nodes = {node.id: node for node in nodes}
        self._positions = {id: position for position, id in enumerate(self.nodes)}
        with self.transaction():
            self._store.save_origin(self.record.key, origin)
            self._store.replace_nodes(self.record.key, self.nodes.values())

    def restore(self, others: Iterable[str]) -> None:
        """Put secrets back into the stored values, trying the redactor's and `others`. Raises `Refusal`."""
        if not self._masked:
            return
        secrets = {*self._redactor.secrets, *others}
        for key in sorted(self._masked):
            if key == INPUTS:
                self.inputs = self._restored(key, self.inputs, secrets, "An input")
            elif key in self.outputs:
                what = f"The output of {key}"
                self.outputs[key] = self._restored(key, self.outputs[key], secrets, what)
            self._masked.discard(key)

    def original_inputs(self, others: Iterable[str]) -> Json:
        """The inputs with their secrets put back, as by `restore`."""
        if INPUTS not in self._masked:
            return self.inputs
        return dict(self._restored(INPUTS, self.inputs, {*self._redactor.secrets, *others}, "An input"))

    def unmasked(self) -> RunView:
        """Return the finished run with its secrets, for a node of another run that waited for it."""
        self.restore(())
        view = self.record.view
        if RESULT in self.record.state.withheld:
            result = self._restored(RESULT, view.result, self._redactor.secrets, "The result")
            view = replace(view, result=result)
        nodes = (replace(node, output=self.outputs.get(id, "")) for id, node in self.nodes.items())
        return replace(view, nodes=tuple(nodes))

    def _restored(self, key: str, masked: Any, secrets: Iterable[str], what: str) -> Any:
        value, used = restore(masked, self._marks(key)[key], secrets, self.record.view.id, what)
        for secret in used:
            self._redactor.suspect(secret)
        return value

    def _withhold(self, key: str, value: Any) -> Any:
        if key in self._masked and value == self.outputs.get(key):
            return value  # The node ends again with its stored output, so its marks still apply.
        self._masked.discard(key)
        self._marks(key).pop(key, None)
        masked, marks = withhold(value, self._redactor.runs, self.record.view.id)
        if marks:
            self._marks(key)[key] = marks
        return masked

    def _marks(self, key: str) -> dict[str, list[str]]:
        """An item's marks are in its own row. The run's row would be written again for each item."""
        return self._item_marks if key in self.items else self.record.state.withheld

    def begin(self, actor: str, *, resumed: bool) -> None:
        self.emit("run_started", None, workflow=self.record.view.workflow, actor=actor, resumed=resumed)

    def finish(self, error: Refusal | None) -> None:
        status = "succeeded" if error is None else "cancelled" if error.code == "run_cancelled" else "failed"
        with self.transaction():
            self.record.state.pause_states.clear()
            if error is None:
                self._report_failures()
            text, code = (str(error), error.code) if error else (None, None)
            notes = tuple(self.record.state.leftovers)
            self.change(status=status, error=text, code=code, notes=notes, pauses=(), ended=time.time())
            self.emit("run_done", None, status=status, error=text)

    def _report_failures(self) -> None:
        """Keep it visible that a run which succeeds has nodes that did not."""
        if failures := [node for node in self.nodes.values() if node.failure]:
            self.change(despite=tuple(node.id for node in failures))
            self.report(None, "warning", describe_failures(failures))

    def reset(self, id: str, attempts: int = 0) -> None:
        node = self.view_of(id)
        blank = NodeView(id, node.kind, node.depends_on, attempts=attempts)
        with self.transaction():
            self._item_marks.pop(id, None)
            self._put(replace(node, **vars(blank)))
            self._masked.discard(id)
            if self.record.state.withheld.pop(id, None):
                self.change()

    def add_items(self, id: str, values: Iterable[str]) -> None:
        kind, mask = self.nodes[id].kind, self._redactor.runs.apply
        with self.transaction():
            for index, value in enumerate(values):
                self._put(ItemView(item_id(id, index), kind, (), node=id, index=index, value=mask(value)))

    def drop_items(self, nodes: Container[str]) -> None:
        dropped = [item for item in self.items.values() if item.node in nodes]
        with self.transaction():
            for node in {item.node for item in dropped}:
                self._store.items.drop(self.record.key, node)
        for item in dropped:
            del self.items[item.id]
            self.outputs.pop(item.id, None)
            self._item_marks.pop(item.id, None)
            self._masked.discard(item.id)

    def wait_for_items(self, id: str) -> None:
        """The node can do nothing until one of its items is answered."""
        if self.nodes[id].status != "paused":
            with self.transaction():
                self._put(replace(self.nodes[id], status="paused"))

    def start(self, id: str, *, continued: bool = False) -> None:
        """A node that is `continued` after an answer is still on the same attempt."""
        node = self.view_of(id)
        attempts = node.attempts + (not continued)
        with self.transaction():
            self._put(replace(node, status="running", attempts=attempts, started=node.started or time.time()))
            self.emit("node_started", id, attempt=attempts, round=self.record.view.round)

    def end(
        self,
        id: str,
        status: NodeStatus,
        output: str = "",
        error: Refusal | None = None,
        session: str | None = None,
    ) -> None:
        mask = self._redactor.runs.apply
        text, code = (mask(str(error)), error.code) if error else (None, None)
        node = replace(
            self.view_of(id),
            status=status,
            output=self._withhold(id, output),
            error=text,
            code=code,
            session=session,
            ended=time.time(),
        )
        with self.transaction():
            self.flush(id)
            self._put(node)
            self.outputs[id] = output
            if id in self.record.state.withheld:
                self.change()
            self.emit("node_done", id, status=status, error=text)

    def waive(self, id: str, text: str = "") -> None:
        """Record that the run goes on although the node did not succeed. Any `text` becomes its output."""
        node = self.nodes[id]
        status: NodeStatus = "failed" if node.error else "skipped"
        with self.transaction():
            if text:
                node, self.outputs[id] = replace(node, output=self._withhold(id, text)), text
                self.change()
            self._put(replace(node, status=status, waived=True, ended=node.ended or time.time()))
            self.emit("node_done", id, status=status, error=node.error, waived=True)

    def pause(self, id: str, name: str, message: str, state: Json) -> None:
        mask = self._redactor.runs.apply
        pause = PauseView(name, secrets.token_hex(4), mask(message))
        with self.transaction():
            self.flush(id)
            self._put(replace(self.view_of(id), status="paused", ended=None))
            self.outputs.setdefault(id, "")
            self.record.state.pause_states[pause.pause_id] = mask(state)
            self.change(pauses=(*self.record.view.pauses, pause))
            self.emit("approval_awaiting", name, pause_id=pause.pause_id, message=pause.message)

    def resolve(self, pause: PauseView, **answer: str) -> Json:
        """Close a pause, and return the state that its node saved."""
        with self.transaction():
            state = self.record.state.pause_states.pop(pause.pause_id)
            self.change(status="running", pauses=tuple(p for p in self.record.view.pauses if p != pause))
            self.emit("approval_resolved", pause.node, pause_id=pause.pause_id, **answer)
        return state

    def report(self, id: str | None, kind: Literal["chunk", "log", "warning"], text: str) -> None:
        if kind == "chunk":
            self._chunk(id or "", text)
        elif kind == "log":
            self._stream("node_log", id, text)
        elif text not in (warnings := self.record.view.warnings) and len(warnings) <= MAX_WARNINGS:
            if len(warnings) == MAX_WARNINGS:
                text = f"Only the first {MAX_WARNINGS} warnings are kept."
            with self.transaction():
                self.change(warnings=(*warnings, text))
                self.emit("run_warning", id, text=text)

    def flush(self, id: str) -> None:
        if id in self._streams and (rest := self._streams.pop(id).finish()):
            self._stream("node_chunk", id, rest)

    def emit(self, type: EventType, node: str | None, weight: int = 0, /, **data: object) -> None:
        with self.transaction() as unpublished:
            self._seq += 1
            mask = self._redactor.records.apply
            masked = {key: value if key in _ENGINE_FIELDS else mask(value) for key, value in data.items()}
            unpublished.append(Event(self.record.view.id, self._seq, time.time(), type, node, masked))
            self._store.add_event(self.record.key, unpublished[-1], weight)

    def _put(self, node: NodeView) -> None:
        if node.status not in _WITH_OUTPUT:
            self.outputs.pop(node.id, None)
        if isinstance(node, ItemView):
            self.items[node.id] = node
            self._store.items.save(self.record.key, node, self._item_marks.get(node.id, ()))
        else:
            self.nodes[node.id] = node
            self._store.save_node(self.record.key, self._positions[node.id], node)

    def _chunk(self, id: str, text: str) -> None:
        if id not in self._streams:
            self._streams[id] = self._redactor.records.stream()
        if lines := self._streams[id].feed(text):
            self._stream("node_chunk", id, lines)

    def _stream(self, type: EventType, id: str | None, text: str) -> None:
        if len(text) > MAX_STREAMED // 2:
            text = "[…]\n" + self._redactor.records.apply(text)[-MAX_STREAMED // 2 :]
        weight = len(text) + EVENT_OVERHEAD
        with self.transaction():
            self.emit(type, id, weight, text=text)
            self._droppable.append((self._seq, weight))
            self._weight += weight
            while self._weight > MAX_STREAMED:
                seq, dropped = self._droppable.popleft()
                self._weight -= dropped
                self._store.drop_event(self.record.key, seq)
