"""Runs every call, from any caller to any tool.

resolve name → check arguments → policies → ledger: intent → run within bounds → redact → ledger: outcome
"""

import asyncio
import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from keelson_mcp.contract.json import Json, encode, size_of
from keelson_mcp.contract.progress import WAITING
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import RESULT, Ask, Call, Policy, Spec, Tool
from keelson_mcp.ledger.chain import Status, Summary, summarize
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.protocol import large_json
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.system.lazy import Lazy
from keelson_mcp.tools.disk_watch import DiskWatch
from keelson_mcp.tools.policy.approvals import Approvals
from keelson_mcp.tools.redaction.masks import Mask
from keelson_mcp.tools.redaction.redactor import Redactor, credentials, recordable
from keelson_mcp.tools.registry import Registry
from keelson_mcp.tools.telemetry.tracer import Telemetry
from keelson_mcp.tools.timeout import time_limit
from keelson_mcp.vault.vault import Vault

if TYPE_CHECKING:
    from keelson_mcp.tools.validation import ArgumentValidator

MAX_DEPTH = 16
_STATUS_OF: dict[str, Status] = {"denied": "denied", "timeout": "timeout"}
_NO_MASK = Mask(())
logger = logging.getLogger(__name__)


def new_trace() -> str:
    return f"{random.getrandbits(128):032x}"


