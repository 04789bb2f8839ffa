"""Moves a data file from a server's package into its private home, and merges it back.

Both copies may change meanwhile. So `moved/ID.json` in the home records which facts each original held when
the two were last merged, and the next merge can tell an addition on one side from a deletion on the other.
"""

import errno
import json
import os
import stat
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.proposals.server_memory_file import Facts, merge, parse, render
from keelson_mcp.settings.home import Home
from keelson_mcp.system import nofollow
from keelson_mcp.system.atomic_write import replace_file, sync


@dataclass(frozen=True, slots=True)
class DataCopy:
    source: Path
    target: Path


@dataclass(frozen=True, slots=True)
class _Seen:
    installation: int
    """When its package was installed. If a reinstall reset the file, the missing facts are not deletions."""
    facts: list[str]


_Record = dict[str, _Seen]
"""By the original's folder, since a new version of the server renames the file."""


def carry_over(copies: Sequence[DataCopy], home: Home) -> None:
    """Several old files become one; none is changed, and nothing is overwritten."""
    for target in dict.fromkeys(copy.target for copy in copies):
        try:
            found = {c.source: parse(c.source.read_bytes()) for c in copies if c.target == target}
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=target.parent) as temporary:
                temporary.write(render(merge({}, [(each, set()) for each in found.values()])))
                temporary.flush()
                os.fsync(temporary.fileno())
                os.link(temporary.name, target)
            _save(home, target, {}, found)
        except OSError as error:
            if not os.path.lexists(target):
                message = f"The server's data could not be copied to {target}: {error}."
                raise Refusal("cannot_copy", message, "Fix that and try again.") from None


def known_folders(home: Home, kept: Path) -> list[Path]:
    """Where the originals of the file `kept` have been."""
    return [*map(Path, _load(home, kept))]


def exchange(
    home: Home, kept: Path, originals: Iterable[Path], is_as_copied: Callable[[Path], bool], *, back: bool
) -> list[DataCopy]:
    """Merge the originals' changes into `kept` and, with `back`, the result into them. Raises `OSError`.

    `is_as_copied` answers for an original of which there is no record. Returns the copies made.
    """
    record, ours = _load(home, kept), _read(kept)
    found = {file: _read(file) for file in originals}

    def before(file: Path, now: Facts) -> set[str]:
        if ours is None:  # Losing our file does not delete its facts.
            return set()
        if seen := record.get(str(file.parent)):
            return set(seen.facts) if seen.installation == _installation(file) else set()
        return set(now) if is_as_copied(file) else set()

    pairs = {file: (now, before(file, now)) for file, now in found.items() if now is not None}
    content = render(merge(ours or {}, [*pairs.values()]))
    merged, copies = parse(content), []
    if merged.keys() != (ours or {}).keys():
        kept.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write(kept, content)
        copies += [DataCopy(file, kept) for file, (now, held) in pairs.items() if now.keys() != held]
    held = {file: now or {} for file, now in found.items()}
    try:
        for file in [file for file, now in held.items() if back and now.keys() != merged.keys()]:
            _write(file, content)
            held[file] = merged
            copies.append(DataCopy(kept, file))
    finally:
        _save(home, kept, record, held)
    return copies


def _read(file: Path) -> Facts | None:
    """The server can write its private home, so a link there must not lead the host to another file."""
    with suppress(FileNotFoundError), nofollow.opened(file, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", str(file))
        with open(descriptor, "rb", closefd=False) as stream:
            return parse(stream.read())
    return None


def _write(file: Path, content: bytes) -> None:
    replace_file(file, content, mode=stat.S_IMODE(file.stat().st_mode) if file.exists() else 0o600)
    sync(file.parent)


def _installation(file: Path) -> int:
    manifests = (folder / "package.json" for folder in file.parents)
    return next((each.stat().st_ctime_ns for each in manifests if each.is_file()), 0)


def _record_file(home: Home, kept: Path) -> Path:
    return home.root / "moved" / f"{kept.parent.name}.json"


def _load(home: Home, kept: Path) -> _Record:
    """Without a record, a merge keeps all that either side has."""
    try:
        return TypeAdapter(_Record).validate_json(_record_file(home, kept).read_bytes())
    except (OSError, ValidationError):
        return {}


def _save(home: Home, kept: Path, record: _Record, held: dict[Path, Facts]) -> None:
    latest = record | {str(file.parent): _Seen(_installation(file), [*facts]) for file, facts in held.items()}
    if latest != record:
        (file := _record_file(home, kept)).parent.mkdir(mode=0o700, exist_ok=True)
        replace_file(file, json.dumps({folder: asdict(seen) for folder, seen in latest.items()}).encode())
