"""What the code tools ask of a language server, whichever protocol it speaks."""

from typing import NamedTuple, Protocol


class Place(NamedTuple):
    path: str
    """From the checkout's root. It is absolute for a file outside."""
    line: int
    """From 1."""
    column: int
    """From 0, in UTF-16 units, as every server counts."""


class TextEdit(NamedTuple):
    start: Place
    end: Place
    text: str


class Problem(NamedTuple):
    line: int
    code: str
    message: str


class Server(Protocol):
    """A request raises `RpcError` if the server declines it, and `Refusal` if the server is gone."""

    title: str
    """Its name and version."""
    warning: str
    """What it says is wrong with the project as a whole."""

    async def start(self) -> None: ...

    async def loaded(self) -> None:
        """Wait until its answers are complete."""

    def show(self, path: str, text: str, *, is_new: bool) -> None:
        """From now on it takes this text for the file's."""

    async def definitions(self, place: Place) -> list[Place]: ...

    async def implementations(self, place: Place) -> list[Place]: ...

    async def references(self, place: Place) -> list[Place]: ...

    async def rename(self, place: Place, new_name: str) -> list[TextEdit]: ...

    async def errors(self, path: str) -> list[Problem]: ...


def to_column(line: str, characters: int) -> int:
    return len(line[:characters].encode("utf-16-le")) // 2


def to_characters(line: str, column: int) -> int:
    return len(line.encode("utf-16-le")[: 2 * column].decode("utf-16-le", "ignore"))
