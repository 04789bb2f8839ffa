"""The tools that one turn may use, and the gates on their use."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from keelson_mcp.contract.json import Json, refusal_result, text_result
from keelson_mcp.contract.provider import Notice, Request, ToolUse
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.tool import Spec
from keelson_mcp.features.models.call_guards import STOPPED_AFTER, TOLD_AFTER, Edits, Repeats
from keelson_mcp.features.models.stream_monitor import StreamMonitor
from keelson_mcp.features.models.tool_aliases import FILE_AND_SHELL_TOOLS
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.tools.definitions import normalize_definition
from keelson_mcp.tools.executor import Executor
from keelson_mcp.tools.large_results import LargeResults, without_output_schema
from keelson_mcp.tools.names import matches, owner
from keelson_mcp.tools.registry import Registry


def _names(pattern: str, spec: Spec) -> bool:
    """Workflow files may name a tool as its owner does."""
    return matches(pattern, spec) or pattern == spec.definition["name"]


def _spelled_out(patterns: Sequence[str]) -> list[str]:
    """The patterns, and the tool of each alias that they match."""
    return [
        *patterns,
        *(
            FILE_AND_SHELL_TOOLS[hand]
            for hand in FILE_AND_SHELL_TOOLS
            if any(fnmatchcase(hand, p) for p in patterns)
        ),
    ]


class TurnTools:
    def __init__(self, request: Request, provider: str, executor: Executor, watch: StreamMonitor) -> None:
        self.definitions: Sequence[Json] = ()
        self._request = request
        self._caller = replace(request.call.caller.delegate("model", provider), place=request.place)
        self._executor, self._watch = executor, watch
        self._repeats, self._edits = Repeats(), Edits(str(request.place.cwd) if request.place else "/")
        self._specs: dict[str, Spec] = {}
        self._limit: int | None = None

    async def gather(self, registry: Registry) -> None:
        """Find the host's tools that the request names. One that is missing is refused, not left out."""
        if not self._request.place and (
            named := [p for p in self._request.allowed_tools or () if p in FILE_AND_SHELL_TOOLS]
        ):
            message = f"This turn has no folder to work in, so it cannot have {named[0]}."
            raise Refusal("unsupported_tool", message, "Name only the host's tools.")
        patterns = [
            pattern for pattern in self._request.allowed_tools or () if pattern not in FILE_AND_SHELL_TOOLS
        ]
        if patterns:
            await registry.prefetch(self._caller)
        specs = [tool.spec for tool in registry.tools(self._caller)]
        for pattern in patterns:
            if "*" not in pattern and not any(_names(pattern, spec) for spec in specs):
                if id := owner(pattern):
                    await registry.source(id, self._caller).load(self._caller)  # It may know why.
                remedy = (
                    nearest(pattern, [*FILE_AND_SHELL_TOOLS, *(spec.name for spec in specs)])
                    or "See `keelson-mcp tools`."
                )
                raise Refusal("unknown_tool", f"allowed_tools names {pattern!r}, which is no tool.", remedy)
        allowed = self._request.allowed_tools
        wanted = (
            _spelled_out([*FILE_AND_SHELL_TOOLS] if allowed is None else allowed)
            if self._request.place
            else patterns
        )
        denied = _spelled_out(self._request.denied_tools)
        lent = [
            spec
            for spec in specs
            if any(_names(pattern, spec) for pattern in wanted)
            and not any(_names(pattern, spec) for pattern in denied)
        ]
        self._results = LargeResults(registry)
        reader = next((spec for spec in specs if "reads_results" in spec.traits), None)
        if reader and lent and not any(_names(pattern, reader) for pattern in denied):
            self._limit = registry.result_limit(self._caller)
            lent += [] if reader in lent else [reader]
        self._specs = {spec.name: spec for spec in lent}
        self.definitions = [*map(self._shown, lent)]

    def _shown(self, spec: Spec) -> Json:
        """A server may have put a token in a description."""
        shown = self._executor.redactor.outbound.definition(normalize_definition(spec.definition)) | {
            "name": spec.name
        }
        return without_output_schema(shown) if self._limit else shown

    async def call(self, name: str, arguments: Json) -> Json:
        try:
            if name not in self._specs:
                raise Refusal(
                    "unknown_tool", f"This turn has no tool {name[:200]!r}.", nearest(name, self._specs)
                )
            result = await self._execute(name, arguments)
            mask = self._executor.redactor.outbound
            result = await self._results.shorten(name, result, self._caller, self._limit, mask)
        except Refusal as refusal:
            result = refusal_result(refusal)
        except RpcError as error:
            result = refusal_result(Refusal("tool_failed", error.message))
        changes = name in self._specs and not self._specs[name].read_only
        if told := self._record(name, arguments, ok=not result.get("isError"), changes=changes):
            result = result | {"content": [*result.get("content", ()), *text_result(told)["content"]]}
        return self._executor.redactor.outbound.apply(result)

    def malformed(self, name: str, text: str, problem: str) -> Json:
        told = self._record(name, {"unreadable": text}, ok=False, changes=False)
        message = f"The arguments of {name[:200]} are not a JSON object: {problem}."
        return refusal_result(Refusal("bad_arguments", message, told or "Correct them and call again."))

    async def _execute(self, name: str, arguments: Json) -> Json:
        if refusal := self._watch.refusal():
            raise refusal
        call = self._request.call.nested(name, arguments, self._caller)
        findings = list(self._edits.findings(arguments)) if name == FILE_AND_SHELL_TOOLS["Edit"] else []
        call.findings = tuple(finding.code for finding in findings)
        for finding in findings:
            self._watch.hear(Notice(finding.code, finding.text))
        with self._watch.busy():
            return await self._executor.call(call)

    def _record(self, name: str, arguments: Json, *, ok: bool, changes: bool) -> str | None:
        """Note how a call ended. Returns what the model should be told of it."""
        self._watch.hear(ToolUse(name, arguments, ok))
        if ok and owner(name) == "code":
            self._edits.saw(arguments)
        if not ok:
            self._watch.refusal()  # A call that never reached the executor costs a request too.
        failures = self._repeats.record(name, arguments, ok=ok, changes=changes)
        if failures >= STOPPED_AFTER:
            self._watch.stop(
                Refusal(
                    "repeated_failure",
                    f"The model was stopped: it repeated a failing call of {name[:200]} {failures} times.",
                )
            )
        if failures < TOLD_AFTER:
            return None
        return (
            f"This very call has now failed {failures} times. Do something else: "
            f"after {STOPPED_AFTER} such failures the turn is stopped."
        )
