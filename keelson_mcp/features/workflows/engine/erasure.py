"""Erases a forgotten memory's text from the rows of runs, and from their files in the home."""

import asyncio
import contextlib
import os
import stat
from collections.abc import Callable, Collection, Container
from dataclasses import replace
from functools import partial

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.database.connection import read
from keelson_mcp.features.memory.text_copies import Passage
from keelson_mcp.features.workflows.engine.logs import edit_logs
from keelson_mcp.features.workflows.engine.secret_values import FORGOTTEN
from keelson_mcp.features.workflows.engine.store import INPUTS, RunRecord, RunStore
from keelson_mcp.features.workflows.workspace.folders import Folders
from keelson_mcp.system.terminal_text import without_escapes

MAX_FILE_BYTES = 64 * 1024 * 1024


async def erase(
    core: Core,
    passage: Passage,
    traces: Collection[str],
    active: Container[str],
    unload: Callable[[str], object],
) -> int:
    """Erase the text from every project's runs, and return how many held it. `active` runs are not edited.

    `unload` is called with the id of each run whose rows are edited.
    """
    keys = await read(core.ledger.path, lambda db: {k for k, b in RunStore(db).bodies() if passage.is_in(b)})
    store, erased = RunStore(core.db), set[str]()
    records = store.latest(None, True, -1)
    for record in records:
        id = record.view.id
        if record.key in keys or record.view.trace in traces:
            if id in active:
                message = f"The memory is hidden, but not erased: the run {id} is still using it."
                remedy = f"Let it end, or run `keelson-mcp workflow cancel {id}`. Then forget again."
                raise Refusal("run_busy", message, remedy)
            unload(id)
            if _erase_rows(store, record, passage):
                erased.add(id)
    for id in (record.view.id for record in records):
        # A run that held the text may have split it, as a fan-out over its lines does.
        marks, folders = passage.lines if id in erased else passage.marks, Folders.of(core.home, id)
        if id not in active and await asyncio.to_thread(_erase_files, folders, passage, marks):
            erased.add(id)
    return len(erased)


def _erase_rows(store: RunStore, record: RunRecord, passage: Passage) -> bool:
    """Return whether anything was erased. Edited values are marked, so that no node is given them."""
    view, state, key = record.view, record.state, record.key
    fields = ("arguments", "inputs", "error", "warnings", "result")
    pauses = tuple(replace(pause, message=passage.erase(pause.message)) for pause in view.pauses)
    changes = {name: passage.erase(getattr(view, name)) for name in fields}
    record.view = replace(view, pauses=pauses, **changes)
    state.pause_states, found = passage.erase(state.pause_states), record.view != view
    if (record.view.arguments, record.view.inputs) != (view.arguments, view.inputs):
        state.withheld[INPUTS] = [FORGOTTEN]
    with store.commit():
        for position, node in enumerate(store.nodes(key)):
            erased = replace(node, output=passage.erase(node.output), error=passage.erase(node.error))
            if erased != node:
                store.save_node(key, position, erased)
                found = True
            if erased.output != node.output:
                state.withheld[node.id] = [FORGOTTEN]
        for item, marks in store.items.all(key):
            texts = {name: passage.erase(getattr(item, name)) for name in ("value", "output", "error")}
            if (edited := replace(item, **texts)) != item:
                store.items.save(key, edited, marks if edited.output == item.output else [FORGOTTEN])
                found = True
        weights = dict(store.weights(key))
        for event in store.events(record, 0, -1):
            if (data := passage.erase(event.data, ("text", "error", "message"))) != event.data:
                store.drop_event(key, event.seq)
                store.add_event(key, replace(event, data=data), weights[event.seq])
                found = True
        if view.status == "succeeded":  # Any other run can continue, and needs its workflow unchanged.
            origin = store.origin(key)
            text, files = passage.erase(origin.text), passage.erase(origin.files)
            store.save_origin(key, replace(origin, text=text, files=files))
        store.save(record)
    return found


def _erase_files(folders: Folders, passage: Passage, marks: Collection[str]) -> bool:
    """Erase from the text files that hold a mark. Nodes wrote these folders, so links are not followed."""
    found = edit_logs(folders.logs, partial(_erase_printed, passage, marks))
    for top in filter(os.path.isdir, (folders.artifacts, folders.scratch, folders.home, folders.given)):
        for _, _, names, folder in os.fwalk(top):
            for name in names:
                with contextlib.suppress(OSError, UnicodeDecodeError):
                    found |= _erase_file(folder, name, passage, marks)
    return found


def _erase_printed(passage: Passage, marks: Collection[str], text: str) -> str:
    """Colour codes can split a copy, as `grep --color` does. Such a line loses its colours."""

    def holds_copy(part: str) -> bool:
        return any(mark in part for mark in marks)

    if not (holds_copy(text) or holds_copy(without_escapes(text))):
        return text
    lines = passage.erase(text).split("\n")
    for at, line in enumerate(lines):
        if "\x1b" in line and (erased := passage.erase(plain := without_escapes(line))) != plain:
            lines[at] = erased
    return "\n".join(lines)


def _erase_file(folder: int, name: str, passage: Passage, marks: Collection[str]) -> bool:
    with open(os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "r+b") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1 or status.st_size > MAX_FILE_BYTES:
            return False
        text = file.read().decode()
        if "\0" in text or not any(mark in text for mark in marks):
            return False
        file.seek(0)
        file.write(passage.erase(text).encode())
        file.truncate()
    return True
