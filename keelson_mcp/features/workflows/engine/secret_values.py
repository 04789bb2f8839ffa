"""Removes secrets from a run's values before they are stored, and restores them for later nodes.

Each secret is replaced by `MASK` and identified by a mark: a short hash, salted with the run's id. When the
run continues, the mark is matched against the secrets that the host has then.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from typing import Any

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system.safe_regex import raw
from keelson_mcp.tools.redaction.masks import MASK, Mask, spellings

FORGOTTEN = "forgotten"
"""Replaces a value's marks after `memory forget` has erased part of the value."""
_LITERAL = ""
"""The mark of a `MASK` that was already in the value."""


def withhold(value: Any, mask: Mask, run: str) -> tuple[Any, list[str]]:
    """Return the masked value and a mark for each `MASK` in it, or no marks if it has no secret."""
    marks: list[str] = []

    def hide(text: str) -> str:
        data, kept, at = raw(text), [], 0
        for start, end, _ in mask.spans(data):
            kept.append(data[at:start])
            marks.extend([*[_LITERAL] * kept[-1].count(raw(MASK)), _mark(data[start:end], run)])
            at = end
        marks.extend([_LITERAL] * data.count(raw(MASK), at))
        return raw(MASK).join([*kept, data[at:]]).decode(errors="surrogatepass") if kept else text

    masked = _each_text(value, hide)
    return masked, marks if any(marks) else []


def restore(
    masked: Any, marks: Sequence[str], secrets: Iterable[str], run: str, what: str
) -> tuple[Any, set[str]]:
    """Return the original value and the secrets in it. `what` names the value in a `Refusal`."""
    if FORGOTTEN in marks:
        raise Refusal("value_forgotten", f"{what} held a memory that was forgotten.", "Start a new run.")
    known = {_mark(form, run): (form, secret) for secret in secrets for form in spellings(secret)}
    if not set(marks) <= {_LITERAL, *known}:
        raise Refusal(
            "secret_changed",
            f"{what} held a secret, which is never stored, and the host no longer has that secret.",
            "Set it again in the vault or the environment and resume the run, or start a new one.",
        )
    forms = iter([known[mark][0].decode(errors="surrogatepass") if mark else MASK for mark in marks])
    value = _each_text(masked, lambda text: re.sub(re.escape(MASK), lambda _: next(forms), text))
    return value, {known[mark][1] for mark in marks if mark}


def _mark(secret: bytes, run: str) -> str:
    return blake2b(secret, digest_size=6, key=run.encode()).hexdigest()


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value
