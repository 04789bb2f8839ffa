"""Sends HTTP requests to one endpoint, with its credentials. Failures are raised as refusals."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from urllib.parse import urljoin

import httpx2

from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.features.servers.connection import Unavailable
from keelson_mcp.features.servers.remote.connection import HANDSHAKE_METHODS
from keelson_mcp.features.servers.remote.endpoint import CONNECT_SECONDS, Endpoint, origin_of, status_text
from keelson_mcp.features.servers.remote.headers_helper import HeadersHelper
from keelson_mcp.protocol.errors import INVALID_REQUEST, RpcError
from keelson_mcp.protocol.framing import EDGE_BYTES, Malformed, read, too_large
from keelson_mcp.system.http_client import BadProxy, cause_of, route
from keelson_mcp.version import VERSION

JSON = "application/json"
EVENTS = "text/event-stream"
MAX_REDIRECTS = 5
MAX_ERROR_BYTES = 1024 * 1024
ERROR_BODY_SECONDS = 5
KEEP_ALIVE_SECONDS = 4
"""Under the 5 s of Node and uvicorn: a request that meets a closing connection cannot be sent again."""


class HttpRejected(Exception):
    """An HTTP error status, with the JSON-RPC error in its body if there was one."""

    def __init__(self, status: int, error: Json | None, explanation: str = "") -> None:
        self.status = status
        self.error = error
        self.cause = f"answered {status_text(status)}{explanation}"


class HttpSession:
    def __init__(self, endpoint: Endpoint, client: httpx2.AsyncClient, helper: HeadersHelper | None) -> None:
        self.endpoint = endpoint
        self._client = client
        self._helper = helper
        self._renewing = asyncio.Lock()

    @classmethod
    async def create(
        cls, endpoint: Endpoint, auth: httpx2.Auth | None, helper: HeadersHelper | None = None
    ) -> "HttpSession":
        try:
            transport = await route(
                endpoint.origin,
                endpoint.proxy,
                endpoint.trusted,
                certificate=endpoint.certificate,
                encrypted=endpoint.encrypted or auth is not None,
                limits=httpx2.Limits(max_keepalive_connections=8, keepalive_expiry=KEEP_ALIVE_SECONDS),
            )
        except BadProxy:
            raise endpoint.unreachable("the proxy is not a valid http:// or https:// URL") from None
        timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)
        return cls(
            endpoint,
            httpx2.AsyncClient(auth=auth, transport=transport, trust_env=False, timeout=timeout),
            helper,
        )

    async def clone(self) -> "HttpSession":
        """A session like this one, with its own connection pool."""
        return await self.create(self.endpoint, self._client.auth, self._helper)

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
        may_renew = True
        try:
            for _ in range(MAX_REDIRECTS):
                endpoint = self.endpoint
                sent = {"user-agent": f"keelson-mcp/{VERSION}", **dict(endpoint.headers), **ours, **headers}
                async with self._client.stream(method, url, headers=sent, content=body) as response:
                    if response.is_success:
                        yield response
                        return
                    if response.status_code == 401 and self._helper and may_renew:
                        may_renew = False
                        await self._renew_headers(self._helper, endpoint)
                        continue
                    if not response.has_redirect_location:
                        raise await _rejection(endpoint, response)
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

    async def _renew_headers(self, helper: HeadersHelper, refused: Endpoint) -> None:
        """Requests that were refused with the same headers share one run of the helper."""
        async with self._renewing:
            if self.endpoint is refused:
                self.endpoint = await helper.run()

    def answer_to(self, request: Json, rejected: HttpRejected) -> Json:
        """The JSON-RPC error that a rejection stands for. Where it stands for none, raises `Refusal`.

        Raises `Unavailable` if the status is about the server. A 400, 404 or 500 may be one call's fault.
        """
        endpoint, status, error = self.endpoint, rejected.status, rejected.error
        cause = f"it {rejected.cause}"
        if error is None and request["method"] in HANDSHAKE_METHODS:
            if status > 500 or (status == 500 and request["method"] == "initialize"):
                raise endpoint.unreachable(cause)
            # As an error of the protocol, so that the other protocol version is tried.
            error = {"code": INVALID_REQUEST, "message": f"{endpoint.origin} {rejected.cause}."}
        refused = Refusal("server_refused", f"The server {endpoint.id} refused the request: {cause}.")
        if error is None:
            raise endpoint.interrupted(cause) if status >= 500 else refused
        if (status > 500 or status in (403, 429)) and request["method"] not in HANDSHAKE_METHODS:
            raise Unavailable(RpcError.from_wire(error), refused)
        return {"jsonrpc": "2.0", "id": request["id"], "error": error}


async def _rejection(endpoint: Endpoint, response: httpx2.Response) -> HttpRejected | Refusal:
    status, retry_after, body = response.status_code, response.headers.get("retry-after"), bytearray()
    with contextlib.suppress(TimeoutError, httpx2.HTTPError):
        async with asyncio.timeout(ERROR_BODY_SECONDS):
            body = await _read(response, MAX_ERROR_BYTES)
    explanation = endpoint.explanation(body, retry_after)
    if status == 401:
        return endpoint.unauthorized(explanation)
    error = None
    with contextlib.suppress(ValueError, RecursionError):
        match decode(body) if kind_of(response) == JSON else None:
            case {"jsonrpc": "2.0", "error": {"code": int()} as found}:
                error = endpoint.mask.apply(dict(found))
    if error and retry_after:
        wait = endpoint.explanation(b"", retry_after)
        error["message"] = f"{error.get('message', '')} ({status_text(status)}{wait})"
    return HttpRejected(status, error, explanation)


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
