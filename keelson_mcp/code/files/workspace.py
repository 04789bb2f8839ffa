"""What one caller's code tools may read and write. Every path that a caller names passes through here."""

import contextlib
import errno
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from keelson_mcp.code.files import listing
from keelson_mcp.contract.caller import Caller, Project, Workplace
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian.default_paths import protected_places
from keelson_mcp.guardian.inherited_limits import InheritedLimits
from keelson_mcp.guardian.launch import Launch, holds_user_home
from keelson_mcp.guardian.profile import Protected
from keelson_mcp.guardian.project_guard.guard import SETTINGS, fold
from keelson_mcp.settings.home import Home
from keelson_mcp.system import nofollow

MAX_FILE_BYTES = 16 << 20
_MAX_PATH = 4096
GUARDED = (".git", *SETTINGS)
"""Names that make git, the host or an agent run programs outside any sandbox."""


@dataclass(frozen=True)
class Workspace:
    """Its methods touch the disk, so call them off the loop."""

    root: Path
    place: Workplace
    project: Project | None = None
    protected: tuple[Protected, ...] = ()
    refusal: Callable[[Path], Refusal | None] | None = None
    """Returns the refusal if the policy withholds a file from this call."""
    withheld: set[str] = field(default_factory=set, compare=False)
    """The files that listings have left out for that reason."""
    umask: int | None = None
    """The caller's, for new files. None is this process's."""

    @classmethod
    def of(cls, caller: Caller, home: Home) -> "Workspace":
        """The caller's place if it has one, else its checkout."""
        project, place = caller.project, caller.place
        if place is None:
            if project is None:
                raise _no_project("This connection has no project.")
            place = Workplace(project.checkout, project.git_dirs, (project.checkout,))
        launch = Launch((), None, {}, home.root, None, caller.env)
        root = place.cwd
        if not os.path.isdir(root) or os.path.realpath(root) != str(root):
            raise Refusal("folder_gone", f"{root} is gone, or is now a link.", "Put it back.")
        if holds_user_home(root, caller.env):
            raise _no_project(f"{root} is not a project: it is the home folder, or holds it.")
        if home.root.is_relative_to(root):
            raise _no_project(f"{root} is not a project: it holds the keelson home.")
        own = tuple(
            str(path) for path in (caller.place.write if caller.place else ()) if _is_run_folder(path, home)
        )
        protected = tuple(
            Protected(found.path, found.what, exempt=own) if found.ours else found
            for found in protected_places(launch, home)
        )
        if found := _protecting(protected, root, write=False):
            raise _no_project(f"{root} is not a project: it lies in {found.what}.")
        return cls(root, place, project, protected, umask=InheritedLimits.of(caller.env).umask)

    @classmethod
    def at(cls, folder: str | os.PathLike[str]) -> "Workspace":
        """A folder that a program chose for itself."""
        root = _real(Path(folder))
        return cls(root, Workplace(root, write=(root,)))

    @property
    def key(self) -> str:
        """The name of its caches in the keelson home."""
        return hashlib.sha256(bytes(self.root)).hexdigest()[:16]

    def resolve(self, path: str | os.PathLike[str], write: bool = False) -> Path:
        """Where a path really leads, if that is allowed. Open it with `read` or `nofollow`, never by name."""
        text = os.fspath(path)
        try:
            if not 0 < len(os.fsencode(text)) <= _MAX_PATH or "\0" in text:
                raise ValueError
        except ValueError:
            raise Refusal("bad_arguments", f"{text[:200]!r} is not a valid path.") from None
        real = _real(self.root / text)
        folders = (self.root, *self.place.read, *self.place.write)
        if not _within(real, folders):
            remedy = f"Name a path in {self.root}."
            raise Refusal("outside_project", f"{text} leads out of the project.", remedy)
        if found := _protecting(self.protected, real, write):
            raise Refusal("protected_path", f"{text} lies in {found.what}.")
        if self.refusal and not os.path.isdir(real) and (refusal := self.refusal(real)):
            raise refusal
        if write:
            if not _within(real, self.place.write):
                raise Refusal("read_only", f"{text} may only be read here.")
            if name := self._guarded_name(Path(os.path.normpath(self.root / text)), real):
                message = f"{text} cannot be edited: {name} can start programs outside the sandbox."
                raise Refusal("protected_path", message, "Ask the user to make that change.")
        return real

    def withholds(self, name: str) -> bool:
        return bool(self.refusal and self.refusal(self.root / name))

    def name(self, real: Path) -> str:
        """How a resolved path is shown."""
        return str(real.relative_to(self.root) if real.is_relative_to(self.root) else real)

    def read(self, path: str | os.PathLike[str], limit: int = MAX_FILE_BYTES) -> bytes:
        """A regular file's bytes, or a `Refusal`."""
        with refusing(os.fspath(path)):
            return nofollow.read(self.resolve(path), limit)[0]

    def files(self, under: str = ".") -> list[str]:
        """The regular files that git would not ignore, sorted, and named as by `name`.

        Symlinks are left out.
        """
        return sorted(name for name, _ in self._walk(under))

    def stats(self, suffixes: tuple[str, ...] = ("",)) -> dict[str, os.stat_result]:
        """The status of each of `files` that has one of these suffixes."""
        found = {}
        for name, entry in self._walk(".", suffixes):
            with contextlib.suppress(FileNotFoundError):
                found[name] = entry.stat(follow_symlinks=False)
        return found

    @property
    def _git_dir(self) -> Path:
        project = self.project
        is_repository = project and project.checkout == self.root and project.id != str(self.root)
        return Path(project.id) if project and is_repository else self.root / ".git"

    def _walk(self, under: str, suffixes: tuple[str, ...] = ("",)) -> Iterator[tuple[str, os.DirEntry[str]]]:
        real = self.resolve(under)
        if real.is_relative_to(self.root):
            top, shown, found = self.root, "", listing.walk(self.root, self._git_dir, self.name(real))
        else:
            top, shown, found = real, f"{real}/", listing.walk(real, None)
        hidden = [p for p in self.protected if p.path.startswith(f"{top}/")]
        for name, entry in found:
            if not name.endswith(suffixes) or (hidden and _protecting(hidden, top / name, write=False)):
                continue
            if self.withholds(shown + name):
                self.withheld.add(shown + name)
            else:
                yield shown + name, entry

    def _guarded_name(self, spelled: Path, real: Path) -> str | None:
        if real.is_relative_to(self._git_dir) and not self.root.is_relative_to(self._git_dir):
            return self.name(self._git_dir)  # It need not be called `.git`.
        # Only what lies below a granted folder counts: agents keep worktrees inside their own folders.
        granted = max((f for f in self.place.write if real.is_relative_to(f)), key=lambda f: len(f.parts))
        top = self.root if real.is_relative_to(self.root) else granted.parent
        for path in (spelled, real):
            if path.is_relative_to(top):
                folded = fold(f"/{path.relative_to(top)}/")
                if name := next((name for name in GUARDED if f"/{name}/" in folded), None):
                    return name
        for folder in (folder for folder in real.parents if folder.is_relative_to(top)):
            for name in GUARDED:  # It may be a link to a file with a harmless name.
                if os.path.lexists(folder / name) and any(map(real.is_relative_to, _targets(folder / name))):
                    return name
        return None


