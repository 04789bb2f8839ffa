"""Restores a home from a backup. It runs without a host, since a host would fill the home first."""

import fcntl
import gzip
import os
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path, PurePosixPath

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.ledger.key_and_head import HEAD
from keelson_mcp.settings.home import Home


def restore(archive: Path, home: Home) -> int:
    """Unpack a backup into an empty or absent home, and count its files. A failure leaves the home empty."""
    if not archive.is_file():
        raise Refusal("unknown_backup", f"There is no file {archive}.", "Name one that `backup` wrote.")
    if home.root.exists() and any(home.root.iterdir()):
        raise Refusal(
            "home_not_empty",
            f"{home.root} is not empty, and a restore overwrites nothing.",
            "Run `keelson-mcp stop` and move that folder aside, or set KEELSON_HOME to a new one.",
        )
    home.create()
    with home.lock.open("xb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # An agent must not start a host on half a home.
            with tempfile.TemporaryDirectory(prefix=".restoring-", dir=home.root) as scratch:
                draft = Path(scratch)
                files = _unpack(archive, draft)
                if not all((draft / name).is_file() for name in (home.database.name, HEAD)):
                    raise tarfile.ReadError("it holds no ledger")
                os.sync()
                for entry in draft.iterdir():
                    entry.rename(home.root / entry.name)
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, FileExistsError) as error:
            message = f"{archive} is not a whole keelson-mcp backup: {error}."
            raise Refusal("bad_backup", message, "Nothing was restored. Try another copy.") from None
        finally:
            home.lock.unlink()
    return files


def _unpack(archive: Path, root: Path) -> int:
    """Servers' links may point anywhere, so unpack only into real folders that the archive itself created."""
    folders, files = {PurePosixPath()}, 0
    with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as members:
        for member in members:
            path = PurePosixPath(member.name)
            if member.isdir() and path in folders:
                continue
            if path.parent not in folders or path.name == "..":
                raise tarfile.ReadError(f"{member.name!r} lies outside its folders")
            if member.isdir():
                (root / path).mkdir(0o700)
                folders.add(path)
            elif member.issym():
                (root / path).symlink_to(member.linkname)
            elif member.isfile() and (contents := members.extractfile(member)):
                with (root / path).open("xb") as file:
                    shutil.copyfileobj(contents, file)
                (root / path).chmod(member.mode & 0o777)
                os.utime(root / path, (member.mtime, member.mtime))
                files += 1
            else:
                raise tarfile.ReadError(f"{member.name!r} is not a file, a folder or a link")
        while stream.read(1 << 20):  # The checksum is at the very end.
            pass
    return files
