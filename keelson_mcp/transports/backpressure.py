"""What becomes of a client that reads more slowly than it is written to, on any transport."""

import logging

from keelson_mcp.contract.json import Json

PAUSE_BYTES = 16 * 1024 * 1024
"""With this much unread, its further requests wait, and it misses what is expendable."""
DROP_BYTES = 256 * 1024 * 1024
"""With this much, from the calls that it had already made, it is disconnected."""

logger = logging.getLogger(__name__)


def is_expendable(message: Json) -> bool:
    """A server can say these without end, and a client is better off without them than disconnected."""
    return message.get("method") in ("notifications/message", "notifications/progress")


def log_drop() -> None:
    logger.warning("Dropped a client that left over %d MiB of answers unread.", DROP_BYTES >> 20)
