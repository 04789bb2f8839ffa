"""A remote server's OAuth login, as the vault keeps it.

The SDK takes a second to import, so this module does without it until there is a login to use.
"""

import asyncio
import importlib
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.vault.vault import Vault

_REFRESHES: WeakKeyDictionary[Vault, Tasks] = WeakKeyDictionary()


class OAuthClient(BaseModel):
    """A client that the user registered with the issuer by hand."""

    issuer: str
    client_id: str
    client_secret: str | None = Field(default=None, repr=False)


class Login(BaseModel):
    """All that it takes to use, refresh and revoke one server's tokens."""

    model_config = ConfigDict(frozen=True)

    url: str = Field(repr=False)
    """The only server that the tokens go to."""
    insecure: bool = False
    client: OAuthClient | None = None
    wanted: tuple[str, ...] = ()
    """Scopes that the server demanded of a call, which the next login asks for."""
    state: str = Field(default="", repr=False)
    """The SDK's own record: the tokens, the issuer's endpoints and a dynamic registration."""
    writer: str = ""
    """The host process that wrote `state`."""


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
