"""Fetches a server's prompts, resources and templates. One that fails or hangs never costs it its tools."""

import asyncio
import logging
from dataclasses import replace

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.catalog.store import Ask, ServerCatalog, fetch_list
from keelson_mcp.protocol.errors import METHOD_NOT_FOUND, RpcError

GRACE_SECONDS = 2
"""How long the tools wait for these lists. A list that comes later is added then."""
_LISTS = {
    "prompts": ("prompts/list", "prompts", "name"),
    "resources": ("resources/list", "resources", "uri"),
    "templates": ("resources/templates/list", "resourceTemplates", "uriTemplate"),
}

logger = logging.getLogger(__name__)


class OptionalLists:
    """The lists that one running server last gave."""

    def __init__(self, server: str, ask: Ask, capabilities: Json, seconds: float) -> None:
        self._server, self._ask, self._seconds = server, ask, seconds
        self.declared = [
            field for field, (method, *_) in _LISTS.items() if method.split("/")[0] in capabilities
        ]
        self._found: dict[str, list[Json]] = {}

    def added_to(self, catalog: ServerCatalog) -> ServerCatalog:
        prompts, resources, templates = (self._found.get(field, []) for field in _LISTS)
        return replace(catalog, prompts=prompts, resources=resources, templates=templates)

    async def fetch(self) -> None:
        await asyncio.gather(*map(self._fetch, self.declared))

    async def _fetch(self, field: str) -> None:
        method, member, key = _LISTS[field]
        try:
            async with asyncio.timeout(self._seconds):
                self._found[field] = await fetch_list(self._ask, method, member, key)
        except TimeoutError:
            logger.warning("The server %s did not answer %s in %g s.", self._server, method, self._seconds)
        except (RpcError, Refusal) as error:
            if error.code != METHOD_NOT_FOUND:
                logger.warning("The server %s failed at %s: %s", self._server, method, error.message)
