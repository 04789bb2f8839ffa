"""The SDK's OAuth client, with the vault as its store and refusals as its errors.

The SDK refreshes under a lock that it takes by compare-and-set on the stored record, and finishes a
refresh even if the call is cancelled. So one atomic store per vault is what makes a refresh happen once.
Load this module with `oauth.import_client`.
"""

import asyncio
import hashlib
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AsyncExitStack
from weakref import WeakKeyDictionary

import httpx2
from mcp.client import oauth as sdk
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.remote.endpoint import origin_of
from keelson_mcp.features.servers.remote.oauth import (
    Login,
    Network,
    OAuthClient,
    login_required,
    read_login,
    refreshes,
    secret_name,
)
from keelson_mcp.features.servers.remote.oauth_refusals import credentials_refused, refusing
from keelson_mcp.system.http_client import authorities, route
from keelson_mcp.system.proxies import proxy_for
from keelson_mcp.vault.vault import Vault

_USER = "operator"
_THIS_PROCESS = secrets.token_hex(8)
_ATTEMPTS = 3
"""A request is sent with the stored token, with a refreshed one, and with one that overtook that."""
_EDITING: WeakKeyDictionary[Vault, asyncio.Lock] = WeakKeyDictionary()
_GRANTED: WeakKeyDictionary[Vault, sdk.InMemoryOAuthStore] = WeakKeyDictionary()
"""The tokens from client credentials, which all the connections of a host share."""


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


class _Authorizer(httpx2.Auth, ABC):
    """Puts a token on requests to one server. It never asks the user: it raises `Refusal`."""

    def __init__(self, id: str, user: sdk.UserAuth, vault: Vault) -> None:
        self._id, self._url, self._user, self._vault = id, user.server_url, user, vault
        self._refreshes = refreshes(vault)

    @abstractmethod
    async def _token(self, rejected: str | None, challenge: sdk.Challenge | None) -> str:
        """The access token, renewed if it is about to expire or is the `rejected` one."""

    @abstractmethod
    async def _refusal(self, cause: str, missing_scopes: Sequence[str] = ()) -> Refusal:
        """The refusal for a request that a renewed token would not help."""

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
                cause = f"this call needs the scopes {' '.join(challenge.scopes)!r:.200}"
                raise await self._refusal(cause, challenge.scopes)
        raise await self._refusal("it rejects the tokens that its issuer gives")


class CredentialsAuthorizer(_Authorizer):
    """Gets tokens with the client credentials grant. They stay in memory, as more can always be had."""

    def __init__(self, id: str, login: Login, vault: Vault, network: Network) -> None:
        store = _GRANTED.setdefault(vault, sdk.InMemoryOAuthStore())
        super().__init__(id, _user(id, login, store, network, sdk.client_credentials), vault)

    async def _token(self, rejected: str | None, challenge: sdk.Challenge | None) -> str:
        with refusing(self._id, browser=False):
            token = await self._user.get_access_token(rejected_token=rejected, challenge=challenge)
        self._vault.hold(token)
        return token

    async def _refusal(self, cause: str, missing_scopes: Sequence[str] = ()) -> Refusal:
        remedy = f"Add them to `oauth.scopes` in [servers.{self._id}]." if missing_scopes else ""
        return credentials_refused(self._id, cause, remedy)


class LoginAuthorizer(_Authorizer):
    """Uses and refreshes the tokens of a stored login."""

    def __init__(self, id: str, login: Login, vault: Vault, network: Network) -> None:
        self._store = TokenStore(id, login.url, vault, network.env)
        super().__init__(id, _user(id, login, self._store, network), vault)

    async def _token(self, rejected: str | None, challenge: sdk.Challenge | None) -> str:
        with refusing(self._id):
            return await self._user.get_access_token(rejected_token=rejected, challenge=challenge)

    async def _refusal(self, cause: str, missing_scopes: Sequence[str] = ()) -> Refusal:
        await self._store.want(missing_scopes)
        return login_required(self._id, cause)

    async def logout(self) -> bool:
        """Forget the login, and return whether the issuer revoked its tokens too."""
        with refusing(self._id):
            return await self._user.delete_tokens()


