"""The SDK's OAuth client, with the vault as its store and refusals as its errors.

The SDK refreshes under a lock that it takes by compare-and-set on the stored record, and finishes a
refresh even if the call is cancelled. So one atomic store per vault is what makes a refresh happen once.
Load this module with `oauth.import_client`.
"""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from weakref import WeakKeyDictionary

import httpx2
from mcp.client import oauth as sdk

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.remote.endpoint import origin_of
from keelson_mcp.features.servers.remote.oauth import (
    Login,
    OAuthClient,
    login_required,
    read_login,
    refreshes,
    secret_name,
)
from keelson_mcp.system.http_client import authorities, route
from keelson_mcp.system.proxies import proxy_for
from keelson_mcp.vault.vault import Vault

_USER = "operator"
_THIS_PROCESS = secrets.token_hex(8)
_ATTEMPTS = 3
"""A request is sent with the stored token, with a refreshed one, and with one that overtook that."""
_EDITING: WeakKeyDictionary[Vault, asyncio.Lock] = WeakKeyDictionary()


class TokenStore:
    """The SDK's `OAuthStore` for the tokens of one server at one URL."""

    def __init__(self, id: str, url: str, vault: Vault, env: Mapping[str, str]) -> None:
        self._id, self._url, self._vault, self._env = id, url, vault, env
        self._editing = _EDITING.setdefault(vault, asyncio.Lock())

    async def get(self, key: sdk.StoreKey, /) -> str | None:
        login = await self._read()
        return login.state if login else None

    async def compare_and_set(
        self, key: sdk.StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        async with self._editing:
            login = await self._read()
            if login is None or login.state != expected:
                return False
            if value is None:
                await self._vault.remove(secret_name(self._id), self._env)
            else:
                await self._write(login.model_copy(update={"state": value}))
            return True

    async def replace(self, login: Login) -> None:
        async with self._editing:
            await self._write(login)

    async def want(self, scopes: Sequence[str]) -> None:
        async with self._editing:
            if (login := await self._read()) and not set(scopes) <= set(login.wanted):
                await self._write(
                    login.model_copy(update={"wanted": tuple(sorted({*login.wanted, *scopes}))})
                )

    async def _read(self) -> Login | None:
        login = await read_login(self._id, self._vault, self._env)
        if login is None or login.url != self._url:
            return None
        self._hold(login)
        if login.writer == _THIS_PROCESS:
            return login
        # A home has one host, so this lock's holder is dead. The SDK would wait over a minute for it.
        return login.model_copy(update={"state": json.dumps(json.loads(login.state) | {"lock": None})})

    async def _write(self, login: Login) -> None:
        self._hold(login)
        text = login.model_copy(update={"writer": _THIS_PROCESS}).model_dump_json()
        await self._vault.set(secret_name(self._id), text, self._env)

    def _hold(self, login: Login) -> None:
        if tokens := sdk.StoredTokens.model_validate_json(login.state).tokens:
            clients = [client.client_secret for client in (tokens.client, login.client) if client]
            for value in (tokens.access_token, tokens.refresh_token, tokens.extra.get("id_token"), *clients):
                if isinstance(value, str):
                    self._vault.hold(value)


class Authorizer(httpx2.Auth):
    """Puts a login's token on requests to its server. It never asks the user: it raises `Refusal`."""

    def __init__(self, id: str, login: Login, vault: Vault, env: Mapping[str, str]) -> None:
        self._id, self._url = id, login.url
        self._store = TokenStore(id, login.url, vault, env)
        self._user = _user(login, self._store, env)
        self._refreshes = refreshes(vault)

    async def _token(self, rejected: str | None, challenge: sdk.Challenge | None) -> str:
        """The access token, refreshed if it is about to expire or is the `rejected` one."""
        with _refusing(self._id):
            return await self._user.get_access_token(rejected_token=rejected, challenge=challenge)

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        # By origin, since a legacy SSE server takes its messages at another path.
        if origin_of(str(request.url)) != origin_of(self._url):
            yield request
            return
        token, challenge = None, None
        for _ in range(_ATTEMPTS):
            token = await asyncio.shield(self._refreshes.start(self._token(token, challenge)))
            request.headers["Authorization"] = f"Bearer {token}"
            response = yield request
            if (challenge := sdk.Challenge.from_response(response, self._url)) is None:
                return
            if challenge.insufficient_scope:
                await self._store.want(challenge.scopes)
                raise login_required(
                    self._id, f"this call needs the scopes {' '.join(challenge.scopes)!r:.200}"
                )
        raise login_required(self._id, "it rejects the tokens that its issuer gives")

    async def logout(self) -> bool:
        """Forget the login, and return whether the issuer revoked its tokens too."""
        with _refusing(self._id):
            return await self._user.delete_tokens()


class Attempt:
    """A login under way. It is kept in memory, so one that fails leaves the stored login as it was."""

    def __init__(self, id: str, login: Login, scopes: Sequence[str] | None, env: Mapping[str, str]) -> None:
        self._id, self._login, self._scopes, self._env = id, login, scopes, env
        self._memory = sdk.InMemoryOAuthStore()
        self._session = secrets.token_hex(16)

    async def issuer(self) -> str:
        """The issuer that the server names."""
        with _refusing(self._id):
            return (await _user(self._login, self._memory, self._env).discover()).authorization_server.issuer

    async def begin(self, client: OAuthClient | None, port: int) -> sdk.AuthorizationRequest:
        self._login = self._login.model_copy(update={"client": client})
        with _refusing(self._id):
            self._user = _user(self._login, self._memory, self._env, self._scopes)
            return await self._user.start_authorization(
                session_id=self._session,
                additional_scopes=self._login.wanted if self._scopes is None else (),
                redirect_uri=f"http://127.0.0.1:{port}/{{issuer_hash}}/callback",
            )

    async def finish(self, address: str, vault: Vault) -> None:
        """Trade the code in the address that the browser landed on for tokens, and store them."""
        with _refusing(self._id):
            await self._user.finish_authorization(address, session_id=self._session)
        context = sdk.AuthContext(server_url=self._login.url, user_id=_USER)
        state = await self._memory.get(sdk.StoreKey(kind="tokens", context=context))
        store = TokenStore(self._id, self._login.url, vault, self._env)
        await store.replace(self._login.model_copy(update={"state": state}))


class _CallersRoute(httpx2.AsyncBaseTransport):
    """Reaches the issuer by the caller's proxy and certificates. The SDK opens one for each exchange."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._opened = AsyncExitStack()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url, env = str(request.url), self._env
        transport = await route(origin_of(url), proxy_for(url, env), authorities(env), encrypted=True)
        await self._opened.enter_async_context(transport)
        return await transport.handle_async_request(request)

    async def aclose(self) -> None:
        await self._opened.aclose()


def _user(
    login: Login, store: sdk.OAuthStore, env: Mapping[str, str], scopes: Sequence[str] | None = None
) -> sdk.UserAuth:
    client = sdk.RegisteredClient(**login.client.model_dump()) if login.client else None
    settings = sdk.ServerSettings(client=client, scopes=scopes, allow_insecure_http=login.insecure)
    app = sdk.OAuthApp(
        "keelson-mcp",
        store=store,
        server_settings={login.url: settings},
        http_client_factory=lambda: httpx2.AsyncClient(transport=_CallersRoute(env), trust_env=False),
    )
    return app.auth(login.url, user_id=_USER)


@contextmanager
def _refusing(id: str) -> Iterator[None]:
    try:
        yield
    except sdk.OAuthError as error:
        raise _refusal(id, error) from None


def _refusal(id: str, error: sdk.OAuthError) -> Refusal:
    if isinstance(error.__cause__, Refusal):
        return error.__cause__  # The vault's, or the route's.
    match error:
        case sdk.AuthorizationRequiredError():
            return login_required(id, f"its tokens no longer work ({error})")
        case sdk.OAuthUnavailableError():
            message = f"The issuer of {id} is unavailable: {error}."
            return Refusal("issuer_unavailable", message, "Nothing is lost; try again shortly.")
        case sdk.PreRegistrationRequiredError():
            return Refusal(
                "registration_required",
                f"The issuer of {id}, {error.issuer}, does not register clients by itself.",
                f"Register one there with the redirect URI {error.redirect_uri}, and add "
                f'`oauth = {{ client_id = "…" }}` to [servers.{id}]. If the issuer insists on that port, '
                f"give it to `keelson-mcp login {id} --port`.",
            )
    return Refusal("login_failed", f"The login to {id} failed: {error}.", f"Run `keelson-mcp login {id}`.")
