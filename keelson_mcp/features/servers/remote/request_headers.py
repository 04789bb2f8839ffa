"""The headers in which a stateless request repeats parts of its body, for routers that read no JSON."""

from collections.abc import Callable
from decimal import Decimal

from keelson_mcp.contract.json import Json
from keelson_mcp.protocol import versions
from keelson_mcp.protocol.headers import NAMED_BY, header_value, invalid_mark, mirrored


def version_of(request: Json) -> str | None:
    """The version in a request's envelope. Only stateless requests have one."""
    version: str | None = request.get("params", {}).get("_meta", {}).get(versions.VERSION_KEY)
    return version


def without_invalid_tools(listed: Json, note: Callable[[str], None]) -> Json:
    """A page of `tools/list` without the tools whose headers cannot be sent, as the protocol requires."""
    if not isinstance(listed.get("tools"), list):
        return listed
    valid = []
    for tool in listed["tools"]:
        if isinstance(tool, dict) and (fault := invalid_mark(tool.get("inputSchema"))):
            note(f"the tool {tool.get('name')!r:.100} is left out: {fault}")
        else:
            valid.append(tool)
    return listed | {"tools": valid}


class RequestHeaders:
    def __init__(self) -> None:
        self._schemas: dict[str, object] = {}

    def learn(self, listed: Json) -> None:
        """Remember the input schemas in one page of `tools/list`."""
        for tool in tools if isinstance(tools := listed.get("tools"), list) else ():
            if isinstance(tool, dict) and isinstance(tool.get("name"), str):
                self._schemas[tool["name"]] = tool.get("inputSchema")

    def headers(self, request: Json) -> dict[str, str]:
        method, params = request["method"], request["params"]
        found = {"mcp-protocol-version": version_of(request), "mcp-method": method}
        if method in NAMED_BY:
            found["mcp-name"] = params.get(NAMED_BY[method])
        if method == "tools/call":
            for name, _, value in mirrored(self._schemas.get(params["name"]), params.get("arguments")):
                found[name.lower()] = str(value).lower() if isinstance(value, bool) else value
        scalar = str | int | float | Decimal
        return {name: header_value(str(value)) for name, value in found.items() if isinstance(value, scalar)}
