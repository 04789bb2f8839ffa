"""One edit, as a caller asks for it. It is outside `editor` so that boot need not load that package."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Edit:
    """Takes `old` and `new`, or `delete`, or `move_to`."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    path: str
    old: str | None = None
    new: str | None = None
    sha256: str | None = None
    replace_all: bool = False
    delete: bool = False
    move_to: str | None = None
