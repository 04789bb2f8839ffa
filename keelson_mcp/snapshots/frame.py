"""A frame: the value of a snapshot at one version."""

from dataclasses import dataclass, field, replace
from typing import Any

from keelson_mcp.contract.json import Json, decode, encode, size_of
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.tools.block_provenance import now
from keelson_mcp.tools.redaction.masks import Mask

MAX_FRAME_BYTES = 1024 * 1024
MAX_ERROR_LENGTH = 2000


@dataclass(frozen=True, slots=True)
class Frame:
    key: str
    version: int = 0
    """It grows with each change of data, or of error. At 0 nothing has been published."""
    composed_at: str | None = None
    """When the data last changed."""
    error: str | None = None
    """Why the latest attempt failed. The data is then that of the last good frame."""
    encoded: bytes = field(default=b"null", repr=False)
    """The data as JSON, which nobody can change afterwards."""

    @property
    def data(self) -> Any:
        return decode(self.encoded)

    def heading(self) -> Json:
        return {
            "key": self.key,
            "version": self.version,
            "composedAt": self.composed_at,
            "stale": self.error is not None,
            "error": self.error,
        }

    def to_json(self, mask: Mask) -> Json:
        """Masked again, since a secret may have been set after this was published."""
        data = mask.apply(self.data) if mask.finds(self.encoded) else self.data
        return self.heading() | {"data": data}

    def with_data(self, data: object, mask: Mask) -> "Frame":
        """The next frame, or this one if nothing differs. Raises `Refusal` for data unfit to publish."""
        from keelson_mcp.contract.views import claims_view, parse_view

        try:
            encoded = encode(data)
            if mask.finds(encoded):
                encoded = encode(mask.apply(data))
        except (TypeError, ValueError, RecursionError) as error:
            raise Refusal("bad_frame", f"The frame for {self.key} is not JSON: {error}.") from None
        if len(encoded) > MAX_FRAME_BYTES and (size := size_of(data)) > MAX_FRAME_BYTES:
            message = f"The frame for {self.key} has {size} bytes; the limit is {MAX_FRAME_BYTES}."
            raise Refusal("too_large", message, "Publish a summary, and serve the rest from a block.")
        if encoded == self.encoded and self.composed_at and self.error is None:
            return self
        if claims_view(data):
            parse_view(decode(encoded))
        return Frame(self.key, self.version + 1, now(), None, encoded)

    def with_error(self, error: str, mask: Mask) -> "Frame":
        error = mask.apply(error)[:MAX_ERROR_LENGTH]
        return self if error == self.error else replace(self, version=self.version + 1, error=error)