@contextlib.contextmanager
def refusing(name: str, verb: str = "read") -> Iterator[None]:
    """Turn an `OSError` about a file into a `Refusal`."""
    try:
        yield
    except FileNotFoundError:
        raise Refusal("unknown_file", f"There is no file {name}.") from None
    except OSError as error:
        code = "too_large" if error.errno == errno.EFBIG else "bad_file"
        raise Refusal(code, f"{name} cannot be {verb}. {error.strerror}.") from None


def _targets(guarded: Path) -> Iterator[Path]:
    """Its real path, and the targets of the symlinks directly inside it."""
    yield _real(guarded)
    with contextlib.suppress(OSError), os.scandir(guarded) as entries:
        yield from [_real(Path(e)) for e in entries if e.is_symlink() and not e.name.endswith(".md")]


def _protecting(places: Iterable[Protected], real: Path, write: bool) -> Protected | None:
    path = f"{real}/"
    for place in places:
        applies = (write or not place.readable) and path.startswith(f"{place.path}/")
        if applies and not any(path.startswith(f"{exempt}/") for exempt in place.exempt):
            return place
    return None


def _is_run_folder(path: Path, home: Home) -> bool:
    return path.parent.parent == home.root / "runs" and path.name in ("artifacts", "scratch")


def _within(real: Path, folders: Iterable[Path]) -> bool:
    return any(map(real.is_relative_to, folders))


def _real(path: Path) -> Path:
    # It gives up at a loop of links, and may leave later ones unresolved. `nofollow` refuses those.
    return Path(os.path.realpath(path))


def _no_project(message: str) -> Refusal:
    return Refusal("no_project", message, "Start from a project's folder.")
