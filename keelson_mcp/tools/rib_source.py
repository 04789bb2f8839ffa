"""A rib as a source of tools, wherever its code runs."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.manifest import Function, Manifest
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES, Bounds, Call, Listing, ResourceProvider, Spec, Tool
from keelson_mcp.tools.block_provenance import stamped
from keelson_mcp.tools.names import mint


class Runner(Protocol):
    """Where a rib's functions run: inside the host, or confined in a process of their own."""

    @property
    def manifest(self) -> Manifest: ...

    async def invoke(self, name: str, call: Call, *, hook: bool) -> Json: ...


@dataclass(frozen=True, eq=False)
class _Bound:
    spec: Spec
    function: Callable[[Call], Awaitable[Json]]

    async def run(self, call: Call) -> Json:
        return await self.function(call)


class RibSource:
    def __init__(self, id: str, runner: Runner, shelf: ResourceProvider | None = None) -> None:
        self.id = id
        self._runner = runner
        self._shelf = shelf

    @property
    def manifest(self) -> Manifest:
        return self._runner.manifest

    @cached_property
    def names(self) -> dict[str, str]:
        """The minted name of each tool."""
        return mint(self.id, self.manifest.tools)

    def hook(self, name: str) -> Tool:
        """For `Executor.call`. Like the operator's reads, a hook passes no policy and is not recorded."""
        function = replace(self.manifest.hooks[name], operator_only=True, capabilities=frozenset(["read"]))
        return self._tool(f"mcp__{self.id}__{name}", name, function, hook=True)

    def _tool(self, minted: str, name: str, declared: Function, *, hook: bool) -> Tool:
        spec = Spec(
            minted,
            declared.definition,
            declared.capabilities,
            declared.bounds,
            declared.operator_only,
            declared.unrecorded,
        )
        is_read = not hook and any(block.read == name for block in self.manifest.blocks.values())

        async def run(call: Call) -> Json:
            result = await self._runner.invoke(name, call, hook=hook)
            return stamped(call, result) if is_read else result

        return _Bound(spec, run)

    @cached_property
    def _offer(self) -> Listing:
        tools = (
            self._tool(self.names[name], name, found, hook=False)
            for name, found in self.manifest.tools.items()
        )
        offer = Listing({tool.spec.name: tool for tool in tools})
        if (shelf := self._shelf) is None:
            return offer
        bounds = Bounds(output_bytes=MAX_MESSAGE_BYTES)
        handlers = {"read": shelf.read, "subscribe": shelf.subscribe, "unsubscribe": shelf.unsubscribe}
        operations = {
            (method := f"resources/{verb}"): _Bound(
                Spec(f"mcp__{self.id}__{method}", {"name": method}, frozenset(["read"]), bounds), run
            )
            for verb, run in handlers.items()
        }
        return replace(
            offer, operations=operations, about={"capabilities": {"resources": {"subscribe": True}}}
        )

    def listing(self, caller: Caller) -> Listing:
        return replace(self._offer, resources=self._shelf.resources(caller)) if self._shelf else self._offer

    def prefetch(self, caller: Caller) -> None:
        return None

    async def load(self, caller: Caller) -> Listing:
        return self._offer

    def roots_changed(self, caller: Caller) -> None:
        pass

    def release(self, caller: Caller) -> None:
        if self._shelf:
            self._shelf.release(caller)
