"""The HTTP client for one gateway and one caller. It turns failures into refusals."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Self
from urllib.parse import urlsplit

import httpx2

from keelson_mcp.contract.json import Json, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.models.openai_api.errors import ApiError, message_in, retry_after
from keelson_mcp.features.models.variables import config_variables
from keelson_mcp.settings.providers import ProviderEntry, check_base_url
from keelson_mcp.settings.variables import variables
from keelson_mcp.system.http_client import authorities, cause_of, route
from keelson_mcp.system.proxies import proxy_for
from keelson_mcp.version import VERSION

CONNECT_SECONDS = 10
MAX_ERROR_BYTES = 64 * 1024
MAX_STREAM_BYTES = 64 * 1024 * 1024


class ApiClient:
    def __init__(self, id: str, base: str, client: httpx2.AsyncClient, core: Core) -> None:
        self.id, self.base, self._client, self._core = id, base, client, core
        self.origin = "{0.scheme}://{0.netloc}".format(urlsplit(base))
        """The only part of the URL that is shown, since some services put keys in the path."""
        self.server: str | None = None
        """The `Server` header of the last response."""

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, id: str, entry: ProviderEntry, core: Core, env: Mapping[str, str]
    ) -> AsyncIterator[Self]:
        values = config_variables(core.home, id, env)
        key = (await values.read(core.vault, entry.api_key or "")).strip()
        core.vault.hold(key)
        if not (key.isascii() and key.isprintable()):
            message = f"The key of the provider {id} holds a line break or is not printable ASCII."
            raise Refusal("bad_config", message, "Set it again with `keelson-mcp secret set`.")
        template = entry.base_url or ""
        keyed = bool(key) or any(variable.kind == "secret" for variable in variables(template))
        try:
            base = check_base_url((await values.read(core.vault, template)).strip(), keyed=keyed)
        except ValueError as error:
            raise Refusal("bad_config", f"The base_url of the provider {id}, filled in: {error}.") from None
        base = urlsplit(base).geturl()
        transport = await route(
            f"the provider {id}", proxy_for(base, env), authorities(env), encrypted=base.startswith("https:")
        )
        headers = {"user-agent": f"keelson-mcp/{VERSION}", "accept-encoding": "identity"}
        async with httpx2.AsyncClient(
            headers=headers | ({"authorization": f"Bearer {key}"} if key else {}),
            transport=transport,
            trust_env=False,
            follow_redirects=False,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),  # `StreamMonitor` times the rest.
        ) as client:
            yield cls(id, base, client, core)

    @contextlib.asynccontextmanager
    async def request(self, path: str, body: Json | None = None) -> AsyncIterator[httpx2.Response]:
        """A successful response, to be read inside the block. Raises `ApiError` or `Refusal`."""
        parts = urlsplit(self.base)
        # People paste an endpoint's whole address as often as its base.
        root = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/responses")
        url = parts._replace(path=f"{root}/{path}", fragment="").geturl()
        headers = {"content-type": "application/json", "accept": "text/event-stream"} if body else {}
        try:
            request = self._client.build_request(
                "POST" if body else "GET", url, headers=headers, content=encode(body) if body else None
            )
            response = await self._client.send(request, stream=True)
        except (httpx2.ReadError, httpx2.WriteError, httpx2.RemoteProtocolError):
            raise ApiError(0, "") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, UnicodeError) as error:
            refused = isinstance(error, httpx2.ProxyError)
            cause = "the proxy refused the connection" if refused else cause_of(error)
            message = f"The provider {self.id} cannot be reached at {self.origin}: {cause}."
            raise Refusal("provider_unreachable", message, "Check that it runs, and its base_url.") from None
        self.server = response.headers.get("server")
        async with contextlib.aclosing(response):
            if not response.is_success:
                wait = retry_after(response.headers.get("retry-after", ""), time.time())
                raise ApiError(response.status_code, await _error_text(response), wait)
            yield response

    async def events(self, response: httpx2.Response) -> AsyncGenerator[str, None]:
        """The data of each event. A lost connection just ends them, and the caller detects a cut answer."""
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            quoted = self.quote(await _error_text(response))
            message = f"The provider {self.id} did not answer with a stream{quoted}"
            raise Refusal("bad_stream", message, "Check its base_url, which often ends in /v1.")
        response.encoding = "utf-8-sig"
        with contextlib.suppress(httpx2.HTTPError, OSError):
            async for event in httpx2.EventSource(response, max_event_size=MAX_STREAM_BYTES):
                if response.num_bytes_downloaded > MAX_STREAM_BYTES:
                    message = f"The answer of the provider {self.id} is over {MAX_STREAM_BYTES >> 20} MiB."
                    raise Refusal("output_too_large", message)
                if event.data.strip():
                    yield event.data

    def quote(self, text: str) -> str:
        """Quote the server at the end of a sentence. Masking comes first, or a cut could show half a key."""
        text = " ".join(self._core.redactor.records.apply(text).split())[:500].rstrip(".")
        return f": {text}." if text else "."

    def describe(self, error: ApiError) -> str:
        did = f"answered HTTP {error.status}" if error.status else "closed the connection"
        return f"The provider {self.id} at {self.origin} {did}{self.quote(error.text)}"

    def refusal(self, error: ApiError) -> Refusal:
        message, entry = self.describe(error), f"[providers.{self.id}] in config.toml"
        wait = f"It asks for a wait of {error.retry_after:.0f} s." if error.retry_after else ""
        match error.status:
            case 401 | 403:
                remedy = f"Check the api_key of {entry}, and set its secret with `keelson-mcp secret set`."
                return Refusal("provider_unauthorized", message, remedy)
            case 429:
                return Refusal(
                    "rate_limited", message, wait or "Try again later, or check the account's limits."
                )
            case 404 | 405:
                remedy = f"Check the model of {entry}, and its base_url, which often ends in /v1."
                return Refusal("provider_failed", message, remedy)
            case status if 300 <= status < 400:
                remedy = f"A redirect is never followed. Put the final address in {entry}."
                return Refusal("bad_redirect", message, remedy)
        return Refusal("provider_failed", message, wait)


async def _error_text(response: httpx2.Response) -> str:
    body = bytearray()
    with contextlib.suppress(TimeoutError, httpx2.HTTPError, OSError):
        async with asyncio.timeout(CONNECT_SECONDS):
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > MAX_ERROR_BYTES:
                    break
    return message_in(body.decode("utf-8-sig", "replace"))
