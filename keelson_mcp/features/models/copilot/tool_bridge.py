"""The tools of a Copilot session: the host's, and none of its own."""

from typing import Any

from copilot.tools import Tool, ToolBinaryResult, ToolInvocation, ToolResult

from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.provider import Toolbox
from keelson_mcp.features.models.vendor import parts_of


def tool_settings(toolbox: Toolbox) -> dict[str, Any]:
    async def call(invocation: ToolInvocation) -> ToolResult:
        name, arguments = invocation.tool_name, invocation.arguments or {}
        if not isinstance(arguments, dict):
            return _result(toolbox.malformed(name, str(arguments), "they could not be parsed as one"))
        return _result(await toolbox.call(name, arguments))

    tools = [
        Tool(d["name"], d.get("description", ""), call, d["inputSchema"], skip_permission=True, defer="never")
        for d in toolbox.definitions
    ]
    return {"tools": tools, "available_tools": ["custom:*"]}


def _result(result: Json) -> ToolResult:
    parts = list(parts_of(result))
    text = "\n".join(part["text"] for part in parts if part["type"] == "text")
    if not text and "structuredContent" in result:
        text = to_text(result["structuredContent"])
    images = [ToolBinaryResult(part["data"], part["mimeType"]) for part in parts if part["type"] == "image"]
    return ToolResult(text, "failure" if result.get("isError") else "success", None, images or None)