class Attempt:
    """A login under way. It is kept in memory, so one that fails leaves the stored login as it was."""

    def __init__(self, id: str, login: Login, network: Network) -> None:
        self._id, self._login, self._network = id, login, network
        self._memory = sdk.InMemoryOAuthStore()
        self._session = secrets.token_hex(16)

    async def issuer(self) -> str:
        """The issuer that the server names."""
        with refusing(self._id):
            found = await _user(self._id, self._login, self._memory, self._network).discover()
        return found.authorization_server.issuer

    async def begin(self, client: OAuthClient | None, port: int) -> sdk.AuthorizationRequest:
        self._login = self._login.model_copy(update={"client": client})
        with refusing(self._id):
            self._user = _user(self._id, self._login, self._memory, self._network)
            return await self._user.start_authorization(
                session_id=self._session,
                additional_scopes=self._login.wanted if self._login.scopes is None else (),
                redirect_uri=self._login.redirect_uri or f"http://127.0.0.1:{port}/{{issuer_hash}}/callback",
            )

    async def finish(self, address: str, vault: Vault) -> None:
        """Trade the code in the address that the browser landed on for tokens, and store them."""
        with refusing(self._id):
            await self._user.finish_authorization(address, session_id=self._session)
        context = sdk.AuthContext(server_url=self._login.url, user_id=_USER)
        state = await self._memory.get(sdk.StoreKey(kind="tokens", context=context))
        store = TokenStore(self._id, self._login.url, vault, self._network.env)
        await store.replace(self._login.model_copy(update={"state": state}))


class _CallersRoute(httpx2.AsyncBaseTransport):
    """Reaches the issuer by the caller's proxy and certificates. The SDK opens one for each exchange."""

    def __init__(self, server_url: str, network: Network) -> None:
        self._server, self._network = origin_of(server_url), network
        self._opened = AsyncExitStack()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url, env = str(request.url), self._network.env
        origin = origin_of(url)
        certificate = self._network.certificate if origin == self._server else None
        transport = await route(
            origin, proxy_for(url, env), authorities(env), encrypted=True, certificate=certificate
        )
        await self._opened.enter_async_context(transport)
        return await transport.handle_async_request(request)

    async def aclose(self) -> None:
        await self._opened.aclose()


def _user(
    id: str, login: Login, store: sdk.OAuthStore, network: Network, grant: sdk.Grant | None = None
) -> sdk.UserAuth:
    try:
        settings = sdk.ServerSettings(
            client=_registered(id, login.client) if login.client else None,
            grant=grant,
            scopes=(login.scopes or ()) if grant else login.scopes,
            issuer=login.issuer,
            resource=login.resource,
            # The SDK's default is a redirect URI for each issuer, which these two cannot have.
            allow_fixed_redirect_uri=bool(login.redirect_uri or login.client_metadata_url),
            assume_pkce_support=login.assume_pkce,
            skip_issuer_metadata_validation=login.allow_issuer_mismatch,
            allow_insecure_http=login.insecure,
        )
        app = sdk.OAuthApp(
            "keelson-mcp",
            store=store,
            client_metadata_url=login.client_metadata_url,
            server_settings={login.url: settings},
            http_client_factory=lambda: httpx2.AsyncClient(
                transport=_CallersRoute(login.url, network), trust_env=False
            ),
        )
    except ValueError as error:
        message = f"The `oauth` of {id} cannot be used: {error}."
        raise Refusal("bad_config", message, f"Correct it in [servers.{id}].") from None
    # Other credentials share neither a token nor the pause after a failure.
    account = hashlib.sha256(login.model_dump_json().encode()).hexdigest() if grant else None
    return app.auth(login.url, user_id=_USER, account=account)


def _registered(id: str, client: OAuthClient) -> sdk.RegisteredClient:
    return sdk.RegisteredClient(
        issuer=client.issuer,
        client_id=client.client_id,
        client_secret=client.client_secret,
        assertion_provider=_signer(id, client, client.private_key) if client.private_key else None,
    )


def _signer(id: str, client: OAuthClient, key: str) -> sdk.AssertionProvider:
    algorithm = client.signing_algorithm
    sign = SignedJWTParameters(
        issuer=client.client_id, subject=client.client_id, signing_key=key, signing_algorithm=algorithm
    ).create_assertion_provider()

    async def assertion(audience: str) -> str:
        try:
            return await sign(audience)
        except Exception:  # Its type depends on the kind of key, and the SDK would report an outage.
            raise Refusal(
                "bad_config",
                f"The `oauth.private_key` of {id} cannot sign with {algorithm}.",
                "Give an unencrypted PEM key, and its `oauth.signing_algorithm`, such as ES256 for P-256.",
            ) from None

    return assertion
