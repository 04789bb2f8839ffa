"""Classifies a gateway's errors: retry after a wait, try the other protocol, or give up."""

import math
import random
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime

from keelson_mcp.contract.json import decode, to_text

ATTEMPTS = 5
FIRST_WAIT_SECONDS = 0.5
MAX_WAIT_SECONDS = 60


@dataclass
class ApiError(Exception):
    """An unsuccessful HTTP status. `status` is 0 if the connection was lost before any arrived."""

    status: int
    text: str
    retry_after: float | None = None

    def is_absent(self, model: str) -> bool:
        """Whether the server lacks the endpoint. A 404 may as well mean that it lacks the model."""
        about_the_model = rf"model|deployment|(?<![\w/]){re.escape(model)}(?!\w)"
        return self.status in (404, 405, 501) and not re.search(about_the_model, self.text, re.IGNORECASE)

    @property
    def is_about_images(self) -> bool:
        named = re.search(r"image|\bvision|multi-?modal", self.text, re.IGNORECASE)
        return self.status in (400, 404, 413, 415, 422, 500) and bool(named)

    def wait(self, attempt: int) -> float | None:
        """The seconds until the next attempt, or None if there is to be none."""
        transient = self.status in (0, 408, 429) or (self.status >= 500 and self.status != 501)
        if not transient or attempt >= ATTEMPTS or "insufficient_quota" in self.text or self.is_about_images:
            return None
        if self.retry_after is not None:
            return self.retry_after if self.retry_after <= MAX_WAIT_SECONDS else None
        return FIRST_WAIT_SECONDS * 2.0 ** (attempt - 1) * random.uniform(0.75, 1.25)


def retry_after(header: str, now: float) -> float | None:
    """The seconds that a `Retry-After` asks for, as a number or as a date."""
    with suppress(ValueError):
        return max(0, seconds) if math.isfinite(seconds := float(header)) else None
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(header)
        return max(0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - now)
    return None


def message_in(body: str) -> str:
    """The message in an error's body. A web page has none."""
    try:
        return message_of(decode(body))
    except (ValueError, RecursionError):
        return "" if body.lstrip().startswith("<") else body


def message_of(error: object) -> str:
    match error:
        case {"error": dict() | str() as inner} | [inner, *_]:
            return message_of(inner)
        case {"message": str(message), "metadata": {"raw": raw} as metadata} if raw:
            # OpenRouter says only "Provider returned error", and puts the reason here.
            reason = message_in(raw) if isinstance(raw, str) else message_of(raw)
            return ": ".join(str(part) for part in (message, metadata.get("provider_name"), reason) if part)
        case {"message": str(message), "code": str(code)}:
            return f"{message} ({code})"
        case {"message": str(message)} | {"detail": str(message)} | str(message):
            return message
    return to_text(error) if error else ""
