"""The tools that one turn may use, and the checks on each call."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, refusal_result, text_result
from keelson_mcp.contract.provider import Notice, Request, ToolStart, ToolUse
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.tool import Spec
from keelson_mcp.core import Core
from keelson_mcp.features.models.call_guards import STOPPED_AFTER, WARNED_AFTER, Edits, Repeats
from keelson_mcp.features.models.shortlist import fits, search_hint, shortlist
from keelson_mcp.features.models.stream_monitor import StreamMonitor
from keelson_mcp.features.models.tool_aliases import FILE_AND_SHELL_TOOLS, RENAME_TOOL
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.tools.definitions import normalize_definition
from keelson_mcp.tools.large_results import without_output_schema
from keelson_mcp.tools.list_cost import MAX_TOOLS
from keelson_mcp.tools.names import matches, owner
from keelson_mcp.tools.registry import Registry


def _matches(pattern: str, spec: Spec) -> bool:
    """Workflow files may also use a tool's own name, without the namespace."""
    return matches(pattern, spec) or pattern in (spec.definition["name"], spec.shown["name"])


def _expand_aliases(patterns: Sequence[str]) -> list[str]:
    """The patterns, plus the tool behind each alias (`Read`, `Bash`, ...) that they match."""
    aliases = (alias for alias in FILE_AND_SHELL_TOOLS if any(fnmatchcase(alias, p) for p in patterns))
    return [*patterns, *(FILE_AND_SHELL_TOOLS[alias] for alias in aliases)]


def _unwrapped(arguments: Json) -> tuple[str, Json]:
    """The real call inside a call of the wrapper tool."""
    name, inner = arguments.get("name"), arguments.get("arguments")
    if isinstance(name, str) and isinstance(inner, dict | None) and arguments.keys() <= {"name", "arguments"}:
        return name, inner or {}
    raise Refusal("bad_arguments", "Give only the tool's `name`, and its `arguments` as an object.")


async def require_tool(registry: Registry, pattern: str, caller: Caller) -> None:
    """Refuse an entry of `allowed_tools` that is neither a wildcard nor one of the caller's tools."""
    specs = [tool.spec for tool in registry.tools(caller)]
    if "*" in pattern or any(_matches(pattern, spec) for spec in specs):
        return
    if id := owner(pattern):
        await registry.source(id, caller).load(caller)  # It raises if the server is failing.
    hint = nearest(pattern, [*FILE_AND_SHELL_TOOLS, *(spec.name for spec in specs)])
    message = f"allowed_tools names {pattern!r}, which is no tool."
    raise Refusal("unknown_tool", message, hint or "See `keelson-mcp tools`.")


