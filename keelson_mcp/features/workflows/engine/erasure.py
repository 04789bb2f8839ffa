"""Erasing a forgotten memory's text from runs: their rows, and the files that they keep in the home."""

import contextlib
import os
import stat
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import apsw

from keelson_mcp.features.memory.passage import Passage
from keelson_mcp.features.workflows.engine.secret_values import FORGOTTEN
from keelson_mcp.features.workflows.engine.store import INPUTS, RunRecord, RunStore

MAX_FILE_BYTES = 64 * 1024 * 1024


def holders(db: apsw.Connection, passage: Passage) -> set[int]:
    """The keys of the runs whose rows hold a copy."""
    return {key for key, body in RunStore(db).bodies() if passage.is_in(body)}


def erase_rows(store: RunStore, record: RunRecord, passage: Passage) -> bool:
    """Whether there was any. No node may be given a value that has lost part of its text."""
    view, keeping, key = record.view, record.keeping, record.key
    fields = ("arguments", "inputs", "error", "warnings", "result")
    pauses = tuple(replace(pause, message=passage.erase(pause.message)) for pause in view.pauses)
    record.view = replace(
        view, pauses=pauses, **{name: passage.erase(getattr(view, name)) for name in fields}
    )
    keeping.states, found = passage.erase(keeping.states), record.view != view
    if (record.view.arguments, record.view.inputs) != (view.arguments, view.inputs):
        keeping.withheld[INPUTS] = [FORGOTTEN]
    with store.commit():
        for position, node in enumerate(store.nodes(key)):
            erased = replace(node, output=passage.erase(node.output), error=passage.erase(node.error))
            if erased != node:
                store.save_node(key, position, erased)
                found = True
            if erased.output != node.output:
                keeping.withheld[node.id] = [FORGOTTEN]
        weights = dict(store.weights(key))
        for event in store.events(record, 0, -1):
            if (data := passage.erase(event.data, ("text", "error", "message"))) != event.data:
                store.drop_event(key, event.seq)
                store.add_event(key, replace(event, data=data), weights[event.seq])
                found = True
        if view.status == "succeeded":  # Any other may go on, and needs its workflow as it was.
            origin = store.origin(key)
            store.save_origin(
                key, replace(origin, text=passage.erase(origin.text), files=passage.erase(origin.files))
            )
        store.save(record)
    return found


def erase_files(folders: Collection[Path], passage: Passage) -> bool:
    """From the text files in these folders. A node made them, so no link is followed."""
    found = False
    for top in filter(os.path.isdir, folders):
        for _, _, names, folder in os.fwalk(top):
            for name in names:
                with contextlib.suppress(OSError, UnicodeDecodeError):
                    found |= _erase_file(folder, name, passage)
    return found


def _erase_file(folder: int, name: str, passage: Passage) -> bool:
    with open(os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "r+b") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1 or status.st_size > MAX_FILE_BYTES:
            return False
        text = file.read().decode()
        if "\0" in text or not any(mark in text for mark in passage.marks):
            return False
        file.seek(0)
        file.write(passage.erase(text).encode())
        file.truncate()
    return True
