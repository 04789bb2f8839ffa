"""The host's services for ribs. Features register them here, and `RibContext` calls them."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import InstanceOf, ValidationError, validate_call

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.settings.home import Home
from keelson_mcp.tools.executor import Executor
from keelson_mcp.vault.vault import Vault

Service = TypeVar("Service", bound=Callable[..., Awaitable[Any]])
Serving = InstanceOf[Call]
"""The call that a rib is serving when it asks. Its caller is the rib, in the original caller's project."""


class RibServices:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._provided: dict[str, Callable[..., Awaitable[Any]]] = {}

    def provide(self, service: Service) -> Service:
        """Register `async def name(call: Serving, /, **params)`. The rib's id is `call.caller.name`.

        The parameters are untrusted, and are validated against their annotations.
        """
        self._provided[service.__name__] = service
        return service

    async def use(self, service: str, call: Call, params: Json) -> Any:
        if service not in self._provided:
            raise Refusal("unknown_service", f"The host has no service {service[:100]!r}.")
        try:
            return await _checked(self._provided[service])(call, **params)
        except ValidationError as error:
            raise Refusal("bad_arguments", f"The rib {call.caller.name} misused {service}: {error}") from None


@cache
def _checked(service: Service) -> Service:
    return validate_call(service)


class RibHostLink:
    """The `HostLink` of one rib. Every request is made with that rib as the caller."""

    def __init__(self, id: str, services: RibServices) -> None:
        self._id = id
        self._services = services

    @property
    def data(self) -> Path:
        path = self._services.home.rib_data(self._id)
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return path

    async def request(self, service: str, call: Call, params: Json) -> Any:
        as_rib = replace(call, caller=call.caller.delegate("rib", self._id))
        return await self._services.use(service, as_rib, params)


def provide_basics(services: RibServices, executor: Executor, vault: Vault) -> None:
    @services.provide
    async def secret(call: Serving, /, name: str) -> str:
        prefix = f"rib_{call.caller.name}_"
        return await vault.get(prefix + name.removeprefix(prefix), call.caller.env)

    @services.provide
    async def call_tool(call: Serving, /, name: str, arguments: Json) -> Json:
        return await executor.call(call.nested(name, arguments))
