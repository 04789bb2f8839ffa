"""A server's entry in `config.toml`."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from keelson_mcp.protocol.headers import HEADER_NAME
from keelson_mcp.settings.base import (
    Client,
    Folder,
    Seconds,
    Section,
    ServerSandbox,
    ServerSandboxSettings,
    Template,
    VariableName,
)
from keelson_mcp.settings.oauth import OAuthSettings
from keelson_mcp.settings.variables import variables

_TRANSPORT_HEADERS = frozenset(
    {"connection", "content-length", "transfer-encoding", "upgrade", "mcp-session-id", "last-event-id"}
)
_CHILD_KEYS = frozenset({"args", "env", "cwd", "sandbox"})
_CERTIFICATE_KEYS = ("client_cert", "client_key", "client_key_password")
_REMOTE_KEYS = frozenset({*_CERTIFICATE_KEYS, "headers", "headers_helper", "transport", "insecure", "oauth"})


def check_url(url: str) -> str:
    """Return a URL that a server may have, or raise a `ValueError` that does not quote it."""
    if not url.lower().startswith(("http://", "https://", "ws://", "wss://")):
        raise ValueError("it should start with https://, http://, wss:// or ws://")
    try:
        parts = urlsplit(url)
        valid = parts.hostname and parts.port != 0 and url.isprintable() and not {" ", "\\"} & {*parts.netloc}
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("it is not a valid URL; check its host and port")
    return url


def _check_url_template(url: str) -> str:
    return url if any(variables(url)) else check_url(url.strip())


def check_header_name(name: str) -> str:
    if not HEADER_NAME.fullmatch(name):
        raise ValueError("a header's name is letters, digits and '-', with no colon or space")
    if name.lower() in _TRANSPORT_HEADERS:
        raise ValueError("the transport sets this header itself; take it out")
    return name


class Deny(Section):
    """Tools that MCP clients do not have."""

    tools: list[str]
    """Patterns, by the server's own names or the ones that `overrides` gives."""
    except_agents: list[Client] = []
    projects: list[Folder] | None = None


class ToolOverride(Section):
    """What clients see in place of a tool's own name and description."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    description: str | None = None


def _check_new_names(overrides: dict[str, ToolOverride]) -> dict[str, ToolOverride]:
    names = [override.name.replace("-", "_") for override in overrides.values() if override.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two tools are renamed to {repeated[0]!r}; choose another name for one")
    return overrides


class ServerEntry(Section):
    """A child, which has a `command`, or a remote server, which has a `url`."""

    command: Annotated[Template, Field(min_length=1)] | None = None
    args: list[Template] = []
    env: dict[VariableName, Template] = {}
    cwd: Template | None = None
    url: Annotated[Template, AfterValidator(_check_url_template)] | None = None
    headers: dict[Annotated[str, AfterValidator(check_header_name)], Template] = {}
    headers_helper: Annotated[Template, Field(min_length=1)] | None = None
    """A shell command that prints more headers as a JSON object."""
    client_cert: Template | None = None
    client_key: Template | None = None
    client_key_password: Template | None = None
    transport: Literal["http", "sse"] = "http"
    insecure: bool = False
    """Whether credentials may be sent unencrypted to a host that is not loopback."""
    oauth: OAuthSettings = OAuthSettings()
    enabled: bool = True
    projects: list[Folder] | None = None
    """The only projects that have this server, each named by any folder in it."""
    except_projects: list[Folder] = []
    agents: list[Client] | None = None
    """The only agents that have this server."""
    deny: list[Deny] = []
    tools: list[str] | None = None
    """Patterns for the only tools to offer, by the server's own names."""
    disabled_tools: list[str] = []
    overrides: Annotated[dict[str, ToolOverride], AfterValidator(_check_new_names)] = {}
    """By the server's own names."""
    roots: bool = True
    """False sends no roots, for a server that would use them instead of its configured folders."""
    always_load: bool = False
    """Asks Claude Code to show the model these tools at once, not behind its tool search."""
    pin: bool = False
    share: Literal["none", "project", "user"] = "none"
    warm: bool | None = None
    """Whether it may start ahead of a client's first call. Unset, it may unless it runs unconfined code."""
    keeps_state: bool = True
    """If false, stopping it between calls loses nothing, so it is stopped when idle."""
    concurrency: Annotated[int, Field(ge=1)] | None = None
    timeout: Seconds = 3600
    startup_timeout: Seconds = 60
    sandbox: ServerSandbox = ServerSandboxSettings()

    @model_validator(mode="after")
    def _check_local_or_remote(self) -> "ServerEntry":
        if self.command is None and self.url is None:
            raise ValueError("command is missing; add it, or a url for a remote server")
        if self.command is not None and self.url is not None:
            raise ValueError("it has both a command and a url; keep one")
        foreign, kind = (_REMOTE_KEYS, "url") if self.url is None else (_CHILD_KEYS, "command")
        if stray := sorted(foreign & self.model_fields_set):
            raise ValueError(f"only a server with a {kind} can have {' or '.join(stray)}; take that out")
        if "transport" in self.model_fields_set and (self.url or "").lower().startswith("ws"):
            raise ValueError("a WebSocket url needs no transport; take that out")
        if (self.client_key or self.client_key_password) and not self.client_cert:
            raise ValueError("client_cert is missing; add the certificate that the key belongs to")
        if len({name.lower() for name in self.headers}) < len(self.headers):
            raise ValueError("two of its headers differ only in case; keep one")
        return self

    def serves(self, agent: str | None) -> bool:
        """Whether an agent has this server. A caller that names no agent has them all."""
        return agent is None or self.agents is None or agent in self.agents

    @property
    def renames(self) -> dict[str, str]:
        return {own: override.name for own, override in self.overrides.items() if override.name}

    def templates(self) -> list[str]:
        """Every value that may hold variables."""
        if self.command is None:
            optional = (self.headers_helper, self.client_cert, self.client_key, self.client_key_password)
            # A browser login reads its client once, and keeps it in the vault.
            client = self.oauth.templates() if self.oauth.grant == "client_credentials" else []
            return [self.url or "", *self.headers.values(), *filter(None, optional), *client]
        grants = [*self.sandbox.read, *self.sandbox.write] if self.sandbox else []
        return [self.command, *self.args, *self.env.values(), self.cwd or "", *grants]
