"""Who is calling, and from where."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal

Kind = Literal["client", "operator", "embedder", "host", "rib", "workflow", "model"]


@dataclass(frozen=True, slots=True)
class Project:
    """A repository, seen from one of its checkouts. A folder outside git is a project too."""

    id: str
    """The git common directory, else the folder. A repository's worktrees have the same id."""
    checkout: Path = field(hash=False)
    """The root of the caller's working tree. This is the value of `${project}`."""
    git_dirs: tuple[Path, ...] = field(default=(), hash=False)
    """Git's directories outside the checkout (a linked worktree, a submodule), granted along with it."""

    @property
    def key(self) -> bytes:
        """The id as the database stores it. It is bytes, because a path need not be UTF-8."""
        return os.fsencode(self.id)


@dataclass(frozen=True)
class CommandResult:
    status: int | None
    """The exit code, or the negated signal number. None if the command timed out."""
    output: str


@dataclass(frozen=True)
class Workplace:
    """What a turn's file and shell tools may access: a run's sandbox, or the caller's checkout."""

    cwd: Path
    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    network: bool | tuple[str, ...] = True
    run: Callable[[Sequence[str], float, tuple[Path, ...]], Awaitable[CommandResult]] | None = field(
        default=None, compare=False
    )
    """Runs a command with the run's grants, given its argv, its timeout and the files to hide from it."""


class Channel(Protocol):
    """Sends notifications and requests back to the caller."""

    @property
    def stateless(self) -> bool:
        """Whether the caller takes an `input_required` result and calls again with the answers."""

    @property
    def capabilities(self) -> Json:
        """The MCP client capabilities that the caller declared."""

    @property
    def log_level(self) -> str | None:
        """The lowest log level that the caller wants, or None for no logs."""

    def notify(self, method: str, params: Json) -> None:
        """Send progress or a log message. The channel adds the caller's own progress token."""

    async def ask(self, method: str, params: Json) -> Json:
        """Send an elicitation, sampling or roots request to the caller."""


class NoChannel:
    """The channel of a caller that receives no notifications and answers no requests."""

    stateless = False
    log_level = None

    def __init__(self, stateless: bool = False) -> None:
        self.stateless = stateless

    @property
    def capabilities(self) -> Json:
        return {}

    def notify(self, method: str, params: Json) -> None:
        pass

    async def ask(self, method: str, params: Json) -> Json:
        raise Refusal("cannot_ask", f"The caller cannot answer {method}.")


NO_CHANNEL: Channel = NoChannel()


@dataclass(eq=False, slots=True)
class Caller:
    """One connection to the host. Callers compare by identity."""

    kind: Kind
    name: str
    project: Project | None
    env: Mapping[str, str] = field(repr=False)
    """The caller's environment. It holds keys, so it is never stored."""
    channel: Channel = NO_CHANNEL
    """The channel to use outside any call."""
    session_key: object = field(default_factory=object)
    """Owns the server processes that this caller starts. Callers with no connection share one key."""
    place: Workplace | None = None
    """Where a model or a workflow's node works, which may be a worktree of the project."""
    on_update: Callable[[str, Json], None] = lambda source, params: None
    """Called when a resource that the caller subscribes to has changed."""
    on_dropped: Callable[[str], None] = lambda source: None
    """Called when a source was replaced, which drops the caller's subscriptions."""
    watches_lists: bool = False
    """Whether the caller is told when a list changes."""
    origins: tuple[str, ...] = ()
    """The actors on whose behalf it works, outermost first. Their restrictions also apply to it."""
    folder: Path | None = None
    """Where in the checkout it was started, if that is known."""
    agent: str | None = None
    """The agent that its registration names, such as `codex`. It has only that agent's servers."""
    profile: str | None = None
    """The profile that it is limited to. Like `agent`, this also binds whatever works on its behalf."""
    searchable: frozenset[str] | None = None
    """For a model whose turn lists only some of its tools, the names of them all."""

    def delegate(self, kind: Kind, name: str) -> "Caller":
        """A rib or a model that works for this caller."""
        origins = self.origins if (kind, name) == (self.kind, self.name) else self.chain
        return replace(self, kind=kind, name=name, origins=origins, searchable=None)

    def detached(self) -> "Caller":
        """A copy with its own session key and no channel, to start a server briefly in its version."""
        return replace(
            self, channel=NoChannel(self.channel.stateless), session_key=object(), watches_lists=False
        )

    @property
    def chain(self) -> tuple[str, ...]:
        return (*self.origins, self.actor)

    @property
    def actor(self) -> str:
        """How the ledger names this caller, such as `client:claude-code`."""
        return f"{self.kind}:{self.name}"

    @property
    def project_id(self) -> str | None:
        return self.project.id if self.project else None

    @property
    def is_operator(self) -> bool:
        return self.kind == "operator"
