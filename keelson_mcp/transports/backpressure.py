"""The limits on a client that reads more slowly than the host writes, on any transport."""

import logging

from keelson_mcp.contract.json import Json

PAUSE_BYTES = 16 * 1024 * 1024
"""With this much unread, the client's new requests wait and its expendable messages are dropped."""
DROP_BYTES = 256 * 1024 * 1024
"""With this much unread, from calls that it had already made, the client is disconnected."""

logger = logging.getLogger(__name__)


def is_expendable(message: Json) -> bool:
    """A server can send these without limit. Dropping them is better than disconnecting the client."""
    return message.get("method") in ("notifications/message", "notifications/progress")


def log_drop() -> None:
    logger.warning("Dropped a client that left over %d MiB of answers unread.", DROP_BYTES >> 20)
