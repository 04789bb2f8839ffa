"""Gives the promoted entries to an MCP client in the handshake. It reads their rows, and never the index.

A client gets them only if it could recall them at once. The handshake is no call, so nobody can be asked.
"""

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call, Spec
from keelson_mcp.core import Core
from keelson_mcp.features.memory import prompt
from keelson_mcp.features.memory.entries import seen_from
from keelson_mcp.features.memory.store import MemoryStore

RECALL = "mcp__mem__recall"
_HOW_TO_READ = f"{RECALL} with an empty query gives them."


class HandshakeInstructions:
    def __init__(self, core: Core) -> None:
        self._core, self._store = core, MemoryStore(core.db)
        self._withheld_for_ribs = self._is_withheld_for_ribs()

    @property
    def _spec(self) -> Spec:
        return self._core.registry.ribs()["mem"].tools[RECALL].spec

    def paragraph(self, caller: Caller) -> str:
        core = self._core
        if caller.kind != "client" or not core.registry.lists(self._spec, caller):
            return ""
        # The project's come before the user's, and the newest first, in case not all fit.
        found = [entry for scope in seen_from(caller.project) for entry in self._store.instructions([scope])]
        if not found:
            return ""
        try:
            asks = core.rules.decide(self._spec, _recall(caller))
        except Refusal:
            return ""
        if asks or core.rib_policies.cover(self._spec):
            return f"The user has confirmed instructions for you. {_HOW_TO_READ}"
        shown = prompt.within(found, prompt.INSTRUCTION_CHARACTERS)
        lines = prompt.instruction_lines(core.redactor.results.apply(entry.text) for entry in reversed(shown))
        if left_out := len(found) - len(shown):
            lines.append(f"Instructions that did not fit here: {left_out}. {_HOW_TO_READ}")
        return "\n".join(lines)

    def may_cache(self, caller: Caller) -> bool:
        if caller.project is None:
            return not self._store.has_instructions()
        is_by_name = self._core.rules.depend_on_caller(self._spec, _recall(caller))
        return not (is_by_name and self._store.instructions(seen_from(caller.project)))

    def ribs_changed(self) -> None:
        before, self._withheld_for_ribs = self._withheld_for_ribs, self._is_withheld_for_ribs()
        if before != self._withheld_for_ribs:
            self._core.instructions_changed.fire()

    def _is_withheld_for_ribs(self) -> bool:
        # In this order, so that a boot with no instructions builds no rib's manifest.
        return self._store.has_instructions() and self._core.rib_policies.cover(self._spec)

    def trust_changed(self) -> None:
        if self._store.has_instructions():
            self._core.instructions_changed.fire()


def _recall(caller: Caller) -> Call:
    return Call(RECALL, {"query": ""}, caller)
