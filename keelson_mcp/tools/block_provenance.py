"""The provenance on a block's result, over MCP and HTTP: who asked, in which trace, and when."""

import hashlib
import os
from datetime import UTC, datetime
from typing import Any

from keelson_mcp.contract.json import Json, encode, text_of
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call

KEY = "keelson/causality"
# The etag is computed before redaction. Without a key, a reader could test guesses at masked values.
_ETAG_KEY = os.urandom(16)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def value_of(result: Json) -> Any:
    """What a rib's function returned. Raises `Refusal` for a result that is an error."""
    try:
        if result.get("isError"):
            raise Refusal("tool_failed", text_of(result))
        return result["structuredContent"] if "structuredContent" in result else text_of(result)
    except (AttributeError, KeyError, TypeError):
        raise Refusal(
            "bad_reply", "The rib's answer is no MCP result.", "This is a fault in the rib."
        ) from None


def stamped(call: Call, result: Json) -> Json:
    """Add the provenance. It comes from the host's own record of the call, never from the rib."""
    content = encode(result.get("structuredContent", result.get("content")))
    etag = hashlib.blake2b(content, key=_ETAG_KEY, digest_size=12).hexdigest()
    causality = {"actor": call.caller.actor, "trace": call.trace, "time": now(), "etag": f'"{etag}"'}
    return result | {"_meta": (result.get("_meta") or {}) | {KEY: causality}}
