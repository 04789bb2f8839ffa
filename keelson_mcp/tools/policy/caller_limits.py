"""Limits what a rib or an MCP client may call, directly or through the workflows and models it starts."""

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call, Spec
from keelson_mcp.tools.names import matches, owner
from keelson_mcp.tools.registry import Registry


class CallerLimits:
    """The nearest rib or client in the chain decides, so a rib's inner calls use the rib's own grants."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def check(self, spec: Spec, call: Call) -> None:
        caller = call.caller
        # The registry already filters a client's tools, and a workflow's node is not a tool.
        if caller.kind == "client" or (caller.kind == "workflow" and "/" in spec.name):
            return
        if caller.kind == "model" and "reads_results" in spec.traits:
            return  # It only returns the rest of a call that was already allowed.
        if caller.searchable is not None and "finds_tools" in spec.traits:
            return  # It only shows the tools that the turn was given.
        for actor in reversed(caller.chain):
            kind, _, name = actor.partition(":")
            if kind == "rib":
                self._check_grant(name, spec)
                return
            if kind == "client":
                self._check_exposure(spec)
                return

    def _check_grant(self, id: str, spec: Spec) -> None:
        entry = self._registry.settings.config.ribs.get(id)
        if owner(spec.name) != id and not any(matches(p, spec) for p in (entry.may_call if entry else ())):
            remedy = f'To allow it, add "{spec.name}" to `may_call` under [ribs.{id}] in config.toml.'
            raise Refusal("denied", f"The rib {id} was not granted {spec.name}.", remedy)

    def _check_exposure(self, spec: Spec) -> None:
        if not self._registry.exposes(spec):
            message = f"{spec.name} is hidden from agents by [expose], and an agent started this work."
            raise Refusal("denied", message, "The user can start it from the command line.")
