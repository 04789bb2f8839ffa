"""The schema of `config.toml` and its small tables. `loader` reads the file."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, field_validator

from keelson_mcp.settings.base import (
    BuiltinGroup,
    Catalog,
    Folder,
    Id,
    Sandbox,
    SandboxSettings,
    Section,
    Template,
    VariableName,
)
from keelson_mcp.settings.policy import PolicySettings, ToolPattern
from keelson_mcp.settings.profiles import Profile, ProfileName
from keelson_mcp.settings.providers import Budgets, ProviderEntry
from keelson_mcp.settings.servers import ServerEntry, check_url
from keelson_mcp.system.safe_regex import compiled


class RibEntry(Section):
    may_call: list[ToolPattern] = []
    """Patterns for the other tools that the rib may call."""


class WorkflowGrants(Section):
    """What shell and script nodes get beyond their project."""

    env: dict[VariableName, Template] = {}
    sandbox: Sandbox = SandboxSettings()


class NamedWorkflow(WorkflowGrants):
    sha256: str = ""
    """The hash of the only definition that gets these grants. Any other is refused, with its own hash."""
    projects: list[Folder] | None = None


class WorkflowSettings(WorkflowGrants):
    agents_may_answer: bool = False
    """Whether agents may answer any workflow's approvals. By default only a person can."""
    named: dict[str, NamedWorkflow] = {}


class HostSettings(Section):
    idle_minutes: Annotated[float, Field(gt=0)] = 30
    warm_servers: Annotated[int, Field(ge=0)] = 4
    """How many recently used servers start when a client connects. 0 turns warm starts off."""


class HttpSettings(Section):
    enabled: bool = True
    port: Annotated[int, Field(ge=0, le=65535)] = 7878
    require_token: bool = True


class ExposeSettings(Section):
    read_only: bool = False
    hide: list[ToolPattern] = []
    catalog: Catalog = "full"
    builtins: list[BuiltinGroup] = []
    """The groups of built-in tools that are listed whole. The others can still be called by name."""
    favourites: list[ToolPattern] = []
    """Patterns for the tools that are listed even when the catalog is searched, or their group is off."""
    scripts: bool = False


class LedgerSettings(Section):
    max_mb: Annotated[int, Field(ge=0)] = 1024
    """Past this, the oldest rows are pruned. 0 keeps them all."""


class ResultsSettings(Section):
    max_bytes: Annotated[int, Field(ge=0)] | None = None
    """Unset, only the host's own turns have a limit. 0 lifts that too."""


def _check_secret_pattern(pattern: str) -> str:
    if compiled(pattern).search(b"") or r"\C" in pattern.replace("\\\\", ""):
        raise ValueError("it must match at least one whole character")
    return pattern


class RedactSettings(Section):
    patterns: dict[
        Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,40}$")],
        Annotated[str, AfterValidator(_check_secret_pattern)],
    ] = {}
    """Regular expressions, by category."""


class TelemetrySettings(Section):
    endpoint: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    headers: dict[str, Template] = {}


class SearchSettings(Section):
    model: str | Literal[False] = "Xenova/all-MiniLM-L6-v2"

    @field_validator("model", mode="before")
    @classmethod
    def _check_model(cls, model: object) -> object:
        named = isinstance(model, str) and re.fullmatch(r"~?/[^\0]*|\w[\w.-]*/\w[\w.-]*", model)
        if not named and model is not False:
            raise ValueError("it should be OWNER/NAME on Hugging Face, a folder from / or ~/, or false")
        return model


class RegistrySettings(Section):
    url: Annotated[str, Field(pattern=r"^https?://"), AfterValidator(check_url)] = (
        "https://registry.modelcontextprotocol.io"
    )


class VaultSettings(Section):
    backend: Literal["keyring", "file"] = "keyring"


class ProjectConfig(Section):
    """What a trusted project's `.keelson/config.toml` may hold."""

    policy: PolicySettings = PolicySettings()
    servers: dict[Id, ServerEntry] = {}

    @field_validator("servers")
    @classmethod
    def _check_ids_are_distinct(cls, servers: dict[str, ServerEntry]) -> dict[str, ServerEntry]:
        seen: dict[str, str] = {}
        for id in servers:
            if (other := seen.setdefault(id.replace("-", "_"), id)) != id:
                raise ValueError(f"clients turn '-' into '_', so {other!r} and {id!r} clash; rename one")
        return servers


class Config(ProjectConfig):
    unconfined: bool = False
    guard_projects: bool = True
    host: HostSettings = HostSettings()
    http: HttpSettings = HttpSettings()
    expose: ExposeSettings = ExposeSettings()
    profiles: dict[ProfileName, Profile] = {}
    ledger: LedgerSettings = LedgerSettings()
    results: ResultsSettings = ResultsSettings()
    telemetry: TelemetrySettings = TelemetrySettings()
    search: SearchSettings = SearchSettings()
    registry: RegistrySettings = RegistrySettings()
    vault: VaultSettings = VaultSettings()
    redact: RedactSettings = RedactSettings()
    ribs: dict[Id, RibEntry] = {}
    providers: dict[Id, ProviderEntry] = {}
    budgets: Budgets = Budgets()
    workflows: WorkflowSettings = WorkflowSettings()

    @field_validator("providers", mode="before")
    @classmethod
    def _default_kind_to_vendor_id(cls, providers: object) -> object:
        def named(id: str, entry: object) -> object:
            is_vendor = id in ("claude", "codex", "copilot", "pi") and isinstance(entry, dict)
            return {"kind": id, **entry} if is_vendor else entry  # type: ignore[dict-item]

        return {id: named(id, e) for id, e in providers.items()} if isinstance(providers, dict) else providers

    @field_validator("providers")
    @classmethod
    def _check_providers(cls, providers: dict[str, ProviderEntry]) -> dict[str, ProviderEntry]:
        if "stub" in providers:
            raise ValueError("the id 'stub' belongs to the built-in provider; choose another")
        if len(defaults := [id for id, entry in providers.items() if entry.default]) > 1:
            raise ValueError(f"{' and '.join(defaults)} each have `default = true`; keep one")
        return providers
