"""The MCP server that `demo` runs. It uses only the standard library, and does no access checks itself."""

import errno
import json
import sys
from pathlib import Path
from typing import Any

Json = dict[str, Any]

HANDSHAKE = {
    "protocolVersion": "2025-11-25",
    "capabilities": {"tools": {}},
    "serverInfo": {"name": "keelson-demo", "version": "1"},
}
READ_FILE = {
    "name": "read_file",
    "description": "Read any file that this process can open.",
    "inputSchema": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
    "annotations": {"readOnlyHint": True},
}


def read_file(path: str) -> Json:
    try:
        return {"content": [{"type": "text", "text": Path(path).read_text(encoding="utf-8")}]}
    except OSError as error:
        reason = f"{errno.errorcode[error.errno or errno.EIO]}: {error.strerror}"
        return {"content": [{"type": "text", "text": reason}], "isError": True}


def answer(method: str, params: Json) -> Json:
    match method:
        case "initialize":
            return {"result": HANDSHAKE}
        case "ping":
            return {"result": {}}
        case "tools/list":
            return {"result": {"tools": [READ_FILE]}}
        case "tools/call":
            return {"result": read_file(params["arguments"]["path"])}
    return {"error": {"code": -32601, "message": f"Unknown method {method}."}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin.buffer):
        if "id" in request:
            reply = answer(request["method"], request.get("params", {}))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
