"""Decides which entries an agent's correction supersedes. It changes nothing."""

import time

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.memory.entries import RECALLED, USER, Entry, gist
from keelson_mcp.features.memory.store import MemoryStore


def outdated(store: MemoryStore, id: str, draft: Entry, scopes: list[str]) -> list[Entry]:
    """The evidence with this id and its equals, for a caller who sees `scopes`. Raises `Refusal`."""
    entry = store.get(id)
    if entry is None or entry.scope not in scopes:
        raise Refusal("unknown_memory", f"There is no memory {id[:100]!r}.", "Use an id from a recall.")
    if entry.standing == "instruction":
        message = f"{entry.id} is an instruction, and only the user can change one. Nothing was saved."
        remedy = f"Tell the user why it is wrong. They can run `keelson-mcp memory demote {entry.id}`."
        raise Refusal("not_evidence", message, remedy)
    if entry.standing != "evidence":
        latest = correction_of(store, entry)
        remedy = f"Supersede {latest.id}, which replaced it." if latest else "Leave out `supersedes`."
        raise Refusal("not_evidence", f"{entry.id} is already {entry.standing}. Nothing was saved.", remedy)
    if entry.scope == USER and draft.scope != USER:
        message = f"Every project recalls {entry.id}, so they all need its correction. Nothing was saved."
        raise Refusal("bad_arguments", message, 'Remember it with the scope "user".')
    if gist(entry.text) == gist(draft.text):
        raise Refusal("bad_arguments", f"The text says the same as {entry.id}.", "Write what is true now.")
    equals = (other for other in store.equals(entry) if other.scope in (entry.scope, draft.scope))
    return [entry, *(other for other in equals if other.standing == "evidence")]


def correction_of(store: MemoryStore, entry: Entry) -> Entry | None:
    """The last of the entries that superseded this one in turn, if agents still recall it."""
    latest, seen = entry, set[str]()  # An import can hold a cycle.
    while latest.standing == "superseded" and latest.id not in seen:
        seen.add(latest.id)
        following = store.get(latest.superseded_by or "")
        if following is None or following.scope not in (entry.scope, USER):
            return None
        latest = following
    return latest if latest.standing in RECALLED and not latest.is_stale(time.time()) else None
