"""A rib as a source of tools, wherever its code runs."""

import secrets
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.manifest import Function, Manifest
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES, Bounds, Call, Listing, ResourceProvider, Spec, Tool
from keelson_mcp.tools.block_provenance import stamped
from keelson_mcp.tools.names import namespace


class Runner(Protocol):
    """Where a rib's functions run: inside the host, or confined in a process of their own."""

    @property
    def manifest(self) -> Manifest: ...

    async def invoke(self, name: str, call: Call, *, hook: bool) -> Json: ...


@dataclass(frozen=True, eq=False)
class FunctionTool:
    spec: Spec
    run: Callable[[Call], Coroutine[Any, Any, Json]]


class RibSource:
    def __init__(
        self, id: str, runner: Runner, resources: ResourceProvider | None = None, *, version: str = ""
    ) -> None:
        self.id = id
        self.version = version or secrets.token_hex(8)
        """Tells one version of its code from another. Only an installed rib's outlasts the host."""
        self._runner = runner
        self._resources = resources

    @property
    def manifest(self) -> Manifest:
        return self._runner.manifest

    @cached_property
    def names(self) -> dict[str, str]:
        """The namespaced name of each tool."""
        return namespace(self.id, self.manifest.tools)

    def hook(self, name: str) -> Tool:
        """A hook as a tool for `Executor.call`. It skips the policies and is not recorded."""
        function = replace(self.manifest.hooks[name], operator_only=True, capabilities=frozenset(["read"]))
        return self._tool(f"mcp__{self.id}__{name}", name, function, hook=True)

    def _tool(self, namespaced: str, name: str, declared: Function, *, hook: bool) -> Tool:
        spec = Spec(
            namespaced,
            declared.definition,
            declared.capabilities,
            declared.bounds,
            declared.operator_only,
            declared.unrecorded,
            traits=declared.traits,
        )
        is_read = not hook and any(block.read == name for block in self.manifest.blocks.values())

        async def run(call: Call) -> Json:
            result = await self._runner.invoke(name, call, hook=hook)
            return stamped(call, result) if is_read else result

        return FunctionTool(spec, run)

    @cached_property
    def tools(self) -> dict[str, Tool]:
        """By namespaced name. They are the same for every caller."""
        return {
            self.names[name]: self._tool(self.names[name], name, function, hook=False)
            for name, function in self.manifest.tools.items()
        }

    @cached_property
    def _listing(self) -> Listing:
        if (provider := self._resources) is None:
            return Listing(self.tools)
        bounds = Bounds(output_bytes=MAX_MESSAGE_BYTES)
        handlers = {
            "read": provider.read,
            "subscribe": provider.subscribe,
            "unsubscribe": provider.unsubscribe,
        }
        operations: dict[str, Tool] = {}
        for verb, run in handlers.items():
            method = f"resources/{verb}"
            spec = Spec(f"mcp__{self.id}__{method}", {"name": method}, frozenset(["read"]), bounds)
            operations[method] = FunctionTool(spec, run)
        about = {"capabilities": {"resources": {"subscribe": True}}}
        return Listing(self.tools, operations=operations, about=about)

    def listing(self, caller: Caller) -> Listing:
        if self._resources is None:
            return self._listing
        return replace(self._listing, resources=self._resources.resources(caller))

    def prefetch(self, caller: Caller) -> None:
        return None

    async def load(self, caller: Caller) -> Listing:
        return self._listing

    def roots_changed(self, caller: Caller) -> None:
        pass

    def release(self, caller: Caller) -> None:
        if self._resources:
            self._resources.release(caller)
