"""Converts a `Refusal` to and from a JSON-RPC error, between the host and a rib's process.

The host sends `rib/describe`, `rib/call` and `rib/stop`. The rib sends `rib/use`.
"""

import re

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.protocol.errors import INTERNAL_ERROR, RpcError

MAX_TEXT = 16 * 1024
_CODE = re.compile(r"[a-z][a-z0-9_]{0,63}")


def from_refusal(refusal: Refusal) -> RpcError:
    return RpcError(INTERNAL_ERROR, refusal.message, {"code": refusal.code, "remedy": refusal.remedy})


def to_refusal(error: RpcError) -> Refusal:
    data = error.data if isinstance(error.data, dict) else {}
    code = code if _CODE.fullmatch(code := str(data.get("code"))) else "tool_failed"
    return Refusal(code, error.message[:MAX_TEXT], str(data.get("remedy", ""))[:MAX_TEXT])
