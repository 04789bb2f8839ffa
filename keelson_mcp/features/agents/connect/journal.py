"""`connections.json`: where the host is registered, and the edits that registered it."""

from dataclasses import dataclass, field

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.connect.file_edits import FileEdit
from keelson_mcp.settings.base import Agent
from keelson_mcp.settings.home import Home
from keelson_mcp.vault.files import PrivateFile


@dataclass(frozen=True, slots=True)
class AgentConnection:
    client: Agent
    project: str | None = None
    """The checkout that the connection is limited to, or None for all projects."""
    http: bool = False
    profile: str | None = None

    @property
    def command(self) -> str:
        return f"keelson-mcp connect {self.client}{' --local' * bool(self.project)}{' --http' * self.http}"


@dataclass(frozen=True, slots=True)
class ConnectJournal:
    connections: list[AgentConnection] = field(default_factory=list)
    steps: list[FileEdit] = field(default_factory=list)
    created: list[str] = field(default_factory=list)
    """The files and folders that `connect` created. `disconnect` removes those that are empty."""
    tools: dict[str, list[str]] = field(default_factory=dict)
    """Each server's original tool names at the time the permission rules were carried over."""

    @property
    def carried(self) -> set[tuple[str, str]]:
        """The rules that `connect` added to lists, each with its client."""
        return {(step.client, item) for step in self.steps for item in step.items if isinstance(item, str)}


def _file(home: Home) -> PrivateFile[ConnectJournal]:
    return PrivateFile(home.root / "connections.json", ConnectJournal)


def load(home: Home) -> ConnectJournal:
    try:
        return _file(home).read()
    except Refusal as refusal:
        remedy = "Repair it, or delete it and take `keelson` out of each client by hand."
        raise Refusal("connections_unreadable", refusal.message, remedy) from None


async def save(home: Home, journal: ConnectJournal) -> None:
    await _file(home).write(journal)
