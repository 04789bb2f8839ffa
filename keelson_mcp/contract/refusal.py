"""The exception for every expected failure."""

from collections.abc import Iterable

_COMPARED = 100


class Refusal(Exception):
    """Something that cannot be done, why, and what to do instead.

    `code` is a stable snake_case word for programs. A code that starts with `unknown_` means that
    the named thing does not exist, and `bad_arguments` that the request itself is wrong.
    """

    def __init__(self, code: str, message: str, remedy: str = "") -> None:
        super().__init__(code, message, remedy)
        self.code = code
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        separator = "\n" if "\n" in self.message else " "
        return f"{self.message}{separator}{self.remedy}" if self.remedy else self.message


def nearest(wanted: str, names: Iterable[str], count: int = 3) -> str:
    """A sentence that suggests the names closest to a wrong one, or "" if none is close."""
    import difflib

    wanted, names = wanted[:200], list(names)
    close = [name for name in names if wanted and name.endswith(f"__{wanted}")]
    if len(names) > _COMPARED:  # difflib would take most of a second over thousands.
        pieces = {wanted[at : at + 3] for at in range(min(len(wanted), 60))}
        names.sort(key=lambda name: (-sum(map(name.__contains__, pieces)), len(name)))
    close += difflib.get_close_matches(wanted, names[:_COMPARED], count)
    return f"Did you mean {' or '.join(list(dict.fromkeys(close))[:count])}?" if close else ""
