"""The kinds of memory entries, and the limits of a recall."""

from typing import Literal

EntryType = Literal[
    "decision",
    "output",
    "lesson",
    "constraint",
    "open_question",
    "failure",
    "artifact_reference",
    "work_log",
]
Standing = Literal["evidence", "instruction", "restricted", "rejected", "superseded"]
Scope = Literal["project", "user"]
Verb = Literal["remember", "recall", "note"]
MAX_QUERY = 2000
MAX_RECALLED = 50
