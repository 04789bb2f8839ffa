"""Answers a child's file calls: continues them in the kernel, performs them, or returns a denial.

Continuing a call is safe, as Landlock checks whatever the path is by then. A call that is performed
here uses only the real path that the rules allowed, opened again with no link followed at any step.
"""

import contextlib
import errno
import fcntl
import os
import re
import stat
from typing import Literal

from keelson_mcp.guardian.denials.log import Denial
from keelson_mcp.guardian.linux.descriptors import (
    RENAME_EXCHANGE,
    RENAME_NOREPLACE,
    Name,
    folder_of,
    move,
    move_pinned,
    open_real,
    pin,
)
from keelson_mcp.guardian.linux.kernel import MOVE_ABI, TRUNCATE_ABI
from keelson_mcp.guardian.linux.seccomp import Answer, Descriptor, WouldBlock
from keelson_mcp.guardian.linux.syscalls import (
    Execute,
    FileRequest,
    Make,
    Move,
    Open,
    PathTarget,
    Remove,
    Truncate,
    status_of,
)
from keelson_mcp.guardian.listener.guarded_writes import GuardedWrites
from keelson_mcp.guardian.listener.rules import AccessRules, AllowedBy
from keelson_mcp.guardian.plan import Plan
from keelson_mcp.guardian.tmpdirs import SHARED_FOLDERS
from keelson_mcp.system.fds import closing

_PLAIN_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_GITS_TEST = re.compile(r"t(?!esting)[A-Za-z0-9]{6}")


