"""The types that the tables of `config.toml` share: ids, templates and sandbox grants."""

import re
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from keelson_mcp.settings.network_rules import parse_host
from keelson_mcp.settings.variables import check_variables

BuiltinGroup = Literal["host", "mem", "code", "workflow", "flow"]
"""A group of built-in tools, named by the id in their names. `flow` has the exposed workflows."""
BUILTIN_GROUPS: tuple[BuiltinGroup, ...] = get_args(BuiltinGroup)
RESERVED_IDS: frozenset[str] = frozenset(BUILTIN_GROUPS)
Catalog = Literal["full", "search"]
"""Whether MCP clients are listed their servers' tools, or search for them."""
Client = Literal["claude", "claude-desktop", "codex", "copilot", "vscode", "cursor", "gemini", "opencode"]
"""The agents and editors that the host knows by name."""
CLIENTS: tuple[Client, ...] = get_args(Client)
Agent = Literal["claude", "codex", "copilot"]
"""The clients that `connect` sets up. It carries their rules and hooks over to the host's tool names."""
AGENTS: tuple[Agent, ...] = get_args(Agent)
MAX_ID_LENGTH = 40
_ID = re.compile(r"[A-Za-z0-9]+(?:[-_][A-Za-z0-9]+)*")


def check_id(id: str) -> str:
    """Return an id that a server or a rib may have, or raise `ValueError`."""
    if id in RESERVED_IDS:
        raise ValueError(f"the id {id!r} is reserved for built-in tools; choose another, such as 'my-{id}'")
    if len(id) > MAX_ID_LENGTH or not _ID.fullmatch(id):
        raise ValueError(
            f"the id {id!r} must be letters and digits, with single '-' or '_' between them, "
            f"and at most {MAX_ID_LENGTH} long"
        )
    return id


def _check_variable_name(name: str) -> str:
    if not name or "=" in name or "\0" in name:
        raise ValueError(f"{name!r} cannot be the name of an environment variable")
    return name


Id = Annotated[str, AfterValidator(check_id)]
Template = Annotated[str, AfterValidator(check_variables)]
"""Text in which `${project}`, `${home}`, `${env:NAME}` and `${secret:NAME}` are filled in."""
VariableName = Annotated[str, AfterValidator(_check_variable_name)]
Folder = Annotated[str, Field(pattern=r"^(/|~/)")]
Seconds = Annotated[float, Field(gt=0, le=7 * 24 * 3600)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class SandboxSettings(Section):
    read: list[Template] = []
    write: list[Template] = []
    network: bool | list[str] = True
    unix_sockets: bool = False

    @field_validator("network", mode="before")
    @classmethod
    def _check_network(cls, value: object) -> object:
        if isinstance(value, list) and all(isinstance(host, str) and parse_host(host) for host in value):
            return value or False
        if not isinstance(value, bool):
            raise ValueError('it should be true, false or a list of hosts, such as ["api.example.com"]')
        return value


class ProjectGrants(Section):
    read: list[Template] = []
    write: list[Template] = []


class ServerSandboxSettings(SandboxSettings):
    home: Literal["user", "private"] | None = None
    """The server's `HOME`. The default is the user's, unless its private home has data from use as `HOME`."""
    read_credentials: list[Template] = []
    write_credentials: list[Template] = []
    projects: dict[Folder, ProjectGrants] = {}
    """Grants for the callers in one project."""
    declined: list[Template] = []
    """What the user has declined. It is denied without asking, and without a note in results."""


def _from_switch(value: object) -> object:
    return {} if value is True else None if value is False else value


Sandbox = Annotated[SandboxSettings | None, BeforeValidator(_from_switch)]
"""None means `sandbox = false`."""
ServerSandbox = Annotated[ServerSandboxSettings | None, BeforeValidator(_from_switch)]
