"""One edit, as a caller asks for it. It is outside `editor` so that boot need not load that package."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Edit:
    """Replace the one occurrence of `old`."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    path: str
    old: str
    new: str
    sha256: str | None = None