class FileCalls:
    def __init__(self, rules: AccessRules, plan: Plan, abi: int) -> None:
        self._rules, self._substitutes = rules, plan.substitutes
        self._kernel_moves, self._kernel_truncates = abi >= MOVE_ABI, abi >= TRUNCATE_ABI
        self.guarded = GuardedWrites(rules, plan.guard_setup.git if plan.guard_setup else None)

    def is_allowed_open(self, request: object) -> bool:
        """Whether it opens an existing file that Landlock allows, as nearly every trapped call does."""
        if not (isinstance(request, Open) and request.target.exists):
            return False
        path = request.target.path
        return self._rules.use(path, write=_writes(request.flags)) is AllowedBy.KERNEL

    def answer(self, request: FileRequest, thread: int) -> Answer | Denial:
        """Raises `OSError` for the child to get."""
        match request:
            case Open():
                return self._open(request, thread)
            case Truncate():
                return self._truncate(request)
            case Make():
                return self._make(request, thread)
            case Remove():
                return self._remove(request)
            case Move():
                return self._move(request)
            case Execute(PathTarget(path)):
                if self._rules.use(path, write=False) is AllowedBy.KERNEL or not os.path.isfile(path):
                    return None
                return self._needs_landlock("run", path)

    def emulate_open(self, request: Open, thread: int) -> Answer | Denial:
        """Perform an open that `answer` would continue, when continuing is not safe. None denies it."""
        (path, exists), flags, write = request.target, request.flags, _writes(request.flags)
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            return errno.EOPNOTSUPP
        if exists and flags & os.O_CREAT and flags & os.O_EXCL:
            return errno.EEXIST
        if os.path.islink(path):
            return errno.ELOOP
        by = self._rules.use(path, write=write) if exists else self._rules.change(request.target)
        if self._rules.is_others_process(path):
            return None
        if by is not AllowedBy.KERNEL:
            if write or not self._rules.lists(path):
                return None
            fd = open_real(path, os.O_RDONLY | os.O_DIRECTORY)
        elif not exists:
            return self._create(request, thread, by)
        elif path in _PLAIN_DEVICES:
            fd = open_real(path, flags & ~os.O_CREAT)
        else:
            return self._open_existing(path, flags & ~os.O_CREAT, write)
        return Descriptor.opened(fd, flags)

    def _needs_landlock(self, action: Literal["run", "read", "write", "create"], path: str) -> Denial | None:
        """Deny what the listener cannot perform. No grant helps with a temporary name in a shared folder."""
        denial = self._rules.denial(action, path)
        if denial and (self._rules.temporary.holds(path) or self._rules.temporary.may_take(path)):
            return Denial("other", f"{denial.what}, which it can do only in its TMPDIR")
        return denial

    def _open(self, request: Open, thread: int) -> Answer | Denial:
        (path, exists), flags, write = request.target, request.flags, _writes(request.flags)
        if flags & os.O_PATH or (exists and flags & os.O_CREAT and flags & os.O_EXCL):
            return None
        by = self._rules.use(path, write=write) if exists else self._rules.change(request.target)
        if by is AllowedBy.KERNEL:
            return None
        if flags & os.O_TMPFILE == os.O_TMPFILE and (by or path in SHARED_FOLDERS):
            return errno.EOPNOTSUPP  # As on many file systems, so programs fall back on a named file.
        if not (by or write) and path in self._substitutes:
            fd = open_real(self._substitutes[path], os.O_RDONLY | os.O_NONBLOCK)
            return Descriptor.opened(fd, flags)
        if not by:
            return self._refuse(request)
        if request.restricted:
            return errno.ENOSYS  # Callers fall back on `openat`.
        if (write or not exists) and (kind := self._rules.guard.kind(path)) and not os.path.isdir(path):
            is_new = not exists or (kind in ("pointer", "steps") and flags & os.O_TRUNC)
            is_whole = kind != "closed" and is_new and flags & os.O_ACCMODE == os.O_WRONLY
            pipe = self.guarded.begin(path, 0o666 & ~umask_of(thread)) if is_whole else None
            return self._refuse(request) if pipe is None else Descriptor.opened(pipe, flags)
        if exists:
            return self._open_existing(path, flags & ~os.O_CREAT, write)
        return self._create(request, thread, by)

    def _create(self, request: Open, thread: int, by: AllowedBy) -> Answer | Denial:
        path, flags, write = request.target.path, request.flags, _writes(request.flags)
        mode = request.mode & ~umask_of(thread)
        try:
            fd = open_real(path, flags | os.O_EXCL, mode)
        except FileExistsError:  # Another process created it first, so the rules are checked again.
            if flags & os.O_EXCL:
                raise
            is_allowed = self._rules.use(path, write=write)
            return self._open_existing(path, flags & ~os.O_CREAT, write) if is_allowed else None
        if by is AllowedBy.LISTENER:
            self._rules.made(path, fd)
        _add_mode(fd, mode)
        return Descriptor.opened(fd, flags)

    def _refuse(self, request: Open) -> Denial | None:
        path, exists = request.target
        if not exists:
            return self._rules.denial("create", path)
        if os.path.islink(path) or (request.flags & os.O_DIRECTORY and not os.path.isdir(path)):
            return None
        if not os.path.isdir(path):
            return self._rules.denial("write" if _writes(request.flags) else "read", path)
        if request.flags & os.O_TMPFILE == os.O_TMPFILE:
            return self._rules.denial("write", path)
        return None if _writes(request.flags) or self._rules.lists(path) else self._rules.denial("list", path)

    def _open_existing(self, path: str, flags: int, write: bool) -> Answer | Denial:
        """Pin the file and check the rules again, as a name in /tmp or /proc can change owner."""
        with closing(open_real(path, os.O_PATH)) as pinned:
            kind = stat.S_IFMT(os.fstat(pinned).st_mode)
            # Opening a device, or a pipe to read, may wait for ever.
            if kind not in (stat.S_IFREG, stat.S_IFDIR) and not (kind == stat.S_IFIFO and write):
                return self._needs_landlock("write" if write else "read", path)
            is_allowed = self._rules.use(path, write=write)
            if not (is_allowed and os.path.samestat(os.fstat(pinned), os.lstat(path))):
                return None
            try:
                fd = os.open(f"/proc/self/fd/{pinned}", flags & ~os.O_NOFOLLOW | os.O_NONBLOCK)
            except OSError as error:
                has_no_reader = error.errno == errno.ENXIO and not flags & os.O_NONBLOCK
                raise WouldBlock if has_no_reader else error from None
        if not flags & os.O_NONBLOCK:
            fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_NONBLOCK)
        return Descriptor.opened(fd, flags)

    def _truncate(self, request: Truncate) -> Answer | Denial:
        path = request.target.path
        if not (by := self._rules.use(path, write=True)) or self._rules.guard.kind(path):
            return self._rules.denial("write", path)
        if by is AllowedBy.KERNEL and self._kernel_truncates:
            return None
        if request.length >= 2**63:
            return errno.EINVAL
        with closing(open_real(path, os.O_WRONLY | os.O_NONBLOCK)) as fd:
            os.ftruncate(fd, request.length)
        return 0

    def _make(self, request: Make, thread: int) -> Answer | Denial:
        (path, exists), kind = request.target, stat.S_IFMT(request.mode)
        if exists or (by := self._rules.change(request.target)) is AllowedBy.KERNEL:
            return None
        is_standard = kind == stat.S_IFDIR and self._rules.is_standard_folder(path)
        if not (is_standard or (by and self._may_make(request))):
            return self._rules.denial("mkdir" if kind == stat.S_IFDIR else "create", path)
        if kind == stat.S_IFLNK and self._rules.is_top_of_grant(path):
            return self._needs_landlock("create", path)
        mode = stat.S_IMODE(request.mode) & ~umask_of(thread)
        with folder_of(path) as (folder, name):
            if kind == stat.S_IFLNK:
                os.symlink(request.link, name, dir_fd=folder)
                return 0
            if kind == stat.S_IFDIR:
                self._rules.begin_checkout(path)
                os.mkdir(name, mode, dir_fd=folder)
            elif kind in (stat.S_IFREG, stat.S_IFIFO):
                os.mknod(name, kind | mode, dir_fd=folder)
            else:
                return errno.EPERM
        with contextlib.suppress(OSError), closing(open_real(path, os.O_PATH)) as fd:
            self._rules.made(path, fd)
            _add_mode(fd, mode)
        return 0

    def _may_make(self, request: Make) -> bool:
        guard, path, kind = self._rules.guard, request.target.path, stat.S_IFMT(request.mode)
        if kind == stat.S_IFDIR:
            return guard.kind(path) != "closed"
        if kind == stat.S_IFLNK and guard.is_in_git(path):  # `git init` makes one, to learn whether it can.
            is_gits_test = request.link == "testing" and _GITS_TEST.fullmatch(os.path.basename(path))
            return bool(is_gits_test) and not guard.kind(path)
        return not (guard.kind(path) or (kind == stat.S_IFLNK and guard.holds_guarded(path)))

    def _remove(self, request: Remove) -> Answer | Denial:
        path = request.target.path
        if (by := self._rules.change(request.target)) is AllowedBy.KERNEL:
            return None
        if not (by and self.guarded.may_remove(path)):
            # Programs remove folders upward until one is not empty.
            is_full = request.is_folder and not os.path.islink(path) and os.listdir(path)
            return errno.ENOTEMPTY if is_full else self._rules.denial("remove", path)
        with folder_of(path) as (folder, name):
            (os.rmdir if request.is_folder else os.unlink)(name, dir_fd=folder)
        self._rules.removed(path)
        return 0

    def _move(self, request: Move) -> Answer | Denial:
        rules, source, target, flags = self._rules, request.source.path, request.target.path, request.flags
        if flags is None and request.target.exists:
            return None
        if not (to := rules.change(request.target)):
            return self._rules.denial("create", target)
        away = rules.change(request.source)
        if not away or rules.guard.kind(source) or source.endswith(" (deleted)"):
            # A link that fails is copied instead, as from a package cache.
            is_copied = flags is None and rules.use(source, write=False)
            return errno.EXDEV if is_copied else self._rules.denial("remove", source)
        kernel_can_move = self._kernel_moves or os.path.dirname(source) == os.path.dirname(target)
        if to is away is AllowedBy.KERNEL and kernel_can_move:
            return None
        if flags not in (None, 0, RENAME_NOREPLACE, RENAME_EXCHANGE):
            return errno.EINVAL
        if flags == 0 and not request.target.exists and os.path.dirname(target) in SHARED_FOLDERS:
            flags = RENAME_NOREPLACE  # The name may have been taken since the rules were asked.
        is_temporary = rules.temporary.covers(source)
        with folder_of(source) as old, folder_of(target) as new, pin(old) as pinned:
            kind = stat.S_IFMT(os.fstat(pinned).st_mode)
            is_granted_folder = kind == stat.S_IFDIR and not is_temporary
            if rules.is_top_of_grant(source) and (flags == RENAME_EXCHANGE or is_granted_folder):
                return self._rules.denial("remove", source)
            if outcome := self._move_between(old, new, pinned, request._replace(flags=flags)):
                return outcome
        if flags is not None and source != target:
            rules.removed(source)
            if not is_temporary:
                rules.temporary.keep([target])  # It was the user's, and must not go with the process.
        return 0

    def _move_between(self, old: Name, new: Name, pinned: int, request: Move) -> int | Denial | None:
        """Move `pinned`, the file that was checked, and nothing else. Returns why it was not moved."""
        rules, source, target, flags = self._rules, request.source.path, request.target.path, request.flags
        guard, kind = rules.guard, stat.S_IFMT(os.fstat(pinned).st_mode)
        if guarded := guard.kind(target):
            is_checked = guarded in ("config", "steps") and kind == stat.S_IFREG and flags == 0
            is_done = is_checked and self.guarded.replace(pinned, old, target)
            return None if is_done else Denial("write", target, guarded=True)
        if kind == stat.S_IFDIR and guard.holds_guarded(source):
            return Denial("remove", source, guarded=True)
        is_top = rules.is_top_of_grant(target)
        ways = [(source, target), *([(target, source)] if flags == RENAME_EXCHANGE else [])]
        if not is_top and all(guard.may_move_folder(*way) for way in ways):
            move(old, new, flags)
        elif flags == RENAME_EXCHANGE or (kind == stat.S_IFDIR and not guard.may_move_folder(source, target)):
            return errno.EXDEV  # Programs then copy it, as between disks, and each file meets the guard.
        elif kind in (stat.S_IFREG, stat.S_IFDIR) or not (
            is_top or guard.holds_guarded(target) or guard.is_in_git(target)
        ):
            move_pinned(pinned, old, new, flags)
            if is_top:
                rules.made(target, pinned)
        else:
            return self._needs_landlock("create", target) or errno.EACCES
        return None


def umask_of(thread: int) -> int:
    return int(status_of(thread, "Umask"), 8)


def _add_mode(fd: int, mode: int) -> None:
    """Restore the mode bits that the host's umask removed, since only the child's umask should apply."""
    if mode & ~(found := stat.S_IMODE(os.fstat(fd).st_mode)):
        with contextlib.suppress(OSError):
            os.chmod(f"/proc/self/fd/{fd}", found | mode)


def _writes(flags: int) -> bool:
    return bool(flags & (os.O_ACCMODE | os.O_TRUNC))
