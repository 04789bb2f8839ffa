"""Finds the credentials in a call's arguments by their names, and tells weak secrets from strong ones."""

import re
from collections.abc import Iterator
from typing import Any

_NAME = re.compile(
    r"(?:pass(?:word|wd|phrase|code)(?:confirm(?:ation)?)?|secret|(?:api|access|secret|private|license)key"
    r"|token|authorization|cookie|credential)\d*$|^(?:pass|otp|passwords|credentials|cookies)$"
)
_POSITION = re.compile(r"page|paging|pagination|next|cursor|continuation|sync|resume|progress|idempotency")
_WORDS = re.compile(r"(?:[A-Z]?[a-z]++|[A-Z]++)(?:[ ._-](?:[A-Z]?[a-z]++|[A-Z]++))*+[._-]?\d{0,4}!?|\d+")
_LOGIN = re.compile(r"[\w.-]{1,20}:(?:[a-z]{1,11}|\d{1,11})")
_MAX_DEPTH = 16


def is_weak(secret: str) -> bool:
    """Whether ordinary text may hold it by chance, as it does `postgres`, `admin123` or `root:root`."""
    if len(secret) < 8 or _LOGIN.fullmatch(secret):
        return True
    return len(secret) < 14 and _WORDS.fullmatch(secret) is not None


def names_a_password(name: object) -> bool:
    """Stricter than the test for variable names: the arguments `key` and `page_token` are not secrets."""
    if not isinstance(name, str) or len(name) > 100:
        return False
    letters = re.sub(r"[\W_]", "", name).lower()
    return _NAME.search(letters) is not None and not ("token" in letters and _POSITION.search(letters))


def passwords(value: Any, depth: int = 0, *, named: bool = False) -> Iterator[str]:
    """The credentials in a call's arguments, as text."""
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        for key, inner in value.items():
            if (is_one := _is_password(value, key)) or isinstance(inner, dict | list):
                yield from passwords(inner, depth + 1, named=is_one)
    elif isinstance(value, list) and depth < _MAX_DEPTH:
        for inner in value:
            if named or isinstance(inner, dict | list):
                yield from passwords(inner, depth + 1, named=named)
    elif named and _is_text(value):
        yield str(value)


def without_passwords(value: Any, mask: str, depth: int = 0, *, named: bool = False) -> Any:
    """The arguments with `mask` for each of their `passwords`."""
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return {
            key: without_passwords(inner, mask, depth + 1, named=_is_password(value, key))
            for key, inner in value.items()
        }
    if isinstance(value, list) and depth < _MAX_DEPTH:
        return [without_passwords(inner, mask, depth + 1, named=named) for inner in value]
    return mask if named and _is_text(value) else value


def _is_password(fields: dict[str, Any], key: str) -> bool:
    """A form's field or a header is often given as a `name` and a `value`."""
    return names_a_password(fields.get("name", fields.get("key")) if key == "value" else key)


def _is_text(value: object) -> bool:
    return isinstance(value, str | int) and not isinstance(value, bool) and value != ""
