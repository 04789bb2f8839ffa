"""Regular expressions for untrusted text. They run on RE2, which never backtracks."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, Protocol

_SET_BYTES = 256 * 1024 * 1024


class Match(Protocol):
    def span(self, group: int = 0) -> tuple[int, int]: ...

    @property
    def lastindex(self) -> int | None: ...


class Pattern(Protocol):
    """It takes bytes from `raw`, since RE2's binding fails on text with half a surrogate pair."""

    def search(self, data: bytes) -> Match | None: ...

    def finditer(self, data: bytes) -> Iterator[Match]: ...

    @property
    def groupindex(self) -> dict[bytes, int]: ...


def raw(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _re2() -> Any:
    import re2  # type: ignore[import-untyped]

    return re2


@lru_cache(maxsize=1024)
def compiled(pattern: str) -> Pattern:
    """Raises `ValueError`."""
    re2 = _re2()
    options = re2.Options()
    options.log_errors = False
    try:
        made: Pattern = re2.compile(raw(pattern), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise ValueError(
            f"it is not valid in RE2, which has no lookaround or backreference: {cause}"
        ) from None
    return made


def check_regex(pattern: str) -> str:
    compiled(pattern)
    return pattern


def finder(literals: Iterable[bytes]) -> Callable[[bytes], list[int]]:
    """A function that gives the positions, in `literals`, of those that occur. It reads its text once."""
    re2 = _re2()
    options = re2.Options()
    options.literal, options.encoding, options.max_mem = True, re2.Options.Encoding.LATIN1, _SET_BYTES
    every = re2.Set.SearchSet(options)
    for literal in literals:
        every.Add(literal)
    every.Compile()
    return lambda data: every.Match(data) or []
