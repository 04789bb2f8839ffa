"""JSON-RPC's errors."""

from typing import Any

from keelson_mcp.contract.json import Json
from keelson_mcp.protocol import versions

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
# The stateless version has retired these two.
RESOURCE_NOT_FOUND = -32002
URL_ELICITATION_REQUIRED = -32042


class RpcError(Exception):
    """An error on the wire. A server's own is relayed to the client as it is."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.data = data

    @classmethod
    def from_wire(cls, error: object) -> "RpcError":
        if isinstance(error, dict) and isinstance(error.get("code"), int):
            return cls(error["code"], str(error.get("message", "")), error.get("data"))
        return cls(INTERNAL_ERROR, str(error))

    def to_wire(self) -> Json:
        return {"code": self.code, "message": self.message} | (
            {} if self.data is None else {"data": self.data}
        )


def without_retired_code(method: str, error: RpcError) -> RpcError:
    """A handshake server's error, as a stateless client may be sent it."""
    if error.code == RESOURCE_NOT_FOUND and method.startswith("resources/"):
        return RpcError(INVALID_PARAMS, error.message, error.data)
    if error.code in (RESOURCE_NOT_FOUND, URL_ELICITATION_REQUIRED):
        return RpcError(INTERNAL_ERROR, error.message, error.data)
    return error


def id_in_use(id: int | str) -> RpcError:
    return RpcError(INVALID_REQUEST, f"The id {id!r} belongs to a request that is still running.")


def no_envelope() -> RpcError:
    return RpcError(
        INVALID_PARAMS, f"_meta must hold {versions.VERSION_KEY} and {versions.CAPABILITIES_KEY}."
    )


def unsupported_version(requested: str) -> RpcError:
    data = {"supported": [versions.STATELESS], "requested": requested}
    return RpcError(UNSUPPORTED_VERSION, "Unsupported protocol version", data)
