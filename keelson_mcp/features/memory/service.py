"""Writes, searches, reviews and forgets entries. The rows and the index change in one transaction.

Only what agents may recall is in the index, so a hidden or superseded entry takes no place in a search.
"""

import asyncio
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.memory import MAX_QUERY, EntryType, Scope, Standing
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.database.connection import read, transaction
from keelson_mcp.embeddings.score_fusion import Hits
from keelson_mcp.features.memory import corrections, entries, erasure, prompt
from keelson_mcp.features.memory.entries import (
    DAY,
    HIDDEN,
    RECALLED,
    USER,
    Entry,
    scope_of,
    seen_from,
    visible,
)
from keelson_mcp.features.memory.index import MemoryIndex
from keelson_mcp.features.memory.ranking import age_weight
from keelson_mcp.features.memory.store import MemoryStore
from keelson_mcp.features.memory.text_copies import Passage
from keelson_mcp.ledger import prune
from keelson_mcp.ledger.chain import label

MAX_NOTES = 100
_BATCH = 20


class MemoryService:
    def __init__(self, core: Core, index: MemoryIndex) -> None:
        self.store = MemoryStore(core.db)
        self.changes = 0
        """It grows whenever a page would look different."""
        self._core, self._index = core, index

    async def remember(
        self,
        call: Call,
        text: str,
        type: EntryType,
        scope: Scope | None,
        *,
        section: str = "",
        sources: Sequence[str] = (),
        confidence: float | None = None,
        stale_days: int | None = None,
        supersedes: str | None = None,
    ) -> Json:
        project, now = call.caller.project, int(time.time())
        if scope == "project" and project is None:
            remedy = 'Remember it with the scope "user". Over HTTP, add ?project=NAME to the address.'
            raise Refusal("no_project", "This connection has no project to keep it in.", remedy)
        place = USER if scope == "user" else scope_of(project)
        who = label(call.caller.actor), label(call.trace)
        draft = Entry(
            "", place, type, text, section, "evidence", *who, now, now, 0, tuple(sources), confidence
        )
        draft = self.checked(replace(draft, expires=stale_days and now + stale_days * DAY))
        scopes = seen_from(project)
        outdated = corrections.outdated(self.store, supersedes, draft, scopes) if supersedes else []
        with transaction(self.store.db):
            match = self._find_duplicate(draft, scopes)
            if match and match.standing == "superseded":
                latest = corrections.correction_of(self.store, match)
                if latest is None or latest in outdated:
                    match = self._relabel(match, "evidence", call.caller)
            entry = self._merge(match, draft) if match else self._add(draft, call.caller)
            self.store.touch([entry], "wrote", call)
            # A correction that nobody can recall must not take the place of anything.
            outdated = outdated if entry.standing in RECALLED else []
            for old in outdated:
                self.store.update(self._relabel(old, "superseded", call.caller), superseded_by=entry.id)
            self.store.touch(outdated, "superseded", call)
        self.changes += 1
        scope = "user" if entry.scope == USER else "project"
        answer = {"id": entry.id, "scope": scope, "standing": entry.standing, "merged": match is not None}
        if supersedes:
            answer["superseded"] = [old.id for old in outdated]
        return answer if entry.standing in RECALLED else answer | {"note": self._why_not_recalled(entry)}

    def _why_not_recalled(self, entry: Entry) -> str:
        if latest := corrections.correction_of(self.store, entry):
            return f"{latest.id} corrected this memory, so no agent will recall it unless you supersede that."
        return f"The user has {entry.standing} this memory, so no agent will recall it."

    def checked(self, draft: Entry) -> Entry:
        """The entry as it may be stored. Raises `Refusal`, which never quotes it."""
        _check_length("The text", draft.text, entries.MAX_NOTE if draft.section else entries.MAX_TEXT)
        _check_length("The section's name", draft.section, entries.MAX_SECTION)
        if len(draft.sources) > entries.MAX_SOURCES:
            raise Refusal("bad_arguments", f"A memory has at most {entries.MAX_SOURCES} sources.")
        for source in draft.sources:
            _check_length("A source", source, entries.MAX_SOURCE)
        for text in (draft.text, draft.section, *draft.sources):
            for form in {text, visible(text)}:
                if category := self._core.redactor.contains_secret(form):
                    message = f"It holds what looks like a secret ({category}), so it was not kept."
                    raise Refusal("contains_secret", message, "Say where the secret is kept, not what it is.")
        if not (text := visible(draft.text)):
            raise Refusal("bad_arguments", "The text is empty.")
        section = " ".join(visible(draft.section).split())
        return replace(draft, text=text, section=section, sources=tuple(map(visible, draft.sources)))

    def _find_duplicate(self, draft: Entry, scopes: Sequence[str]) -> Entry | None:
        """Find the entry that a draft repeats. One that the operator hid matches in any section or scope."""
        matches = self.store.duplicates(draft.text)
        hidden = (match for match in matches if match.standing in HIDDEN and match.scope in scopes)
        same = next((m for m in matches if (m.scope, m.section) == (draft.scope, draft.section)), None)
        return same if same and same.standing in RECALLED else next(hidden, same)

    def _merge(self, match: Entry, draft: Entry) -> Entry:
        if match.standing != "evidence":
            return self.store.update(match, repeats=match.repeats + 1)
        return self.store.update(
            match,
            repeats=match.repeats + 1,
            updated=draft.updated,
            expires=match.expires and draft.expires and max(match.expires, draft.expires),
            sources=tuple(dict.fromkeys(match.sources + draft.sources))[: entries.MAX_SOURCES],
        )

    def _add(self, draft: Entry, caller: Caller) -> Entry:
        while not draft.id or self.store.has(draft.id):
            draft = replace(draft, id=os.urandom(5).hex())
        if draft.standing == "instruction":
            self._core.instructions_changed.fire()
        if draft.standing in RECALLED:
            self._index.put(draft.id, draft.text, draft.scope, env=caller.env)
        return self.store.insert(draft)

    async def restore(self, drafts: Sequence[Entry], caller: Caller) -> Json:
        """Add entries that have been `checked`, skipping those that exist."""
        self._require_room(
            [d for d in drafts if d.standing == "instruction" and not self._find_duplicate(d, ())]
        )
        added: list[Entry] = []
        stored_ids: dict[str, str] = {}
        for start in range(0, len(drafts), _BATCH):
            with transaction(self.store.db):
                for draft in drafts[start : start + _BATCH]:
                    if (entry := self._find_duplicate(draft, ())) is None:
                        added.append(entry := self._add(draft, caller))
                    stored_ids[draft.id] = entry.id
            self.changes += 1
            await asyncio.sleep(0)
        with transaction(self.store.db):
            for entry in added:
                if entry.superseded_by in stored_ids:  # Its correction may have been given a new id.
                    self.store.update(entry, superseded_by=stored_ids[entry.superseded_by])
        instructions = sum(entry.standing == "instruction" for entry in added)
        return {"added": len(added), "known": len(drafts) - len(added), "instructions": instructions}

    async def recall(
        self, call: Call, query: str, type: EntryType | None, limit: int, days: int | None
    ) -> Json:
        answer: Json = {"notice": prompt.NOTICE}
        if query.strip():
            found, hits = await self.search(call.caller, query, limit, type, days)
            shown = prompt.within(found, prompt.RECALL_CHARACTERS)
            cut = f"{len(found) - len(shown)} more were too long to include." if shown != found else ""
            answer["search"] = hits.mode
            if note := f"{hits.note} {cut}".strip():
                answer["note"] = note
        else:
            shown = self.briefing(call.caller.project)
        self.store.touch(shown, "recalled", call)
        self.changes += 1
        return answer | {"items": [entry.for_agent() for entry in shown]}

    async def search(
        self, caller: Caller, query: str, limit: int, type: EntryType | None = None, days: int | None = None
    ) -> tuple[list[Entry], Hits]:
        """What an agent would recall, best first."""
        _check_length("The query", query, MAX_QUERY)
        scopes, now = seen_from(caller.project), time.time()
        since = now - days * DAY if days else 0
        found: dict[str, Entry] = {}

        def weigh(ids: list[str]) -> dict[str, float]:
            found.clear()
            found.update((entry.id, entry) for entry in self.store.by_ids(ids))
            return {
                entry.id: age_weight(entry, now)
                for entry in found.values()
                if entry.standing in RECALLED and type in (None, entry.type)
                if entry.updated >= since and not entry.is_stale(now)
            }

        hits = await self._index.search(query, scopes, limit, weigh, env=caller.env)
        return [found[id] for id in hits.ids], hits

    def briefing(self, project: Project | None) -> list[Entry]:
        """The notebook, by section and oldest first, then the instructions."""
        now = time.time()
        newest = (note for note in self.store.notes(scope_of(project), MAX_NOTES) if not note.is_stale(now))
        notes = prompt.within(newest, prompt.NOTEBOOK_CHARACTERS)[::-1]
        notes.sort(key=lambda note: note.section)
        return notes + self.store.instructions(seen_from(project))[::-1]

    def set_standing(self, id: str, standing: Standing, caller: Caller) -> Json:
        """Hiding an entry hides its equals too, or agents would still read the text."""
        entry = self.store.find(id)
        if standing == "instruction" and entry.standing != standing:
            self._require_room([entry])
        equals = [e for e in self.store.equals(entry) if standing in HIDDEN and e.standing not in HIDDEN]
        with transaction(self.store.db):
            for each in (entry, *equals):
                self._relabel(each, standing, caller)
        self.changes += 1
        return {"id": entry.id, "standing": standing, "also": _standings(equals)}

    def _relabel(self, entry: Entry, standing: Standing, caller: Caller) -> Entry:
        """Call this inside a transaction."""
        if "instruction" in (entry.standing, standing):
            self._core.instructions_changed.fire()
        if standing not in RECALLED:
            self._index.delete(entry.id)
            return self.store.update(entry, standing=standing)
        if entry.standing not in RECALLED:
            self._index.put(entry.id, entry.text, entry.scope, env=caller.env)
        return self.store.update(entry, standing=standing, superseded_by=None)

    def _require_room(self, promoted: Sequence[Entry]) -> None:
        """Every instruction goes into every prompt, so they are bounded here and none is dropped there."""
        limit = prompt.INSTRUCTION_CHARACTERS
        for scope in {entry.scope for entry in promoted}:
            held = [*self.store.instructions([scope]), *(e for e in promoted if e.scope == scope)]
            if sum(len(entry.text) for entry in held) > limit:
                message = f"The instructions of {scope} would be over their limit of {limit:,} characters."
                remedy = "Make room with `keelson-mcp memory demote ID`."
                raise Refusal("too_many_instructions", message, remedy)

    async def forget(self, id: str, caller: Caller) -> Json:
        """Erase an entry everywhere, with its equals in its scope, except those that are instructions.

        The rows go last, so that an interrupted `forget` can be repeated.
        """
        entry = self.store.find(id)
        same = [entry, *filter(entry.forgetting_erases, self.store.equals(entry))]
        with transaction(self.store.db):
            for match in same:
                self._relabel(match, "rejected", caller)
        self.changes += 1
        texts = [match.text for match in same]
        passage = Passage([*texts, *self._core.redactor.records.apply(texts)])
        traces = {touch["trace"] for match in same for touch in self.store.touches(match)}
        erased: dict[str, int] = {}
        for feature in self._core.features:
            if isinstance(feature, erasure.Eraser):
                erased |= await feature.erase(passage, traces)
        erased["results"] = await self._core.large_results.erase(
            [*passage.marks, *(match.id for match in same)]
        )
        erased["previews"] = 0
        for match in same:
            erased["previews"] += await self._erase_previews(match, passage)
            self.store.delete(match)
        self.changes += 1
        await prune.require_empty_log(self._core.ledger, "The memory is forgotten")
        counts = {f"erased_{name}": count for name, count in erased.items()}
        kept = _standings(self.store.duplicates(entry.text))
        return {"id": entry.id, "forgotten": [match.id for match in same], "kept": kept, **counts}

    async def _erase_previews(self, entry: Entry, passage: Passage) -> int:
        erased, seen = 0, None
        while (touches := self.store.touches(entry)) != seen:  # It may be written again meanwhile.
            seen = touches
            find = partial(erasure.ledger_rows, entry=entry, touches=touches, passage=passage)
            erased += await prune.erase(self._core.ledger, await read(self._core.ledger.path, find))
        return erased


def _standings(found: Sequence[Entry]) -> dict[str, Standing]:
    return {entry.id: entry.standing for entry in found}


def _check_length(what: str, text: str, limit: int) -> None:
    if len(text) > limit:
        message = f"{what} has {len(text):,} characters, and the limit is {limit:,}."
        raise Refusal("bad_arguments", message, "Shorten it.")
