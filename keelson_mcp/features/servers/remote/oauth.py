"""A remote server's OAuth login, as the vault keeps it.

The SDK takes a second to import, so this module does without it until there is a login to use.
"""

import asyncio
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self
from weakref import WeakKeyDictionary

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.remote.endpoint import Endpoint
from keelson_mcp.settings.oauth import OAuthSettings
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.system.http_client import ClientCertificate
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.vault.vault import Vault

_REFRESHES: WeakKeyDictionary[Vault, Tasks] = WeakKeyDictionary()


@dataclass(frozen=True)
class Network:
    """How a caller reaches a server and its issuer."""

    env: Mapping[str, str] = field(repr=False)
    certificate: ClientCertificate | None = None
    """The entry's. It is shown only to the server's own origin, which publishes metadata too."""


class OAuthClient(BaseModel):
    """A client that the user registered with the issuer by hand."""

    model_config = ConfigDict(frozen=True)

    issuer: str
    client_id: str
    client_secret: str | None = Field(default=None, repr=False)
    private_key: str | None = Field(default=None, repr=False)
    signing_algorithm: str = "RS256"

    @classmethod
    def configured(cls, settings: OAuthSettings, issuer: str, fill: Callable[[str], str]) -> Self:
        return cls(
            issuer=issuer,
            client_id=fill(settings.client_id or ""),
            client_secret=settings.client_secret and fill(settings.client_secret),
            private_key=settings.private_key and fill(settings.private_key),
            signing_algorithm=settings.signing_algorithm,
        )


class Login(BaseModel):
    """All that it takes to use, refresh and revoke one server's tokens."""

    model_config = ConfigDict(frozen=True)

    url: str = Field(repr=False)
    """The only server that the tokens go to."""
    insecure: bool = False
    client: OAuthClient | None = None
    client_metadata_url: str | None = None
    redirect_uri: str | None = None
    scopes: tuple[str, ...] | None = None
    issuer: str | None = None
    resource: str | None = None
    allow_issuer_mismatch: bool = False
    assume_pkce: bool = False
    wanted: tuple[str, ...] = ()
    """Scopes that the server demanded of a call, which the next login asks for."""
    state: str = Field(default="", repr=False)
    """The SDK's own record: the tokens, the issuer's endpoints and a dynamic registration."""
    writer: str = ""
    """The host process that wrote `state`."""

    @classmethod
    def configured(
        cls, url: str, entry: ServerEntry, client: OAuthClient | None = None, wanted: tuple[str, ...] = ()
    ) -> Self:
        """A login that has the entry's settings, and no tokens yet."""
        settings = entry.oauth.model_dump(include=set(cls.model_fields))
        return cls(url=url, insecure=entry.insecure, client=client, wanted=wanted, **settings)


def client_credentials(endpoint: Endpoint, entry: ServerEntry, fill: Callable[[str], str]) -> Login | None:
    """What an entry with that grant gets its tokens with. It is never stored."""
    if entry.oauth.grant != "client_credentials":
        return None
    if endpoint.has_authorization or endpoint.url.startswith("ws"):
        raise Refusal(
            "bad_config",
            f"The server {endpoint.id} has a WebSocket url or credentials of its own, so it takes no token.",
            f"Take those or `oauth` out of [servers.{endpoint.id}].",
        )
    client = OAuthClient.configured(entry.oauth, entry.oauth.issuer or "", fill)
    return Login.configured(endpoint.url, entry, client)


def secret_name(id: str) -> str:
    return f"oauth-login.{id}"


def refreshes(vault: Vault) -> Tasks:
    """The work that may be spending a refresh token. A host closes it, and so waits for the new one."""
    return _REFRESHES.setdefault(vault, Tasks())


def login_required(id: str, cause: str) -> Refusal:
    return Refusal(
        "login_required", f"The server {id} needs a login: {cause}.", f"Run `keelson-mcp login {id}`."
    )


async def read_login(id: str, vault: Vault, env: Mapping[str, str]) -> Login | None:
    """The stored login. None if it is damaged or gone from the keyring, so a new login replaces it."""
    if secret_name(id) not in vault.names():
        return None
    try:
        return Login.model_validate_json(await vault.get(secret_name(id), env))
    except ValidationError:
        return None
    except Refusal as refusal:
        if refusal.code == "unknown_secret":
            return None
        raise


async def import_client() -> None:
    """Make `oauth_client` importable at once, without stalling the loop."""
    await asyncio.to_thread(importlib.import_module, "keelson_mcp.features.servers.remote.oauth_client")
