"""A server's command or URL as the operator is shown it, without the parts that may be keys."""

import re
import shlex
from collections.abc import Mapping

from keelson_mcp.features.servers.inline_credentials import RANDOM, holds_a_secret, suspects
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.tools.redaction.masks import MASK, Mask

_URL = re.compile(r"(?P<scheme>\w+://)?(?:[^/?#]*@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)")
_URL_ARGUMENT = re.compile(r"(?:(?P<option>[\w-]+)=)?(?P<url>(?:http|ws)s?://.*)", re.DOTALL)
_HEADER_ARGUMENT = re.compile(r"(?P<start>(?:[\w-]+=)?(?P<name>[\w-]+): *)(?P<value>.+)", re.DOTALL)
_PLAIN_SEGMENT = re.compile(r"[a-z._-]{0,15}|v\d{1,3}|\$\{[\w:]+\}")


def command_or_url(entry: ServerEntry, env: Mapping[str, str], mask: Mask) -> str:
    """Variables stay as they are written."""
    if entry.command is None:
        return mask.apply(_url(entry.url or ""))
    secrets = sorted(suspects(entry, env), key=len, reverse=True)
    return shlex.join(mask.apply(_word(word, secrets)) for word in (entry.command, *entry.args))


def _word(word: str, secrets: list[str]) -> str:
    if (found := _URL_ARGUMENT.fullmatch(word)) and not holds_a_secret(found["option"] or ""):
        return f"{found['option']}={_url(found['url'])}" if found["option"] else _url(word)
    for secret in secrets:
        word = word.replace(secret, MASK)
    header = _HEADER_ARGUMENT.fullmatch(word)
    if header and holds_a_secret(header["name"]) and "${" not in header["value"]:
        return header["start"] + MASK
    return MASK if RANDOM.fullmatch(word) else word


def _url(url: str) -> str:
    """Services put keys in paths as well as in queries, so a path keeps only its plain words."""
    parts = _URL.match(url)
    assert parts
    path = "/".join(part if _PLAIN_SEGMENT.fullmatch(part) else "…" for part in parts["path"].split("/"))
    return f"{parts['scheme'] or ''}{parts['host']}{path}"
