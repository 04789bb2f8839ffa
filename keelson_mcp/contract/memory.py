"""Memory, as workflows and chat use it. Each use is a tool call, nested under the given call."""

from typing import TYPE_CHECKING, Literal, Protocol

from keelson_mcp.contract.json import Json

if TYPE_CHECKING:  # The CLI reads the types here, and must not load asyncio for them.
    from keelson_mcp.contract.tool import Call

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
Standing = Literal["evidence", "instruction", "restricted", "rejected"]
Scope = Literal["project", "user"]
Verb = Literal["remember", "recall", "note"]
MAX_QUERY = 2000
MAX_RECALLED = 50


class Memories(Protocol):
    async def use(self, call: "Call", verb: Verb, /, **arguments: object) -> Json:
        """Call a memory tool, omitting arguments that are None, and return its value. Raises `Refusal`."""

    async def briefing(self, call: "Call") -> str:
        """The notebook and the promoted entries, for a system prompt, or "". Raises `Refusal`."""
