"""The description of a denial, and the log of one process's denials."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from keelson_mcp.guardian.profile import Grant

MAX_KEPT = 64
FileAction = Literal["read", "list", "write", "create", "mkdir", "remove", "change", "run"]
_VERBS = {
    "read": "reading",
    "list": "listing",
    "write": "writing",
    "create": "creating",
    "mkdir": "creating",
    "remove": "removing",
    "change": "changing",
    "run": "running",
    "connect": "connecting to",
}


@dataclass(frozen=True, slots=True)
class Denial:
    action: FileAction | Literal["connect", "network", "other"]
    subject: str
    """A real path. For `network` and `other`, what was tried, in words."""
    options: tuple[str, ...] = ()
    """For `network`, the options of `keelson-mcp grant` that allow it."""
    probe: bool = False
    """Programs try this and work without it, so it is reported only if the work failed."""
    guarded: bool = False
    """It lies in a grant, and is closed because it runs unasked or holds secrets."""

    @property
    def what(self) -> str:
        """Completes "The sandbox denied …"."""
        shown = self.subject if self.subject.isprintable() else ascii(self.subject)
        return shown if self.action not in _VERBS else f"{_VERBS[self.action]} {shown}"

    @property
    def attempt(self) -> str:
        """Completes "It tried to …"."""
        return f"{'create' if self.action == 'mkdir' else self.action} {self.what.partition(' ')[2]}"

    @property
    def access(self) -> Literal["read", "write"]:
        return "read" if self.action in ("read", "list", "run") else "write"


class DenialSet:
    """Distinct denials, oldest first. A flood of probes cannot crowd out the others."""

    def __init__(self) -> None:
        self._kept: dict[bool, dict[Denial, None]] = {False: {}, True: {}}

    def add(self, denial: Denial) -> None:
        if len(kept := self._kept[denial.probe]) < MAX_KEPT:
            kept[denial] = None

    def all(self, *, probes: bool) -> list[Denial]:
        return [*self._kept[False], *(self._kept[True] if probes else ())]


@dataclass(frozen=True, slots=True)
class Decision:
    """What to do with a system call that would be denied."""

    record: Denial | None
    """The denial to log, if any."""
    grants: Sequence[Grant] = ()
    """The sandbox is widened by these, and the call goes on."""
    reads_empty: bool = False
    """The child gets an empty file instead of an error."""


Ask = Callable[[Denial], Awaitable[Decision]]


class DenialLog:
    """The denials of one process. It is used on the event loop only."""

    def __init__(self) -> None:
        self.ask: Ask | None = None
        """Decides while the system call waits."""
        self.unclaimed = DenialSet()
        """The denials that happened outside any `collect` block."""
        self._collectors: list[DenialSet] = []

    def add(self, denial: Denial) -> None:
        for found in self._collectors or [self.unclaimed]:
            found.add(denial)

    @contextlib.contextmanager
    def collect(self) -> Iterator[DenialSet]:
        self._collectors.append(found := DenialSet())
        try:
            yield found
        finally:
            self._collectors.remove(found)
