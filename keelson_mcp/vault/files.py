"""The vault's two files in the home: the keyring's index, and the backend that keeps values in a file."""

import asyncio
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import stamp_of
from keelson_mcp.system.atomic_write import replace_file, sync

T = TypeVar("T")
Env = Mapping[str, str]

INDEX = "vault.json"
VALUES = "secrets.json"


@dataclass(frozen=True, slots=True)
class SecretIndex:
    """The list of a home's secrets in the keyring, without their values."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    bus: str | None = None
    """The session bus on which a secret was last set."""
    secrets: dict[str, str] = field(default_factory=dict)
    """Each name, and the path that the home had when it was set."""


class PrivateFile(Generic[T]):
    """A JSON object that only its owner can read, and that is replaced atomically."""

    def __init__(self, path: Path, shape: type[T]) -> None:
        self._path = path
        self._shape = TypeAdapter(shape)
        self._seen: tuple[int, ...] | None = None

    def has_changed(self) -> bool:
        """Whether the file changed since the last call. It costs one `stat`."""
        seen, self._seen = self._seen, stamp_of(self._path)
        return seen != self._seen

    def read(self) -> T:
        try:
            return self._shape.validate_json(self._path.read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            return self._shape.validate_python({})
        except OSError as error:
            cause = error.strerror
        except UnicodeDecodeError:
            cause = "it is not UTF-8"
        except ValidationError as error:
            cause = error.errors()[0]["msg"]  # The error's full text would quote the file.
        remedy = "Repair it, restore it from a backup, or delete it and set the secrets again."
        raise Refusal("vault_unreadable", f"Cannot read {self._path}: {cause}.", remedy)

    async def write(self, content: T) -> None:
        try:
            await asyncio.to_thread(self._replace, self._shape.dump_json(content, indent=2) + b"\n")
        except OSError as error:
            remedy = "Check the disk's free space and the folder's owner, then try again."
            raise Refusal(
                "vault_unwritable", f"Cannot write {self._path}: {error.strerror}.", remedy
            ) from None

    def _replace(self, data: bytes) -> None:
        replace_file(self._path, data)
        sync(self._path.parent)


class FileStore:
    """The file backend. It reads the file at each use, so one that is provisioned by hand works too."""

    def __init__(self, home: Home) -> None:
        self._file = PrivateFile(home.root / VALUES, dict[str, str])

    def new_values(self) -> list[str]:
        """Every value, if the file has changed since the last call."""
        return list(self._file.read().values()) if self._file.has_changed() else []

    def names(self) -> list[str]:
        return sorted(self._file.read())

    async def get(self, name: str, env: Env) -> str | None:
        return self._file.read().get(name)

    async def set(self, name: str, value: str, env: Env) -> None:
        await self._file.write(self._file.read() | {name: value})

    async def remove(self, name: str, env: Env) -> None:
        values = self._file.read()
        if values.pop(name, None) is not None:
            await self._file.write(values)
