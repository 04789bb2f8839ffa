"""Runs, their nodes and their events in `host.db`.

Bodies are ASCII JSON, so that any text and any path survives. Callers mask what they store.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import apsw

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.json import Json, decode, encode, to_text
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database import project_quota
from keelson_mcp.database.connection import refusal_for, transaction
from keelson_mcp.features.workflows.engine.item_store import ItemStore
from keelson_mcp.features.workflows.engine.views import Event, NodeView, PauseView, RunFilter, RunView
from keelson_mcp.features.workflows.format.definition import Workflow
from keelson_mcp.features.workflows.format.loader import prepare

KEPT_PER_PROJECT = 200
KEPT_IN_ALL = 2000
INPUTS, RESULT = "$inputs", "$result"
_STORED_KEYS = {"location": "site", "leftovers": "left", "pause_states": "states"}
"""The fields of `EngineState` that are stored under another name."""
_IN_PROFILE = "(?4 IS NULL OR json_extract(CAST(keeping AS TEXT), '$.profile') = ?4)"
"""A caller with a profile has only that profile's runs. Others may hold what is outside it."""
_UNFINISHED = "status IN ('running', 'paused')"
_MATCHES = """instr(lower(workflow), lower(?1)) AND (?2 IS NULL OR status = ?2)
    AND (?3 = '' OR instr(lower(json_extract(CAST(view AS TEXT), '$.checkout')), lower(?3)))
    AND (?4 = '' OR instr(lower(json_extract(CAST(view AS TEXT), '$.actor')), lower(?4)))"""
_FIELDS = {key: name for name, key in _STORED_KEYS.items()}


@dataclass(frozen=True)
class Origin:
    """What a run started with. Later changes to the files affect it only when it is resumed."""

    text: str
    files: Mapping[str, str]
    provider: str | None
    git_dirs: Sequence[str]
    intent: int | None
    depth: int
    path: str | None = None
    """The workflow's file. Older rows lack this and `given`."""
    given: Sequence[str] | None = None
    """The names of the inputs that the caller gave. The others have their defaults."""

    def load_workflow(self) -> Workflow:
        return prepare(self.text, self.files)


@dataclass
class EngineState:
    """The part of a run's state that only the engine reads. It is stored in the column `keeping`."""

    root: str
    """The outermost of the runs that started one another. They share their locks."""
    lock: str | None
    location: Json | None = None
    leftovers: Sequence[str] = ()
    """Notes on what the workspace kept when it was last closed."""
    succeeded: bool = False
    """Set before the workspace is cleaned up, after which the run cannot be resumed."""
    pause_states: dict[str, Json] = field(default_factory=dict)
    """The state that each paused node saved, by pause id."""
    callers: Sequence[str] = ()
    """The caller chains of those who resumed the run, then of the caller that started it."""
    agent: str | None = None
    profile: str | None = None
    """With `agent`, the caller's limits, which bind the run's nodes."""
    variables: dict[str, str] = field(default_factory=dict)
    """The run variables as first found, so that nodes before and after a pause or a resume agree."""
    withheld: dict[str, list[str]] = field(default_factory=dict)
    """The marks of the secrets removed from each value, by node id, `INPUTS` or `RESULT`."""


@dataclass
class RunRecord:
    key: int
    view: RunView
    """Without its nodes."""
    state: EngineState

    def project(self, origin: Origin) -> Project | None:
        id, checkout = self.view.project, self.view.checkout
        return Project(id, Path(checkout), tuple(map(Path, origin.git_dirs))) if id and checkout else None


