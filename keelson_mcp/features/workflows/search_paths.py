"""The folders that workflows, commands and scripts are read from and saved to.

The host is unconfined, and confined code can write to a project. So a project's file is read only if its
real path is inside the checkout, and nothing is ever written through a link.
"""

import errno
import hashlib
import os
import secrets
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.format.problems import MAX_BYTES, Problem, too_large
from keelson_mcp.system import nofollow


@dataclass(frozen=True)
class SearchPath:
    folder: Path
    root: Path
    """The home or the checkout that the folder is in."""
    contained: bool = False
    """Whether links must stay within the root. In the home they may lead to the user's dotfiles."""

    def workflow_files(self) -> list[str]:
        return [name for name in self._names() if name.lower().endswith((".yaml", ".yml"))]

    def _names(self) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.folder) if not name.startswith("."))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return []

    def locate(self, name: str) -> str | None:
        """Find a file in the folder or one level below it, and return its relative path."""
        places = (name, *(f"{folder}/{name}" for folder in self._names()))
        return next((place for place in places if os.path.isfile(self.folder / place)), None)

    def read(self, name: str) -> str | Problem:
        path = self.folder / name
        try:
            real = Path(os.path.realpath(path, strict=True))
            root = self.root.resolve() if self.contained else real.parent
            if not real.parent.is_relative_to(root):
                return Problem(str(path), 1, "It is a link that leaves the project.", "Copy the file in.")
            with nofollow.folder(real.parent, root) as folder:
                data, _ = nofollow.read_in(folder, real.name, MAX_BYTES)
            return data.decode("utf-8-sig").replace("\r\n", "\n")
        except OSError as error:
            if error.errno == errno.EFBIG:
                return too_large(str(path))
            return Problem(str(path), 1, f"It cannot be read: {error.strerror}.", "Repair or remove it.")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            return Problem(str(path), line, "The file is not UTF-8.", "Save it as UTF-8.")

    def write(self, name: str, text: str, *, replaced: "SearchPath | None", umask: int | None) -> Path | None:
        """Write a file. Overwriting needs `replaced`, which gets a backup whose path is returned."""
        path, copy = self.folder / name, None
        try:
            with nofollow.folder(self.folder, self.root, create=True, umask=umask) as folder:
                if replaced:
                    with suppress(FileNotFoundError):
                        copy = replaced._back_up(Path(name), nofollow.read_in(folder, name, MAX_BYTES)[0])
                _write(name, text.encode(), folder, copy is not None, umask)
        except FileExistsError:
            remedy = "Overwrite it, or choose another name."
            raise Refusal("workflow_exists", f"{path} exists.", remedy) from None
        except OSError as error:
            parts = (part for part in (path, *path.parents) if part.parent.is_relative_to(self.root))
            linked = any(part.is_symlink() for part in parts)
            cause = "it is reached through a symbolic link" if linked else error.strerror
            message = f"{path} cannot be saved: {cause}."
            raise Refusal("cannot_save", message, "Write the file yourself.") from None
        return copy

    def _back_up(self, name: Path, data: bytes) -> Path:
        path = self.folder / f"{name.stem}.{hashlib.sha256(data).hexdigest()[:12]}{name.suffix}"
        with nofollow.folder(self.folder, self.root, create=True, umask=0o077) as folder:
            _write(path.name, data, folder, overwrite=True, umask=0o077)
            os.fsync(folder)
        return path


def _write(name: str, data: bytes, folder: int, overwrite: bool, umask: int | None) -> None:
    draft = f".{secrets.token_hex(8)}.draft"
    descriptor = nofollow.make_file(folder, draft, umask)
    try:
        with open(descriptor, "wb") as file:
            with suppress(FileNotFoundError):
                old = os.stat(name, dir_fd=folder, follow_symlinks=False)
                if not stat.S_ISREG(old.st_mode):
                    raise OSError(0, "it is not a plain file")
                os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        (os.replace if overwrite else os.link)(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
