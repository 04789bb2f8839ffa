"""Keeps hosts that mount each other, or themselves, from listing each other's tools in a loop.

A host marks every item that it gets from another keelson-mcp, and drops the items that have its own mark.
"""

import hashlib
import os
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.connection import ConnectionListener, Unavailable
from keelson_mcp.protocol import versions
from keelson_mcp.protocol.framing import Malformed

VIA_KEY = "keelson-mcp/via"
_LISTS = ("tools", "prompts", "resources", "resourceTemplates")


def host_mark(home: Path) -> str:
    """The mark stays the same across restarts, since stored catalogs contain it."""
    return hashlib.sha256(os.fsencode(f"{os.uname().nodename} {home} {home.stat().st_ino}")).hexdigest()[:12]


class LoopGuard:
    """A listener that passes everything on, and changes only another keelson-mcp's lists and instructions."""

    def __init__(self, listener: ConnectionListener, mark: str) -> None:
        self._listener = listener
        self._mark = mark
        self._is_host = False

    def receive(self, message: Json | Malformed, related: int | None = None) -> None:
        if isinstance(message, dict) and isinstance(result := message.get("result"), dict):
            self._is_host |= (versions.server_info(result) or {}).get("name") == "keelson-mcp"
            if self._is_host:
                self._mark_result(result)
        self._listener.receive(message, related)

    def _mark_result(self, result: Json) -> None:
        for kind in _LISTS:
            if isinstance(items := result.get(kind), list):
                result[kind] = [marked for item in items if (marked := self._marked(_object(item)))]
        if isinstance(text := result.get("instructions"), str):
            result["instructions"] = "" if self._mark in text else f"{text}\n<!-- via {self._mark} -->"

    def _marked(self, item: Json) -> Json | None:
        meta = _object(item.get("_meta"))
        via = str(meta.get(VIA_KEY, "")).split()
        return None if self._mark in via else item | {"_meta": meta | {VIA_KEY: " ".join([*via, self._mark])}}

    def fail(self, id: object, why: Refusal | Unavailable) -> None:
        self._listener.fail(id, why)

    def lost(self, why: Refusal) -> None:
        self._listener.lost(why)


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}
