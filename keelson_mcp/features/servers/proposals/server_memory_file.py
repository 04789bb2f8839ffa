"""server-memory's file as a set of facts, so that two copies of it can be merged. It does no I/O.

A fact is an entity, one observation of an entity, a relation, or any other line.
"""

import hashlib
import json
from dataclasses import dataclass

from keelson_mcp.contract.json import Json


@dataclass(frozen=True, slots=True)
class Fact:
    line: bytes
    entity: Json | None = None
    observations: tuple[object, ...] = ()


Facts = dict[str, Fact]
"""In the file's order, each under a digest of its meaning."""


def parse(content: bytes) -> Facts:
    facts: Facts = {}
    for line in filter(bytes.strip, content.splitlines()):
        try:
            item = json.loads(line)
        except (ValueError, RecursionError):
            item = None
        match item:
            case {"type": "entity", "name": str(name), "observations": list(observations)}:
                facts[_digest("entity", name, item.get("entityType"))] = Fact(line, item)
                facts |= {_digest("observation", name, o): Fact(line, item, (o,)) for o in observations}
            case _:
                facts[_digest("line", item or line.hex())] = Fact(line)
    return facts


def render(facts: Facts) -> bytes:
    """One line for each entity, which is kept as long as any fact of it is."""
    entities: dict[str, Json] = {}
    for fact in facts.values():
        if fact.entity:
            entity = entities.setdefault(fact.entity["name"], fact.entity | {"observations": []})
            entity["observations"] += fact.observations
    lines = [json.dumps(entity, separators=(",", ":"), ensure_ascii=False) for entity in entities.values()]
    # Half a surrogate pair becomes the JSON escape that it was read from.
    encoded = [line.encode(errors="backslashreplace") for line in lines]
    return b"\n".join([*encoded, *(fact.line for fact in facts.values() if not fact.entity)])


def merge(ours: Facts, originals: list[tuple[Facts, set[str]]]) -> Facts:
    """Apply each original's additions and deletions to `ours`. Each is paired with its earlier keys."""
    lost = {key for now, before in originals for key in before - now.keys()}
    gained = {key: fact for now, before in originals for key, fact in now.items() if key not in before}
    return {key: fact for key, fact in ours.items() if key not in lost} | gained


def _digest(*meaning: object) -> str:
    return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()[:32]
