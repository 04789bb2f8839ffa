"""Finds the JSON, or a loop's stop signal, in a model's reply."""

import json
import re
from contextlib import suppress

from keelson_mcp.contract.json import decode, to_text

MAX_FALSE_STARTS = 1000
_FENCE = re.compile(r"^[ \t]*```[^\n`]*\n(.*?)```", re.DOTALL | re.MULTILINE)
_OPENER = re.compile(r"[{\[]")
_PROMISE = re.compile(r"<promise>[^<]*</promise>", re.IGNORECASE)
_HEDGE = re.compile(
    r"\b(not|cannot|never|no longer|nothing|none|almost|nearly|partly|partially|half|far from|yet to"
    r"|if|when|once|until|unless|before|will)\b|n['\u2019]t\b",
    re.IGNORECASE,
)


def json_in(reply: str) -> str | None:
    """Return the first that is JSON: the whole reply, its last fenced block, or its last embedded value."""
    for candidate in (reply, *reversed(_FENCE.findall(reply)), _last_embedded(reply)):
        with suppress(ValueError, RecursionError):
            return to_text(decode(candidate), compact=True)
    return None


def _last_embedded(reply: str) -> str:
    last, end, false_starts = "", 0, 0
    while (opener := _OPENER.search(reply, end)) and false_starts < MAX_FALSE_STARTS:
        try:
            end = json.JSONDecoder().raw_decode(reply, opener.start())[1]
            last = reply[opener.start() : end]
        except (ValueError, RecursionError):
            end, false_starts = opener.end(), false_starts + 1
    return last


def _tagged(signal: str) -> re.Pattern[str]:
    return re.compile(rf"<([A-Za-z][\w-]*)(?:\s[^<>]*)?>\s*{re.escape(signal)}\s*</\1>", re.IGNORECASE)


def signals(reply: str, signal: str) -> bool:
    """The signal counts in a tag, alone on a line, or at the end if the last clause is not hedged."""
    lines = [line.strip(" \t\r*_`").rstrip(".!*_`") for line in reply.split("\n")]
    if _tagged(signal).search(reply) or signal in lines or signal in map(str.strip, reply.split("\n")):
        return True
    ending = reply.rstrip(" \t\r\n.,;:!*_`")
    before = ending.removesuffix(signal)
    if before == ending or re.search(r"[\w-]\Z", before[-1:]):
        return False
    return not _HEDGE.search(re.split(r"[.,;!?\n]", before[-200:])[-1])


def without_signal(reply: str, signal: str) -> str:
    return _tagged(signal).sub("", _PROMISE.sub("", reply)).strip()