class Executor:
    def __init__(
        self,
        registry: Registry,
        ledger: Ledger,
        redactor: Redactor,
        policies: Sequence[Policy],
        approvals: Approvals,
        vault: Vault,
        disks: DiskWatch,
        telemetry: Telemetry,
    ) -> None:
        self.redactor = redactor
        self._registry = registry
        self._ledger = ledger
        self._policies = list(policies)
        self._restatements: dict[str, Callable[[Json], Json | None]] = {}
        self._approvals = approvals
        self._vault = vault
        self._disks = disks
        self._telemetry = telemetry
        self._validators: WeakKeyDictionary[Tool, ArgumentValidator] = WeakKeyDictionary()
        self._validation = Lazy(
            lambda: asyncio.create_task(asyncio.to_thread(import_module, "keelson_mcp.tools.validation"))
        )
        """`jsonschema` is slow to import, so neither the boot nor other clients' calls wait for it."""

    async def warm(self) -> None:
        """Load what a first call would wait for."""
        await asyncio.shield(self._validation())

    def add_policy(self, policy: Policy) -> None:
        self._policies.append(policy)

    def also_check(self, tool: str, restate: Callable[[Json], Json | None]) -> None:
        """A call of the tool must also pass every policy with the arguments that `restate` gives, if any."""
        self._restatements[tool] = restate

    async def call(self, call: Call, tool: Tool | None = None) -> Json:
        """Return the MCP result, or raise a `Refusal` or the server's own `RpcError`.

        Pass `tool` for an operation that has no name in the registry, such as reading a resource.
        """
        call.trace = call.trace or new_trace()
        WAITING.set(call.channel)
        await self._vault.hold_stored(call.caller.env)  # Secrets must be loaded to be masked.
        if self._disks.is_due():
            await self._disks.check()
        return await self._telemetry.trace(call, lambda: self._call(call, tool))

    async def _call(self, call: Call, tool: Tool | None) -> Json:
        try:
            tool = tool or await self._registry.resolve(call.name, call.caller, to_app=call.from_app)
            await self._admit(tool, call)
        except Refusal as refusal:
            await self._record_intent(call, tool.spec if tool else None)
            raise self._record_refusal(call, refusal, "refused") from None
        spec = tool.spec
        # Read-only operator commands are not recorded, or reading the ledger would make it grow.
        if spec.operator_only and spec.read_only:
            self._ledger.commit_spooled()
        else:
            await self._record_intent(call, spec)
        try:
            async with time_limit(spec, call.channel):
                result = await tool.run(call)
            masks = self._mask_for(spec, call), self.redactor.records
            if large_json.is_long(result):
                async with large_json.ordering_lock(call.caller):
                    shown, summary = await large_json.in_thread(
                        _mask_and_summarize, result, spec, masks, large_json.encode
                    )
            else:
                shown, summary = _mask_and_summarize(result, spec, masks, encode)
        except Refusal as refusal:
            raise self._record_refusal(call, refusal, "error") from None
        except RpcError as error:
            self._record_outcome(call, "error", error.to_wire())
            raise RpcError.from_wire(self.redactor.results.apply(error.to_wire())) from None
        except asyncio.CancelledError:
            self._record_outcome(call, "cancelled", {})
            raise
        except Exception as error:
            logger.error("%s failed", spec.name, exc_info=error)
            failed = Refusal("tool_failed", f"{spec.name} failed: {type(error).__name__}: {error}")
            failed = self._ledger.explain(error) or failed
            raise self._record_refusal(call, failed, "error") from None
        if call.intent is not None:
            status: Status = "error" if result.get("isError") else "ok"
            if call.recorded_outcome:
                self._record_outcome(call, status, call.recorded_outcome)
            else:
                self._ledger.outcome(call.intent, status, summary)
        return shown

    async def _admit(self, tool: Tool, call: Call) -> None:
        spec = tool.spec
        if call.depth > MAX_DEPTH:
            message = f"{spec.name} would be more than {MAX_DEPTH} calls deep."
            raise Refusal("too_deep", message, "Look for a rib or a workflow that calls itself.")
        if spec.operator_only:
            return  # No policy may lock the operator out.
        if not spec.checks_arguments:
            await self._validate(tool, call)
        asks: list[Ask] = []
        try:
            restate = self._restatements.get(spec.name)
            restated = (
                [replace(call, arguments=other)] if restate and (other := restate(call.arguments)) else []
            )
            for policy in self._policies:
                for each in (call, *restated):
                    asks += await policy.check(spec, each) or ()
            if asks:
                await self._approvals.obtain(spec, call, list(dict.fromkeys(asks)))
                for each in restated:  # The rules may have changed during the wait.
                    await self._approvals.check(spec, replace(each, approved=True))
        except Refusal:
            raise
        except Exception as error:
            logger.error("a policy failed", exc_info=error)
            raise Refusal("denied", f"{spec.name} is denied, because a policy failed: {error!r}.") from None

    async def _validate(self, tool: Tool, call: Call) -> None:
        validation = await asyncio.shield(self._validation())
        if tool not in self._validators:
            self._validators[tool] = validation.ArgumentValidator(tool.spec.definition.get("inputSchema"))
        self._validators[tool].check(tool.spec.name, call.arguments)

    def _mask_for(self, spec: Spec, call: Call) -> Mask:
        # A workflow passes a result to its next node unmasked, and masks what it stores and shows.
        if call.caller.kind == "workflow" or "masks_itself" in spec.traits:
            return _NO_MASK
        return self.redactor.results

    async def _summarize_arguments(self, call: Call, spec: Spec | None) -> Summary:
        """Long arguments are masked and hashed in a thread. Only the same caller's later calls wait."""
        queue, is_long = (call.caller, "arguments"), large_json.is_long(call.arguments)
        if is_long or large_json.is_ordering(queue):
            async with large_json.ordering_lock(queue):
                if is_long:
                    arguments, found = await large_json.in_thread(_split_credentials, spec, call)
                    self.redactor.learn(found)
                    mask = self.redactor.records
                    return await large_json.in_thread(
                        lambda: summarize(mask.json(arguments, large_json.encode(arguments)))
                    )
        arguments, found = _split_credentials(spec, call)
        self.redactor.learn(found)
        return summarize(self.redactor.record(arguments))

    async def _record_intent(self, call: Call, spec: Spec | None) -> None:
        summary = await self._summarize_arguments(call, spec)
        call.intent = self._ledger.intent(
            call.name if spec else self.redactor.records.apply(call.name),
            actor=call.caller.actor,
            project=call.caller.project_id,
            trace=call.trace,
            parent=call.parent,
            payload=summary,
            use_reserve=spec is not None and "uses_reserve" in spec.traits and call.caller.is_operator,
        )

    def _record_outcome(self, call: Call, status: Status, payload: Json) -> None:
        if call.intent is not None:
            self._ledger.outcome(call.intent, status, summarize(self.redactor.record(payload)))

    def _record_refusal(self, call: Call, refusal: Refusal, status: Status) -> Refusal:
        payload = call.recorded_outcome or {"code": refusal.code, "message": str(refusal)}
        self._record_outcome(call, _STATUS_OF.get(refusal.code, status), payload)
        mask = self.redactor.results
        return Refusal(refusal.code, mask.apply(refusal.message), mask.apply(refusal.remedy))


def _split_credentials(spec: Spec | None, call: Call) -> tuple[Json, list[str]]:
    """The arguments as they may be recorded, and the credentials that were taken out of them."""
    kept = recordable(spec, call.arguments, stored=True)
    if kept is call.arguments:
        return kept, []
    call.has_unrecorded = kept != call.arguments
    return kept, credentials(call.arguments)


def _mask_and_summarize(
    result: Json, spec: Spec, masks: tuple[Mask, Mask], to_json: Callable[[object], bytes]
) -> tuple[Json, Summary]:
    """Return the masked result and its summary for the ledger. Any thread may run this."""
    encoded, (results, records) = to_json(result), masks
    if len(encoded) > spec.bounds.output_bytes and (size := size_of(result)) > spec.bounds.output_bytes:
        message = f"{spec.name} ran, but its output of {size} bytes is over its limit of"
        raise Refusal("output_too_large", f"{message} {spec.bounds.output_bytes}.", "Ask it for less.")
    if RESULT in spec.unrecorded:
        recorded = encode({"unrecorded_bytes": len(encoded)})
    else:
        recorded = records.json(result, encoded)
    return results.apply(result) if results.finds(encoded) else result, summarize(recorded)
