"""The paths in the keelson home, and the lock that allows one host per home."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system.file_reads import entries


@dataclass(frozen=True, slots=True)
class Home:
    root: Path

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Home":
        return cls(Path(path).expanduser().resolve())

    def create(self) -> None:
        """Make the folder if it is missing, and keep other users out of it."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.root.chmod(0o700)

    def repair_modes(self) -> None:
        """Make the top two levels private to the owner. Private homes and links are not entered."""
        for entry in entries(self.root):
            _make_private(entry, stat.S_IRUSR if entry.name == self.config.name else 0o600)
            # The TypeScript Keelson keeps its packages here.
            if entry.is_dir(follow_symlinks=False) and entry.name != "node_modules":
                for inner in entries(entry.path):
                    _make_private(inner, stat.S_IRUSR if entry.name == "workflows" else 0o600)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the home and lock other hosts out. Raises `Refusal`."""
        try:
            self.create()
            lock = self.lock.open("ab")
        except OSError as error:
            message = f"The home {self.root} cannot be used: {error.strerror}."
            raise Refusal("bad_home", message, "Set KEELSON_HOME to a folder of your own.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = f"Another host is running in {self.root}."
                remedy = "Stop it with `keelson-mcp stop`, or use another home."
                raise Refusal("host_running", message, remedy) from None
            yield

    def is_locked(self) -> bool:
        """Whether a host holds the lock."""
        try:
            with self.lock.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False

    @property
    def config(self) -> Path:
        return self.root / "config.toml"

    @property
    def database(self) -> Path:
        return self.root / "host.db"

    @property
    def lock(self) -> Path:
        return self.root / "host.lock"

    @property
    def token(self) -> Path:
        return self.root / "token"

    def server_home(self, id: str) -> Path:
        """The private home of a server: the only part of this home that it can reach."""
        return self.root / "servers" / id

    def rib_data(self, id: str) -> Path:
        """A rib's private home, which is its data folder."""
        return self.root / "ribs" / id / "data"

    def server_log(self, id: str) -> Path:
        return self.root / "logs" / f"{id}.log"


def _make_private(entry: os.DirEntry[str], needed: int) -> None:
    """`needed` is the permissions that the host needs on a file. A file of the user's may be read-only."""
    with contextlib.suppress(OSError):
        mode = entry.stat(follow_symlinks=False).st_mode
        wanted = stat.S_IRWXU if stat.S_ISDIR(mode) else mode & stat.S_IRWXU | needed
        if not stat.S_ISLNK(mode) and mode & 0o777 != wanted:
            os.chmod(entry.path, wanted)