class RunStore:
    """Use it on the event loop. Make every write inside `commit`, but write no ledger row there."""

    def __init__(self, db: apsw.Connection) -> None:
        self._db = db
        self._execute = db.cursor().execute
        self.items = ItemStore(db)

    @contextmanager
    def commit(self) -> Iterator[None]:
        try:
            with transaction(self._db):
                yield
        except apsw.Error as error:
            raise refusal_for(Path(self._db.filename), error) from error

    def add(self, view: RunView, state: EngineState, origin: Origin) -> RunRecord:
        self._execute(
            "INSERT INTO runs (id, project, workflow, status, view, keeping) VALUES (?, ?, ?, '', x'', x'')",
            (view.id, _blob(view.project), view.workflow),
        )
        record = RunRecord(self._db.last_insert_rowid(), replace(view, nodes=()), state)
        self.save_origin(record.key, origin)
        self.save(record)
        for position, node in enumerate(view.nodes):
            self.save_node(record.key, position, node)
        return record

    def save(self, record: RunRecord) -> None:
        view = vars(record.view) | {"pauses": [vars(pause) for pause in record.view.pauses]}
        state = {_STORED_KEYS.get(name, name): value for name, value in vars(record.state).items()}
        self._execute(
            "UPDATE runs SET status = ?, ended = ?, view = ?, keeping = ? WHERE key = ?",
            (record.view.status, record.view.ended, encode(view), encode(state), record.key),
        )

    def save_origin(self, key: int, origin: Origin) -> None:
        self._execute("REPLACE INTO run_origins VALUES (?, ?)", (key, encode(vars(origin))))

    def save_node(self, key: int, position: int, node: NodeView) -> None:
        self._execute("REPLACE INTO run_nodes VALUES (?, ?, ?)", (key, position, encode(vars(node))))

    def replace_nodes(self, key: int, nodes: Iterable[NodeView]) -> None:
        self._execute("DELETE FROM run_nodes WHERE run = ?", (key,))
        for position, node in enumerate(nodes):
            self.save_node(key, position, node)

    def add_event(self, key: int, event: Event, weight: int) -> None:
        body = encode((event.at, event.type, event.node, event.data))
        self._execute("INSERT INTO run_events VALUES (?, ?, ?, ?)", (key, event.seq, weight, body))

    def drop_event(self, key: int, seq: int) -> None:
        self._execute("DELETE FROM run_events WHERE run = ? AND seq = ?", (key, seq))

    def drop(self, key: int) -> None:
        self._execute("DELETE FROM runs WHERE key = ?", (key,))

    def find(self, id: str, project: str | None, everywhere: bool, profile: str | None = None) -> RunRecord:
        """Return the only run whose id starts with `id`, or raise `Refusal`."""
        prefix, found = id.strip().lower(), []
        if re.fullmatch(r"[0-9a-f]+", prefix):
            where = f"id >= ?1 AND id < ?1 || '~' AND (?2 OR project IS ?3) AND {_IN_PROFILE} LIMIT 3"
            found = self._records(where, prefix, everywhere, _blob(project), profile)
        if not found:
            message = f"There is no run {id[:100]!r}{'' if everywhere else ' in this project'}."
            raise Refusal("unknown_run", message, "`keelson-mcp workflow runs` lists the runs.")
        if found[1:]:
            message = f"Several runs start with {prefix}: {', '.join(record.view.id for record in found)}."
            raise Refusal("bad_arguments", message, "Give more of the id.")
        return found[0]

    def latest(
        self, project: str | None, everywhere: bool, limit: int, profile: str | None = None
    ) -> list[RunRecord]:
        """The newest `limit` runs, and every older one that has not ended."""
        visible = f"(?1 OR project IS ?2) AND {_IN_PROFILE}"
        newest = f"SELECT key FROM runs WHERE {visible} ORDER BY key DESC LIMIT ?3"
        where = f"{visible} AND ({_UNFINISHED} OR key IN ({newest})) ORDER BY key DESC"
        return self._records(where, everywhere, _blob(project), limit, profile)

    def search(self, wanted: RunFilter, offset: int, limit: int) -> tuple[list[RunRecord], int]:
        """A page of the matching runs, unfinished and then newest first, and how many match in all."""
        values = wanted.workflow, wanted.status, wanted.checkout, wanted.actor
        total = self._db.execute(f"SELECT count(*) FROM runs WHERE {_MATCHES}", values).get
        page = f"{_MATCHES} ORDER BY {_UNFINISHED} DESC, key DESC LIMIT ?5 OFFSET ?6"
        return self._records(page, *values, limit, offset), total

    def children(self, parent: RunRecord) -> list[RunRecord]:
        """The runs that its nodes started, newest first."""
        id = parent.view.id
        mentioning = self._records("key > ? AND instr(view, ?) ORDER BY key DESC", parent.key, id.encode())
        return [record for record in mentioning if record.view.parent == id]

    def unfinished(self) -> list[RunRecord]:
        return self._records(_UNFINISHED)

    def any_unfinished(self) -> bool:
        return bool(self._db.execute(f"SELECT EXISTS (SELECT 1 FROM runs WHERE {_UNFINISHED})").get)

    def surplus(self) -> list[RunRecord]:
        """The ended runs that are too old to keep."""
        query = "SELECT key, project FROM runs WHERE ended NOT NULL ORDER BY ended DESC"
        ended: list[Any] = self._db.execute(query).fetchall()
        entries = ((key, project, 0) for key, project in ended)
        keys = project_quota.surplus(entries, each=KEPT_PER_PROJECT, in_all=KEPT_IN_ALL)
        return self._records("key IN (SELECT value FROM json_each(?))", to_text(keys))

    def origin(self, key: int) -> Origin:
        body = decode(self._db.execute("SELECT body FROM run_origins WHERE run = ?", (key,)).get)
        body.pop("worktree", None)  # Older rows have it, as null.
        return Origin(**body)

    def nodes(self, key: int) -> list[NodeView]:
        rows = self._db.execute("SELECT body FROM run_nodes WHERE run = ? ORDER BY position", (key,))
        bodies = (decode(body) for (body,) in rows)
        return [NodeView(**body | {"depends_on": tuple(body["depends_on"])}) for body in bodies]

    def events(self, record: RunRecord, after: int, limit: int) -> list[Event]:
        query = "SELECT seq, body FROM run_events WHERE run = ? AND seq > ? ORDER BY seq LIMIT ?"
        rows = self._db.execute(query, (record.key, after, limit))
        return [Event(record.view.id, seq, *decode(body)) for seq, body in rows]

    def bodies(self) -> Iterator[tuple[int, bytes]]:
        """All the JSON that is stored, each with its run's key."""
        parts = (f"SELECT run, body FROM run_{table}" for table in ("origins", "nodes", "items", "events"))
        return iter(self._db.execute(" UNION ALL ".join(("SELECT key, view FROM runs", *parts))))

    def weights(self, key: int) -> list[tuple[int, int]]:
        """The number and the weight of each of a run's events."""
        return list(self._db.execute("SELECT seq, weight FROM run_events WHERE run = ? ORDER BY seq", (key,)))

    def _records(self, where: str, *values: str | int | bytes | None) -> list[RunRecord]:
        rows = self._db.execute(f"SELECT key, view, keeping FROM runs WHERE {where}", values)
        return [RunRecord(key, _view(decode(view)), _state(decode(state))) for key, view, state in rows]


def _state(body: Json) -> EngineState:
    return EngineState(**{_FIELDS.get(key, key): value for key, value in body.items()})


def _view(body: Json) -> RunView:
    body |= {name: tuple(body[name]) for name in ("warnings", "notes", "nodes")}
    body["despite"] = tuple(body.get("despite", ()))
    body["pauses"] = tuple(PauseView(**pause) for pause in body["pauses"])
    return RunView(**body)


def _blob(project: str | None) -> bytes | None:
    return None if project is None else os.fsencode(project)
