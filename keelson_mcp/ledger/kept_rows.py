"""The rows that pruning kept because they are their project's newest.

Their ids are stored under a digest, which the pruning's checkpoint seals as its trace. So removing a kept
row is detected, as for any other row.
"""

import hashlib
import json
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import apsw

from keelson_mcp.contract.json import encode


def save(db: apsw.Connection, ids: Sequence[int]) -> str:
    """Store ascending ids, and return their digest. An empty list has an empty digest."""
    if not ids:
        return ""
    digest = hashlib.sha256(body := encode(list(ids))).hexdigest()
    db.execute("REPLACE INTO ledger_spared VALUES (?, ?)", (digest, body))
    return digest


def load(db: apsw.Connection, digest: str) -> list[int] | None:
    """None if the list was removed or edited."""
    if not digest:
        return []
    body = db.execute("SELECT ids FROM ledger_spared WHERE digest = ?", (digest,)).get
    return json.loads(body) if body and hashlib.sha256(body).hexdigest() == digest else None


def drop_others(db: apsw.Connection, digest: str) -> None:
    db.execute("DELETE FROM ledger_spared WHERE digest != ?", (digest,))


def between(ids: Sequence[int], first: int, last: int) -> Sequence[int]:
    return ids[bisect_left(ids, first) : bisect_right(ids, last)]
