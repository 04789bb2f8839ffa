"""Every key as an MCP resource, `snapshot:///<key>`, which clients see under `keelson://host/`."""

from collections.abc import Callable
from urllib.parse import quote, unquote

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call, Policy
from keelson_mcp.snapshots.keys import Snapshots, reading, rib_of
from keelson_mcp.tools.redaction.redactor import Redactor

SOURCE = "host"
_SCHEME = "snapshot:///"
_TYPE = "application/json"


def uri_of(key: str) -> str:
    return _SCHEME + quote(key, safe=":")


class SnapshotResources:
    """`policy` checks the rib that owns the key, because the executor sees only a call to the host."""

    def __init__(self, snapshots: Snapshots, redactor: Redactor, policy: Policy) -> None:
        self._snapshots = snapshots
        self._redactor = redactor
        self._policy = policy
        self._watches: dict[tuple[Caller, str], Callable[[], None]] = {}

    def resources(self, caller: Caller) -> list[Json]:
        return [{"uri": uri_of(key), "name": key, "mimeType": _TYPE} for key in self._snapshots.keys(caller)]

    async def _key(self, call: Call) -> str:
        uri = call.arguments["uri"]
        key = unquote(uri.removeprefix(_SCHEME))
        if not (uri.startswith(_SCHEME) and self._snapshots.shows(key, call.caller)):
            remedy = "`resources/list` has the URIs."
            raise Refusal("unknown_resource", f"Unknown resource {uri[:500]!r}.", remedy)
        if not call.caller.is_operator:
            await self._policy.check(reading(rib_of(key)), call)
        return key

    async def read(self, call: Call) -> Json:
        frame = await self._snapshots.read(await self._key(call), call.caller)
        text = to_text(frame.to_json(self._redactor.results))
        return {"contents": [{"uri": call.arguments["uri"], "mimeType": _TYPE, "text": text}]}

    async def subscribe(self, call: Call) -> Json:
        key, caller, uri = await self._key(call), call.caller, call.arguments["uri"]

        def changed() -> None:
            if self._snapshots.shows(key, caller):
                caller.on_update(SOURCE, {"uri": uri})

        if (caller, uri) not in self._watches:
            self._watches[caller, uri] = self._snapshots.watch(key, caller, changed)
        return {}

    async def unsubscribe(self, call: Call) -> Json:
        if stop := self._watches.pop((call.caller, call.arguments["uri"]), None):
            stop()
        return {}

    def release(self, caller: Caller) -> None:
        for watch in [watch for watch in self._watches if watch[0].session_key is caller.session_key]:
            self._watches.pop(watch)()
