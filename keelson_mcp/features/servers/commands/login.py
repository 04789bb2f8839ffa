"""The commands that log in to a remote server, and out."""

from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.feature import OPERATOR
from keelson_mcp.features.servers.commands.trial import in_own_project
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.features.servers.remote import oauth
from keelson_mcp.features.servers.remote.target import RemoteTarget

if TYPE_CHECKING:
    from keelson_mcp.features.servers.remote.oauth_client import Attempt


def declare(rib: Rib, core: Core, servers: Servers) -> None:
    vault = core.vault
    attempts: dict[str, Attempt] = {}

    async def restart(id: str, operator: Caller) -> list[str]:
        server = servers.get(id)
        with in_own_project(servers, server, operator) as caller:
            return list(await server.restart(caller))

    @rib.tool(operator_only=True, read_only=True)
    async def login_method(ctx: RibContext, id: str) -> Json:
        """A server's OAuth grant, and the port of its redirect URI if the config fixes one."""
        own = servers.current(id, ctx.caller).entry.oauth
        return {"grant": own.grant, "port": urlsplit(own.redirect_uri or "").port}

    @rib.tool(**OPERATOR | {"capabilities": ["network"]})
    async def login_begin(ctx: RibContext, id: str, port: int) -> Json:
        """Start a login that ends at a loopback port. Returns the address for the user to open."""
        server, caller = servers.current(id, ctx.caller), ctx.caller
        id = server.key
        entry, target = server.entry, await server.target(caller)
        if not isinstance(target, RemoteTarget) or target.endpoint.url.startswith("ws"):
            message = f"The server {id} is not reached over HTTP, and MCP has logins only there."
            raise Refusal("bad_arguments", message, "Give it its key with `keelson-mcp secret set NAME`.")
        if target.endpoint.has_authorization:
            message = f"The entry of {id} has credentials of its own, so a login would not be used."
            raise Refusal("bad_config", message, f"Take them out of [servers.{id}], and log in again.")
        target.endpoint.require_safe_transport()
        url = target.endpoint.url
        previous = await oauth.read_login(id, vault, caller.env)
        wanted = previous.wanted if previous and previous.url == url else ()
        await oauth.import_client()
        from keelson_mcp.features.servers.remote.oauth_client import Attempt

        own, client = entry.oauth, None
        network = oauth.Network(caller.env, target.endpoint.certificate)
        attempt = Attempt(id, oauth.Login.configured(url, entry, wanted=wanted), network)
        if own.client_id:
            issuer = own.issuer or await attempt.issuer()
            if (own.client_secret or own.private_key) and not own.issuer:
                # Otherwise the server could name an issuer of its own, and be sent the secret.
                raise Refusal(
                    "bad_config",
                    f"A client's secret or key is only for an issuer in the config; {id} says {issuer!r}.",
                    f"If you registered the client there, add that as `issuer` to `oauth` in [servers.{id}].",
                )
            values = await server.values(caller).with_secrets(vault, own.templates())
            client = oauth.OAuthClient.configured(own, issuer, values.text)
        request = await attempt.begin(client, port)
        attempts[id] = attempt
        return {"url": request.url, "state": request.state}

    @rib.tool(**OPERATOR | {"capabilities": ["network"], "unrecorded": ["address"]})
    async def login_finish(ctx: RibContext, id: str, address: str) -> Json:
        """Finish a login with the address that the browser landed on, and list the server's tools."""
        id = servers.get(id, ctx.caller).key
        if id not in attempts:
            raise Refusal("login_failed", f"No login to {id} is under way.", f"Run `keelson-mcp login {id}`.")
        await attempts[id].finish(address, vault)
        attempts.pop(id, None)
        try:
            return {"id": id, "tools": await restart(id, ctx.caller)}
        except Refusal as failure:
            message = f"Logged in to {id}, but its tools could not be listed.\n{failure.message}"
            raise Refusal(failure.code, message, failure.remedy) from None

    @rib.tool(**OPERATOR | {"capabilities": ["network"]})
    async def logout(ctx: RibContext, id: str) -> Json:
        """Revoke a server's tokens and forget them. The server need no longer be in the config."""
        env = ctx.caller.env
        with suppress(Refusal):
            id = servers.get(id, ctx.caller).key
        if (login := await oauth.read_login(id, vault, env)) is None:
            remedy = "`keelson-mcp secret list` shows each login as oauth-login.ID."
            raise Refusal("unknown_login", f"There is no login to {id[:100]!r}.", remedy)
        await oauth.import_client()
        from keelson_mcp.features.servers.remote.oauth_client import LoginAuthorizer

        revoked = await LoginAuthorizer(id, login, vault, oauth.Network(env)).logout()
        with suppress(Refusal):  # It is expected to ask for a login now.
            await restart(id, ctx.caller)
        return {"id": id, "revoked": revoked}
