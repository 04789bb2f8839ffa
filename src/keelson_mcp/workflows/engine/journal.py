"""One run's state and events: each change is masked, committed, and only then told to listeners."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

from keelson_mcp.contract.payload import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.tools.redaction import MaskedStream, Redactor
from keelson_mcp.workflows.engine.scheduler import ENDED
from keelson_mcp.workflows.engine.store import Record, RunStore
from keelson_mcp.workflows.engine.views import Event, EventType, NodeStatus, NodeView, PauseView

MAX_WARNINGS = 100
MAX_STREAMED = 1024 * 1024
"""How many characters of its latest chunks and logs a run keeps. A node's output is kept whole besides."""
EVENT_OVERHEAD = 100
_OWN_WORDS = frozenset({"attempt", "round", "status"})
"""What the engine alone puts in an event holds no secret, and every node would pay for the search."""


class Journal:
    def __init__(
        self, record: Record, store: RunStore, redactor: Redactor, publish: Callable[[Event], None]
    ) -> None:
        self.record = record
        self.nodes = {node.id: node for node in store.nodes(record.key)}
        self.outputs = {id: node.output for id, node in self.nodes.items() if node.status in ENDED}
        self._store, self._redactor, self._publish = store, redactor, publish
        self._positions = {id: position for position, id in enumerate(self.nodes)}
        weights = store.weights(record.key)
        self._seq = weights[-1][0] if weights else 0
        self._droppable = deque(entry for entry in weights if entry[1])
        self._weight = sum(weight for _, weight in self._droppable)
        self._untold: list[Event] | None = None
        self._streams: dict[str, MaskedStream] = {}

    @property
    def statuses(self) -> dict[str, NodeStatus]:
        return {id: node.status for id, node in self.nodes.items()}

    @contextmanager
    def step(self) -> Iterator[list[Event]]:
        """Make the changes inside one commit. If it fails, this journal is no longer to be trusted."""
        if self._untold is not None:
            yield self._untold
            return
        untold = self._untold = []
        try:
            with self._store.commit():
                yield untold
        finally:
            self._untold = None
        for event in untold:
            self._publish(event)

    def change(self, **changes: Any) -> None:
        """Commit fields of the run's view, and its keeping."""
        for name in changes.keys() & {"error", "result", "warnings", "notes"}:
            masked = self._redactor.results.apply(changes[name])
            changes[name] = tuple(masked) if isinstance(changes[name], tuple) else masked
        with self.step():
            self.record.view = replace(self.record.view, **changes)
            self._store.save(self.record)

    def begin(self, actor: str, *, resumed: bool) -> None:
        self.tell("run_started", None, workflow=self.record.view.workflow, actor=actor, resumed=resumed)

    def finish(self, error: Refusal | None) -> None:
        status = "succeeded" if error is None else "cancelled" if error.code == "run_cancelled" else "failed"
        with self.step():
            self.record.keeping.states.clear()
            text, code = (str(error), error.code) if error else (None, None)
            notes = tuple(self.record.keeping.left)
            self.change(status=status, error=text, code=code, notes=notes, pauses=(), ended=time.time())
            self.tell("run_done", None, status=status, error=text)

    def reset(self, id: str, attempts: int = 0) -> None:
        node = self.nodes[id]
        with self.step():
            self._put(NodeView(id, node.kind, node.depends_on, attempts=attempts))

    def start(self, id: str, *, continued: bool = False) -> None:
        """A node that is `continued` after an answer is still on the same attempt."""
        node = self.nodes[id]
        attempts = node.attempts + (not continued)
        with self.step():
            self._put(replace(node, status="running", attempts=attempts, started=node.started or time.time()))
            self.tell("node_started", id, attempt=attempts, round=self.record.view.round)

    def end(
        self,
        id: str,
        status: NodeStatus,
        output: str = "",
        error: Refusal | None = None,
        session: str | None = None,
    ) -> None:
        mask = self._redactor.results.apply
        text, code = (mask(str(error)), error.code) if error else (None, None)
        node = replace(
            self.nodes[id],
            status=status,
            output=mask(output),
            error=text,
            code=code,
            session=session,
            ended=time.time(),
        )
        with self.step():
            self.flush(id)
            self._put(node)
            self.tell("node_done", id, status=status, error=text)

    def pause(self, id: str, name: str, message: str, state: Json) -> None:
        mask = self._redactor.results.apply
        pause = PauseView(name, secrets.token_hex(4), mask(message))
        with self.step():
            self.flush(id)
            self._put(replace(self.nodes[id], status="paused", ended=None))
            self.record.keeping.states[pause.pause_id] = mask(state)
            self.change(pauses=(*self.record.view.pauses, pause))
            self.tell("approval_awaiting", name, pause_id=pause.pause_id, message=pause.message)

    def resolve(self, pause: PauseView, **answer: str) -> Json:
        """Close a pause. Returns the state that its node left."""
        with self.step():
            state = self.record.keeping.states.pop(pause.pause_id)
            self.change(status="running", pauses=tuple(p for p in self.record.view.pauses if p != pause))
            self.tell("approval_resolved", pause.node, pause_id=pause.pause_id, **answer)
        return state

    def say(self, id: str | None, kind: Literal["chunk", "log", "warning"], text: str) -> None:
        if kind == "chunk":
            self._chunk(id or "", text)
        elif kind == "log":
            self._stream("node_log", id, text)
        elif text not in (warnings := self.record.view.warnings) and len(warnings) < MAX_WARNINGS:
            with self.step():
                self.change(warnings=(*warnings, text))
                self.tell("run_warning", id, text=text)

    def flush(self, id: str) -> None:
        if id in self._streams and (rest := self._streams.pop(id).finish()):
            self._stream("node_chunk", id, rest)

    def tell(self, type: EventType, node: str | None, weight: int = 0, /, **data: object) -> None:
        with self.step() as untold:
            self._seq += 1
            mask = self._redactor.records.apply
            masked = {key: value if key in _OWN_WORDS else mask(value) for key, value in data.items()}
            untold.append(Event(self.record.view.id, self._seq, time.time(), type, node, masked))
            self._store.add_event(self.record.key, untold[-1], weight)

    def _put(self, node: NodeView) -> None:
        self.nodes[node.id] = node
        if node.status in ENDED:
            self.outputs[node.id] = node.output
        else:
            self.outputs.pop(node.id, None)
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
        with self.step():
            self.tell(type, id, weight, text=text)
            self._droppable.append((self._seq, weight))
            self._weight += weight
            while self._weight > MAX_STREAMED:
                seq, dropped = self._droppable.popleft()
                self._weight -= dropped
                self._store.drop_event(self.record.key, seq)
