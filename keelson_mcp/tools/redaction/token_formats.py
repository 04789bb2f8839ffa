"""What credentials look like: the well-known formats, and the operator's own patterns."""

import re
import time
from collections.abc import Iterator, Mapping
from functools import cache

from keelson_mcp.system.safe_regex import Pattern, compiled
from keelson_mcp.tools.redaction.passwords import is_weak

Span = tuple[int, int, str]
"""Where a secret starts and ends, in bytes, and its category."""

# A token starts a word, also where an escape in JSON, a URL or a terminal's colour ends in a letter.
_START = r"(?:^|[^A-Za-z0-9]|\\[bfnrt]|\\u[0-9a-f]{4}|%[0-9A-F]{2}|\[[0-9;]*m)"
_IS = r"""\\*["']? *[:=] *\\*["']?"""
_BASE64 = "[A-Za-z0-9+/=]"
_KEY_BEGINS = "-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
# A key's lines may be quoted, numbered or part of a diff.
_GAP = r"(?:[^A-Za-z]|\\[nrt]|(?:Proc-Type|DEK-Info|Version|Comment): [\w ,.-]*)*"
_KEY_BODY = rf"(?:{_GAP}{_BASE64}{{16,}})+(?:(?:{_GAP}{_BASE64}+){{0,2}}{_GAP}-----END [A-Z0-9 ]+-----)?"
_NOT_IN_URL = r"""\x00-\x20"'`\\/<>{}()"""

_TOKENS = {
    "github": r"gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{40,}",
    "gitlab": r"gl(?:pat|dt|rt|ptt)-[\w-]{20,}(?:\.[\w-]+)*",
    "anthropic": r"sk-ant-[a-z]+\d\d-[\w-]{20,}",
    "openai": r"sk-(?:proj|svcacct|admin|or-v1)-[\w-]{20,}|sk-[A-Za-z0-9]{32,}",
    "aws": r"(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}\b",
    "slack": r"(?:xox[abeprs]|xapp)-\d[A-Za-z0-9-]{10,}|hooks\.slack\.com/services/[A-Za-z0-9/]{30,}",
    "google": r"AIza[\w-]{35}|ya29\.[\w.-]{20,}|GOCSPX-[\w-]{24,}",
    "npm": r"npm_[A-Za-z0-9]{36,}",
    "pypi": r"pypi-AgE[\w-]{40,}",
    "stripe": r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9+/]{24,}",
    "huggingface": r"hf_[A-Za-z0-9]{34,}",
    "sendgrid": r"SG\.[\w-]{22}\.[\w-]{43}",
    "age": r"AGE-SECRET-KEY-1[A-Z0-9]{58}",
    "jwt": r"eyJ[\w-]{8,}\.eyJ[\w-]{4,}\.[\w-]*",
}
_FORMATS = (
    *((category, f"{_START}({token})") for category, token in _TOKENS.items()),
    ("aws", rf"(?i:secret_?access_?key){_IS}([A-Za-z0-9+/]{{40,}})"),
    ("bearer", rf"(?i:authorization){_IS}(?i:bearer|token) +([\w.~+/-]{{8,}}=*)"),
    ("bearer", r"Bearer +([\w.~+/-]{16,}=*)"),
    ("basic-auth", rf"(?i:authorization){_IS}(?i:basic) +({_BASE64}{{8,}})"),
    # `$PASSWORD`, `***` and `%s` are placeholders.
    ("url-password", rf"://[^{_NOT_IN_URL}:?#]*:([^{_NOT_IN_URL}$*][^{_NOT_IN_URL}]{{2,}})@"),
    ("private-key", f"({_KEY_BEGINS}{_KEY_BODY})"),
)
"""Each pattern has one group, which captures only the secret."""

_OPEN_KEY = re.compile(_KEY_BEGINS.encode())
_KEY_GOES_ON = re.compile(f"{_BASE64}{{16}}|{_KEY_BEGINS}".encode())
_LAST_LINES = 120


@cache
def _well_known() -> Pattern:
    return compiled("|".join(pattern for _, pattern in _FORMATS))


@cache
def _hints() -> Pattern:
    """Matches the JSON of any text that `_well_known` matches."""
    escapable = {"url-password": '://[^/ "]*:[^/ "]*@', "private-key": _KEY_BEGINS}
    return compiled("|".join(escapable.get(category, pattern) for category, pattern in _FORMATS))


class Formats:
    def __init__(self, own: Mapping[str, str], *, weak: bool = True) -> None:
        """`weak`: whether a weak password in a URL counts."""
        self._weak = weak
        self._own = [(category, compiled(pattern)) for category, pattern in own.items()]

    def hinted(self, encoded: bytes) -> bool:
        """Whether encoded JSON may hold one. An operator's pattern was not written for JSON's escapes."""
        return bool(self._own) or _hints().search(encoded) is not None

    def spans(self, data: bytes) -> Iterator[Span]:
        for match in _well_known().finditer(data):
            group = match.lastindex or 0
            (start, end), category = match.span(group), _FORMATS[group - 1][0]
            if self._weak or category != "url-password" or not is_weak(data[start:end].decode("latin-1")):
                yield start, end, category
        for category, pattern in self._own:
            yield from _own_spans(category, pattern, data)


def _own_spans(category: str, pattern: Pattern, data: bytes) -> Iterator[Span]:
    """One search is linear, but with a pattern like `a.*b|a` each of many may read to the end of the text.

    So the searches have a time budget that is linear in the text, and any unsearched rest is masked.
    """
    deadline = None
    for match in pattern.finditer(data):
        start, end = match.span(pattern.groupindex.get(b"secret", 0))
        if start < end:
            yield start, end, category
        deadline = (deadline or time.thread_time() + 0.1 + len(data) * 5e-7) + 5e-5
        if time.thread_time() > deadline and (reached := match.span()[1]) < len(data):
            yield reached, len(data), "unscanned"
            return


def unfinished_key(lines: bytes) -> int | None:
    """The offset of a private key that may continue on later lines."""
    begins = lines.rfind(b"-----BEGIN ")
    if begins < 0 or not _OPEN_KEY.match(lines, begins) or lines.find(b"-----END ", begins) >= 0:
        return None
    return begins if _KEY_GOES_ON.search(lines, max(begins, len(lines) - _LAST_LINES)) else None
