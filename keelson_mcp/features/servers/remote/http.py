"""Sends HTTP requests to one endpoint, with its credentials. Failures are raised as refusals."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from urllib.parse import urljoin

import httpx2

from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.features.servers.remote.connection import HANDSHAKE_METHODS
from keelson_mcp.features.servers.remote.endpoint import CONNECT_SECONDS, Endpoint, origin_of, status_text
from keelson_mcp.protocol.errors import INVALID_REQUEST
from keelson_mcp.protocol.framing import EDGE_BYTES, Malformed, read, too_large
from keelson_mcp.system.http_client import BadProxy, cause_of, route
from keelson_mcp.version import VERSION

JSON = "application/json"
EVENTS = "text/event-stream"
MAX_REDIRECTS = 5
MAX_ERROR_BYTES = 1024 * 1024
KEEP_ALIVE_SECONDS = 4
"""Under the 5 s of Node and uvicorn: a request that meets a closing connection cannot be sent again."""


class HttpRejected(Exception):
    """An HTTP error status, with the JSON-RPC error in its body if there was one."""

    def __init__(self, status: int, error: Json | None) -> None:
        self.status = status
        self.error = error


class HttpSession:
    def __init__(self, endpoint: Endpoint, client: httpx2.AsyncClient) -> None:
        self.endpoint = endpoint
        self._client = client
        self._headers = {"user-agent": f"keelson-mcp/{VERSION}", **dict(endpoint.headers)}

    @classmethod
    async def create(cls, endpoint: Endpoint, auth: httpx2.Auth | None) -> "HttpSession":
        try:
            transport = await route(
                endpoint.origin,
                endpoint.proxy,
                (endpoint.ca_file, endpoint.ca_folder),
                encrypted=endpoint.encrypted or auth is not None,
                limits=httpx2.Limits(max_keepalive_connections=8, keepalive_expiry=KEEP_ALIVE_SECONDS),
            )
        except BadProxy:
            raise endpoint.unreachable("the proxy is not a valid http:// or https:// URL") from None
        timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)
        return cls(
            endpoint, httpx2.AsyncClient(auth=auth, transport=transport, trust_env=False, timeout=timeout)
        )

    async def clone(self) -> "HttpSession":
        """A session like this one, with its own connection pool."""
        return await self.create(self.endpoint, self._client.auth)

    async def close(self) -> None:
        await self._client.aclose()

    @contextlib.asynccontextmanager
    async def exchange(
        self, method: str, headers: Mapping[str, str], message: Json | None = None, url: str | None = None
    ) -> AsyncIterator[httpx2.Response]:
        """A successful response, to be read inside the block. Raises `HttpRejected` or `Refusal`."""
        endpoint, url = self.endpoint, url or self.endpoint.url
        body = None if message is None else encode(message)
        ours = {"accept": EVENTS} if method == "GET" else {"accept": f"{JSON}, {EVENTS}"}
        ours |= {"accept-encoding": "identity"} | ({"content-type": JSON} if body else {})
        headers = {**self._headers, **ours, **headers}
        try:
            for _ in range(MAX_REDIRECTS):
                async with self._client.stream(method, url, headers=headers, content=body) as response:
                    if response.is_success:
                        yield response
                        return
                    if response.status_code == 401:
                        raise endpoint.unauthorized()
                    if not response.has_redirect_location:
                        raise HttpRejected(response.status_code, await self._error_in(response))
                    url = self.within_origin(url, response.headers["location"])
                    if method != "GET" and response.status_code not in (307, 308):
                        raise HttpRejected(response.status_code, None)  # It would turn into a GET.
            raise endpoint.unreachable("it redirects without end")
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise endpoint.unreachable(cause_of(error)) from None
        except httpx2.ProxyError:
            raise endpoint.unreachable("the proxy refused the connection") from None
        except httpx2.InvalidURL:
            raise endpoint.unreachable("its URL is not valid") from None
        except httpx2.SSEError:
            raise endpoint.interrupted(too_large(b"", b"").problem) from None
        except (httpx2.HTTPError, OSError, UnicodeError) as error:
            raise endpoint.interrupted(cause_of(error)) from None

    def within_origin(self, base: str, location: str) -> str:
        """Resolve a location from the server. Refuse any origin but the one that the credentials are for."""
        with contextlib.suppress(ValueError):
            location = urljoin(base, location)
        if origin_of(location) != self.endpoint.origin:
            raise self.endpoint.redirected(location)
        return location

    async def _error_in(self, response: httpx2.Response) -> Json | None:
        with contextlib.suppress(ValueError, RecursionError, TimeoutError, httpx2.HTTPError):
            async with asyncio.timeout(CONNECT_SECONDS):
                body = await _read(response, MAX_ERROR_BYTES) if kind_of(response) == JSON else b""
            match decode(body):
                case {"jsonrpc": "2.0", "error": {"code": int()} as error}:
                    return self.endpoint.mask.apply(dict(error))
        return None

    def answer_to(self, request: Json, rejected: HttpRejected) -> Json:
        """The JSON-RPC error that a rejection stands for. Where it stands for none, raises `Refusal`."""
        endpoint, status, error = self.endpoint, rejected.status, rejected.error
        cause = f"it answered {status_text(status)}"
        if error is None and request["method"] in HANDSHAKE_METHODS:
            if status > 500 or (status == 500 and request["method"] == "initialize"):
                raise endpoint.unreachable(cause)
            # As an error of the protocol, so that the other protocol version is tried.
            error = {"code": INVALID_REQUEST, "message": f"{endpoint.origin} answered {status_text(status)}."}
        if error is not None:
            return {"jsonrpc": "2.0", "id": request["id"], "error": error}
        if status >= 500:
            raise endpoint.interrupted(cause)
        raise Refusal("server_refused", f"The server {endpoint.id} refused the request: {cause}.")


def kind_of(response: httpx2.Response) -> str:
    return str(response.headers.get("content-type", "")).partition(";")[0].strip().lower()


async def _read(response: httpx2.Response, limit: int) -> bytearray:
    """The body, or enough of it to show that it is past the limit."""
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > limit:
            break
    return body


async def message_in(response: httpx2.Response) -> Json | Malformed:
    body = await _read(response, MAX_MESSAGE_BYTES)
    return too_large(bytes(body[:EDGE_BYTES]), b"") if len(body) > MAX_MESSAGE_BYTES else await read(body)


def events_in(response: httpx2.Response) -> AsyncIterator[httpx2.ServerSentEvent]:
    response.encoding = "utf-8-sig"
    return aiter(httpx2.EventSource(response, max_event_size=MAX_MESSAGE_BYTES + EDGE_BYTES))


async def message_of(event: httpx2.ServerSentEvent) -> Json | Malformed | None:
    """None for an event that only keeps a stream alive or makes it resumable."""
    return await read(event.data.encode()) if event.event == "message" and event.data.strip() else None
