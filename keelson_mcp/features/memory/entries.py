"""An entry, and what makes two the same. Nothing here does I/O."""

import re
import unicodedata
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.memory import EntryType, Standing
from keelson_mcp.ledger.chain import label

RECALLED: tuple[Standing, ...] = ("evidence", "instruction")
HIDDEN: tuple[Standing, ...] = ("restricted", "rejected")
"""The standings with which the operator keeps a text from agents."""

USER = "user"
"""The user's scope. A project's is its id, which is an absolute path."""
MAX_TEXT = 10_000
MAX_NOTE = 2000
MAX_SECTION = 60
MAX_SOURCES = 20
MAX_SOURCE = 500
DAY = 86_400

_BREAKS = re.compile(r"\r\n?|[\x85\u2028\u2029]")
# Terminal sequences, and characters that a model reads but a reviewer does not see. Joiners stay.
_INVISIBLE = re.compile(
    r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2060-\u2069\ufeff"
    r"\ud800-\udfff\U000e0000-\U000e01ef]"
)
_STOP = re.compile(r"(?<=[\w)`'\"])[.,;:!。]$")
_PROSE = re.compile(r"[^\W\d_]+(?:['-][^\W\d_]+)*")
_FILLERS = frozenset({"the", "an", "please"})
_SPELLED_OUT = {"can't": "can not", "cannot": "can not", "won't": "will not"}


@dataclass(frozen=True)
class Entry:
    id: str
    scope: str
    type: EntryType
    text: str
    section: str
    """Its section of the notebook, or "" if it is not a note."""
    standing: Standing
    actor: str
    trace: str
    created: int
    updated: int
    """When it was last written or repeated. Times are seconds since the epoch."""
    repeats: int = 0
    sources: tuple[str, ...] = ()
    confidence: float | None = None
    expires: int | None = None
    superseded_by: str | None = None
    """The id of the entry that corrected it."""
    key: int = 0
    """Its row, once it is stored."""

    def is_stale(self, now: float) -> bool:
        return self.standing != "instruction" and self.expires is not None and self.expires <= now

    def shares_readers(self, other: "Entry") -> bool:
        """Whether some project sees both."""
        return self.scope == other.scope or USER in (self.scope, other.scope)

    def forgetting_erases(self, equal: "Entry") -> bool:
        """Whether an entry with the same words goes with this one. An instruction goes only by its own id."""
        return equal.scope == self.scope and equal.standing != "instruction"

    def for_agent(self) -> Json:
        """The standing is a field beside the text, and JSON quotes the text, so the text cannot claim one."""
        shown = {
            "standing": self.standing,
            "id": self.id,
            "type": self.type,
            "scope": USER if self.scope == USER else "project",
            "section": self.section or None,
            "actor": self.actor,
            "trace": self.trace,
            "updated": iso(self.updated),
            "confidence": self.confidence,
            "sources": list(self.sources) or None,
            "text": self.text,
        }
        return {name: value for name, value in shown.items() if value is not None}

    def for_operator(self) -> Json:
        shown = self.for_agent() | {"created": iso(self.created), "repeats": self.repeats}
        if self.expires is not None:
            shown["expires"] = iso(self.expires)
        if self.superseded_by:
            shown["superseded_by"] = self.superseded_by
        return shown if self.scope == USER else shown | {"project": self.scope}


def scope_of(project: Project | None) -> str:
    return label(project.id) if project else USER


def seen_from(project: Project | None) -> list[str]:
    return [scope_of(project), USER] if project else [USER]


def iso(seconds: float) -> str:
    return datetime.fromtimestamp(int(seconds), UTC).isoformat().replace("+00:00", "Z")


def visible(text: str) -> str:
    """The text as it is stored: what the operator reviews is all that a model will read."""
    return _INVISIBLE.sub("", _BREAKS.sub("\n", text)).strip()


def gist(text: str) -> bytes:
    """A hash that is equal for the same words in the same order, whatever their case, spacing and articles.

    Embeddings cannot detect a repeat, since "enable the cache" is close to "disable the cache".
    """
    words: list[str] = []
    for token in unicodedata.normalize("NFC", text).replace("\u2019", "'").split():
        word = _STOP.sub("", token)
        if not (_PROSE.fullmatch(word) and (word.isupper() or word[1:] == word[1:].lower())):
            words.append(word)  # A path, a flag or an identifier, whose case counts.
        elif not (word.lower() in _FILLERS or word == "a" or (word == "A" and not words)):
            word = word.lower()
            words += _SPELLED_OUT.get(word, re.sub("n't$", " not", word)).split()
    return sha256((" ".join(words) or text).encode()).digest()[:16]
