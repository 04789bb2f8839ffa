"""Reads version 0.1 of the MCP registry API."""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import quote, urlsplit

import httpx2
from pydantic import BaseModel, ValidationError

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.mcp_registry.server_json import NAME, Page, Published
from keelson_mcp.settings.config import RegistrySettings
from keelson_mcp.system.http_client import authorities, cause_of, route
from keelson_mcp.system.proxies import proxy_for

TIMEOUT_SECONDS = 30
MAX_BYTES = 16 * 1024 * 1024
_PAGE_SIZE = 100
_MAX_PAGES = 20
_REMEDY = "Try again, or check `url` under [registry] in config.toml."
Reply = TypeVar("Reply", bound=BaseModel)


@dataclass
class Found:
    servers: list[Published] = field(default_factory=list)
    unreadable: int = 0
    more: bool = True


class RegistryClient:
    def __init__(self, url: str, env: Mapping[str, str]) -> None:
        self._url, self._env = url.rstrip("/"), env
        self._title = f"The registry at {urlsplit(url).hostname}"
        self.is_official = self._url == RegistrySettings().url

    async def search(self, text: str, limit: int) -> Found:
        """The latest version of each server whose name contains the text."""
        found, query = Found(), {"search": text, "version": "latest", "limit": str(min(limit, _PAGE_SIZE))}
        for _ in range(_MAX_PAGES):
            if (page := await self._get("servers", query, Page)) is None:
                raise Refusal("registry_failed", f"{self._title} has no /v0.1/servers.", _REMEDY)
            for each in page.servers:
                try:
                    published = Published.model_validate(each)
                except ValidationError:
                    found.unreadable += 1
                else:
                    found.servers += [] if published.status == "deleted" else [published]
            query["cursor"] = page.metadata.next_cursor
            if not query["cursor"] or len(found.servers) >= limit:
                break
        return Found(found.servers[:limit], found.unreadable, bool(query["cursor"] or found.servers[limit:]))

    async def server(self, wanted: str) -> Published:
        """Get `NAME`, or `NAME@VERSION`."""
        name, _, version = wanted.partition("@")
        remedy = "`keelson-mcp search TEXT` shows the names."
        if not re.fullmatch(NAME, name):
            raise Refusal("bad_arguments", f"{name!r} is not a name such as io.github.user/weather.", remedy)
        path = f"servers/{quote(name, safe='')}/versions/{quote(version or 'latest', safe='')}"
        published = await self._get(path, {}, Published)
        if published is None or published.status == "deleted":
            verb = "has no" if published is None else "has withdrawn the"
            raise Refusal("unknown_server", f"{self._title} {verb} server {wanted}.", remedy)
        return published

    async def _get(self, path: str, query: dict[str, str], model: type[Reply]) -> Reply | None:
        """None means that there is no such thing."""
        url, body = f"{self._url}/v0.1/{path}", bytearray()
        proxy, trusted = proxy_for(url, self._env), authorities(self._env)
        transport = await route("the registry", proxy, trusted, encrypted=url.startswith("https:"))
        try:
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                httpx2.AsyncClient(transport=transport, timeout=None, trust_env=False) as http,
                http.stream("GET", url, params=query) as response,
            ):
                if response.status_code == 404:
                    return None
                if not response.is_success:
                    message = f"{self._title} answered HTTP {response.status_code}."
                    raise Refusal("registry_failed", message, _REMEDY)
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > MAX_BYTES:
                        raise Refusal("registry_failed", f"{self._title} sent over {MAX_BYTES >> 20} MiB.")
            return model.model_validate_json(body)
        except (httpx2.HTTPError, TimeoutError) as error:
            message = f"{self._title} cannot be reached: {cause_of(error)}."
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the reply"
            message = f"{self._title} sent a faulty reply. In {where}: {first['msg']}."
        raise Refusal("registry_failed", message, _REMEDY)
