"""Lists and searches entries for the operator, who also sees those that no agent recalls."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.memory import Standing
from keelson_mcp.core import Core
from keelson_mcp.database.connection import read
from keelson_mcp.features.memory.entries import visible
from keelson_mcp.features.memory.index import MemoryIndex
from keelson_mcp.features.memory.ranking import age_weight
from keelson_mcp.features.memory.store import MemoryStore

MAX_RANKED = 100


@dataclass(frozen=True)
class Found:
    ids: list[str]
    note: str = ""
    """How the search fell short, if it did."""


async def newest(
    core: Core, scopes: Sequence[str] | None, standing: Standing | None, words: Sequence[str] = ()
) -> list[str]:
    """The ids. This may read every row, so it runs in a thread."""
    return await read(core.ledger.path, lambda db: MemoryStore(db).newest_ids(scopes, standing, words))


async def search(
    core: Core,
    index: MemoryIndex,
    caller: Caller,
    query: str,
    scopes: Sequence[str] | None,
    standing: Standing | None,
) -> Found:
    """The entries that hold every word, then the rest of what `recall` would find.

    The index lacks the entries that agents may not recall, so those are found only by their words.
    """
    store, now = MemoryStore(core.db), time.time()

    def weigh(ids: list[str]) -> dict[str, float]:
        return {e.id: age_weight(e, now) for e in store.by_ids(ids) if standing in (None, e.standing)}

    partitions = scopes or await read(core.ledger.path, lambda db: MemoryStore(db).scopes())
    hits = await index.search(query, partitions, MAX_RANKED, weigh, env=caller.env)
    exact = dict.fromkeys(await newest(core, scopes, standing, visible(query).casefold().split()))
    ids = list(dict.fromkeys([*(id for id in hits.ids if id in exact), *exact, *hits.ids]))
    cut = f"Entries that lack one of the words are listed only if they are among the best {MAX_RANKED}."
    return Found(ids, f"{hits.note} {cut if len(hits.ids) == MAX_RANKED else ''}".strip())
