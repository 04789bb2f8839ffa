"""The policies that ribs declare."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Ask, Call, Spec, Tool
from keelson_mcp.protocol import large_json
from keelson_mcp.tools.names import matches, owner
from keelson_mcp.tools.policy.rules import with_reason
from keelson_mcp.tools.redaction.redactor import Redactor, recordable
from keelson_mcp.tools.registry import Registry

_DECIDING: ContextVar[frozenset[str]] = ContextVar("deciding", default=frozenset())
"""The policies that are deciding some call above this one."""


class RibPolicies:
    """Asks each policy whose patterns match the tool. An `allow` only means no objection."""

    def __init__(
        self, registry: Registry, redactor: Redactor, execute: Callable[[Call, Tool], Awaitable[Json]]
    ) -> None:
        self._registry, self._redactor, self._execute = registry, redactor, execute
        self._broken: dict[str, tuple[Sequence[str], str]] = {}

    def deny_for(self, rib: str, patterns: Sequence[str], remedy: str) -> None:
        """Deny the calls that a broken rib's policies would have checked."""
        self._broken[rib] = patterns, remedy

    def stop_denying_for(self, rib: str) -> None:
        self._broken.pop(rib, None)

    def cover(self, spec: Spec) -> bool:
        """Whether any rib has a say in this tool's calls."""
        watched = [patterns for patterns, _ in self._broken.values()]
        for rib in self._registry.ribs().values():
            watched += rib.manifest.policies.values()
        return any(matches(pattern, spec) for patterns in watched for pattern in patterns)

    async def check(self, spec: Spec, call: Call) -> list[Ask]:
        for id, (patterns, remedy) in self._broken.items():
            if any(matches(pattern, spec) for pattern in patterns):
                message = f"{spec.name} is denied, because the rib {id}, which judges it, is broken."
                raise Refusal("denied", message, remedy)
        asks: list[Ask] = []
        for rib in self._registry.ribs().values():
            for name, patterns in rib.manifest.policies.items():
                # A policy does not check the calls that it makes in order to decide.
                if (hook := rib.hook(name)).spec.name in _DECIDING.get():
                    continue
                if any(matches(pattern, spec) for pattern in patterns):
                    asks += await self._consult(hook, spec, call)
        return asks

    async def _consult(self, hook: Tool, spec: Spec, call: Call) -> list[Ask]:
        mask = self._redactor.outbound

        def hide() -> Json:
            return mask.apply(recordable(spec, call.arguments))

        masked = await large_json.in_thread(hide) if large_json.is_long(call.arguments) else hide()
        proposed = {"tool": spec.name, "arguments": masked, "capabilities": sorted(spec.capabilities)}
        source = f"the {hook.spec.definition['name']} of the rib {owner(hook.spec.name)}"
        denied = f"{spec.name} is denied by {source}"
        deciding = _DECIDING.set(_DECIDING.get() | {hook.spec.name})
        try:
            result = await self._execute(call.nested(hook.spec.name, {"call": proposed}), hook)
        except Refusal as failure:
            raise Refusal("denied", f"{denied}, which failed: {failure.message}", failure.remedy) from None
        finally:
            _DECIDING.reset(deciding)
        remedy = "Do without it, or ask the user."
        match result.get("structuredContent"):
            case {"decision": "allow"}:
                return []
            case {"decision": "ask", "reason": str(reason)}:
                return [Ask(source, self._redactor.outbound.apply(reason)[:500])]
            case {"decision": "deny", "reason": str(reason)}:
                reason = self._redactor.results.apply(reason)[:500]
                raise Refusal("denied", with_reason(denied, reason), remedy)
        raise Refusal("denied", f"{denied}, which gave no verdict.", remedy)
