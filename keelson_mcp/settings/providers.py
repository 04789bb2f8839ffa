"""A provider's entry in `config.toml`, and the budgets that all providers share."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from keelson_mcp.settings.base import Section, Template, VariableName
from keelson_mcp.settings.servers import check_url
from keelson_mcp.settings.variables import variables
from keelson_mcp.system.proxies import is_loopback


def check_base_url(url: str, *, keyed: bool) -> str:
    """Return a URL that a gateway may have, or raise a `ValueError` that does not quote it."""
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError("it should start with https:// or http://")
    parts = urlsplit(check_url(url))
    if "@" in parts.netloc:
        raise ValueError("it holds a login; take that out, and give the key as api_key")
    if keyed and parts.scheme == "http" and not is_loopback(url):
        raise ValueError(
            "its key would cross the network in the clear; use https://, or a tunnel to loopback"
        )
    return url


class ProviderEntry(Section):
    kind: Literal["gateway", "claude", "codex", "copilot", "pi"] = "gateway"
    default: bool = False
    model: str | None = None
    tiers: dict[Literal["fast", "balanced", "deep"], str] = {}
    base_url: Template | None = None
    """The gateway's URL. For a vendor's program, an endpoint that replaces the vendor's own."""
    api_key: Template | None = None
    protocol: Literal["responses", "chat"] = "responses"
    command: Template | None = None
    """The vendor's program, if not the one that comes with its SDK or is on PATH."""
    env: dict[VariableName, Template] = {}

    @field_validator("base_url")
    @classmethod
    def _check_base_url(cls, url: str) -> str:
        return url if any(variables(url)) else check_base_url(url.strip(), keyed=False)

    @model_validator(mode="after")
    def _check_gateway(self) -> "ProviderEntry":
        if self.kind != "gateway":
            return self
        url, key = self.base_url or "", self.api_key or ""
        if missing := [name for name in ("base_url", "model") if not getattr(self, name)]:
            raise ValueError(
                f"a gateway needs a {' and a '.join(missing)}; for a vendor's agent, give its kind"
            )
        if stray := sorted({"command", "env"} & self.model_fields_set):
            raise ValueError(f"a gateway runs no program, so it has no {' or '.join(stray)}; take that out")
        if key and not any(variables(key)):
            raise ValueError(
                "api_key should be ${secret:NAME}; keep the key with `keelson-mcp secret set NAME`"
            )
        if {variable.kind for variable in (*variables(url), *variables(key))} - {"secret", "env"}:
            raise ValueError("a gateway's base_url and api_key take only ${secret:NAME} and ${env:NAME}")
        if not any(variables(url)):
            check_base_url(url, keyed=bool(key))
        return self


Count = Annotated[int, Field(ge=1)]


class Budgets(Section):
    requests_per_turn: Count = 200
    tokens_per_turn: Count | None = None
    turns_per_run: Count | None = None
    """A run is one trace, or one conversation."""
    tokens_per_run: Count | None = None
    tokens_per_day: Count | None = None