class TurnTools:
    def __init__(self, core: Core, request: Request, provider: str, monitor: StreamMonitor) -> None:
        self.definitions: Sequence[Json] = ()
        self._request = request
        self._caller = replace(request.call.caller.delegate("model", provider), place=request.place)
        self._core, self._monitor = core, monitor
        self._repeats, self._edits = Repeats(), Edits(str(request.place.cwd) if request.place else "/")
        self._specs: dict[str, Spec] = {}
        self._limit: int | None = None
        self._wrapper: str | None = None
        """The tool through which the model calls what it has found, if it searches."""

    async def load(self) -> None:
        """Find the tools that the request names. A missing one is refused, not left out."""
        registry, allowed = self._core.registry, self._request.allowed_tools
        named = [pattern for pattern in allowed or () if pattern in FILE_AND_SHELL_TOOLS]
        if named and not self._request.place:
            message = f"This turn has no folder to work in, so it cannot have {named[0]}."
            raise Refusal("unsupported_tool", message, "Name only the host's tools.")
        patterns = [pattern for pattern in allowed or () if pattern not in FILE_AND_SHELL_TOOLS]
        if patterns:
            await registry.prefetch(self._caller)
        specs = [tool.spec for tool in registry.tools(self._caller)]
        if (profile := self._caller.profile) and named and not registry.profiles.includes(profile, "code"):
            message = f"allowed_tools names {named[0]}, which is outside the profile {profile!r}."
            raise Refusal("unknown_tool", message, 'Add "code" to the profile\'s `builtins`.')
        for pattern in patterns:
            await require_tool(registry, pattern, self._caller)
        wanted = (
            _expand_aliases([*FILE_AND_SHELL_TOOLS] if allowed is None else allowed)
            if self._request.place
            else patterns
        )
        denied = _expand_aliases(self._request.denied_tools)
        editor = (spec for spec in specs if spec.name == FILE_AND_SHELL_TOOLS["Edit"])
        if any(_matches(pattern, spec) for spec in editor for pattern in denied):
            denied.append(RENAME_TOOL)
        given = [
            spec
            for spec in specs
            if any(_matches(pattern, spec) for pattern in wanted)
            and not any(_matches(pattern, spec) for pattern in denied)
        ]
        reader = next((spec for spec in specs if "reads_results" in spec.traits), None)
        if reader and given and not any(_matches(pattern, reader) for pattern in denied):
            self._limit = registry.result_limit(self._caller)
            given += [] if reader in given else [reader]
        self._specs = {spec.name: spec for spec in given}
        self.definitions = await self._list(given, denied)

    async def _list(self, given: list[Spec], denied: Sequence[str]) -> list[Json]:
        """The definitions of all the tools, or of a shortlist if they are too many."""
        registry, is_over = self._core.registry, len(given) > MAX_TOOLS
        if not is_over and (not self._request.short_list or fits(given)):
            return [*map(self._definition, given)]
        finder, wrapper = registry.builtin("finds_tools"), registry.builtin("calls_tools")
        if "hooks" in self._request.options:
            obstacle = "its hooks would not see the tools that a search finds"
        elif finder is None or wrapper is None:
            obstacle = "this host has no tool search"
        elif any(_matches(pattern, finder) for pattern in denied) or await self._rules_deny(finder):
            obstacle = f"it is denied {finder.name}"
        else:
            return self._list_for_search(given, finder, wrapper)
        if is_over:
            message = f"This turn has {len(given)} tools, over the limit of {MAX_TOOLS}, and {obstacle}."
            raise Refusal("too_many_tools", message, "Name fewer, in `allowed_tools` or `chat --tools`.")
        return [*map(self._definition, given)]

    async def _rules_deny(self, spec: Spec) -> bool:
        try:
            await self._core.rules.check(spec, self._request.call.nested(spec.name, {}, self._caller))
        except Refusal:
            return True
        return False

    def _list_for_search(self, given: list[Spec], finder: Spec, wrapper: Spec) -> list[Json]:
        listed = shortlist(self._core.registry, self._caller, given, first=[finder, wrapper])
        self._caller = replace(self._caller, searchable=frozenset(self._specs))
        self._specs[finder.name], self._wrapper = finder, wrapper.name
        search, *others = map(self._definition, listed)
        hint = search_hint(self._specs.keys() - {spec.name for spec in listed})
        return [search | {"description": search["description"] + hint}, *others]

    def _definition(self, spec: Spec) -> Json:
        """The masked definition, since a server may have put a token in a description."""
        mask = self._core.redactor.outbound
        shown = mask.definition(normalize_definition(spec.shown)) | {"name": spec.name}
        return without_output_schema(shown) if self._limit else shown

    async def call(self, name: str, arguments: Json) -> Json:
        try:
            if name == self._wrapper:
                name, arguments = _unwrapped(arguments)
            if name not in self._specs:
                raise Refusal(
                    "unknown_tool", f"This turn has no tool {name[:200]!r}.", nearest(name, self._specs)
                )
            result = await self._execute(name, arguments)
            mask = self._core.redactor.outbound
            result = await self._core.large_results.shorten(name, result, self._caller, self._limit, mask)
        except Refusal as refusal:
            result = refusal_result(refusal)
        except RpcError as error:
            result = refusal_result(Refusal("tool_failed", error.message))
        changes = name in self._specs and not self._specs[name].read_only
        if warning := self._record(name, arguments, ok=not result.get("isError"), changes=changes):
            result = result | {"content": [*result.get("content", ()), *text_result(warning)["content"]]}
        return self._core.redactor.outbound.apply(result)

    def malformed(self, name: str, text: str, problem: str) -> Json:
        warning = self._record(name, {"unreadable": text}, ok=False, changes=False)
        message = f"The arguments of {name[:200]} are not a JSON object: {problem}."
        return refusal_result(Refusal("bad_arguments", message, warning or "Correct them and call again."))

    async def _execute(self, name: str, arguments: Json) -> Json:
        if refusal := self._monitor.refusal():
            raise refusal
        call = self._request.call.nested(name, arguments, self._caller)
        findings = list(self._edits.findings(arguments)) if name == FILE_AND_SHELL_TOOLS["Edit"] else []
        call.findings = tuple(finding.code for finding in findings)
        for finding in findings:
            self._monitor.emit(Notice(finding.code, finding.text))
        self._monitor.emit(ToolStart(name, arguments))
        with self._monitor.busy():
            return await self._core.executor.call(call)

    def _record(self, name: str, arguments: Json, *, ok: bool, changes: bool) -> str | None:
        """Record how a call ended. Returns a warning for the model if it keeps repeating a failure."""
        self._monitor.emit(ToolUse(name, arguments, ok))
        if ok and owner(name) == "code":
            self._edits.record(arguments)
        if not ok:
            self._monitor.refusal()  # A call that never reached the executor costs a request too.
        failures = self._repeats.record(name, arguments, ok=ok, changes=changes)
        if failures >= STOPPED_AFTER:
            message = f"The model was stopped: it repeated a failing call of {name[:200]} {failures} times."
            self._monitor.stop(Refusal("repeated_failure", message))
        if failures < WARNED_AFTER:
            return None
        return (
            f"This very call has now failed {failures} times. Do something else: "
            f"after {STOPPED_AFTER} such failures the turn is stopped."
        )
