"""Changes a file's mode, owner, times or extended attributes for a child, if it may write that file.

Landlock does not check these calls, so none is ever continued in the kernel.
"""

import os
import stat

from keelson_mcp.guardian.denials.log import Denial
from keelson_mcp.guardian.linux.descriptors import open_real
from keelson_mcp.guardian.linux.seccomp import Answer, checked, libc
from keelson_mcp.guardian.linux.syscalls import HERE, ChangeMetadata
from keelson_mcp.guardian.listener.rules import AccessRules
from keelson_mcp.system.fds import closing

_READ_AND_SEARCH = os.R_OK | os.X_OK
_ACL_OWNER_RIGHTS = 6
"""The offset of the owner's permissions in an access control list, which also sets the file's mode."""


def change(request: ChangeMetadata, thread: int, rules: AccessRules) -> Answer | Denial:
    """Perform the change or deny it. An `OSError` becomes the child's errno."""
    if isinstance(request.target, int):
        pinned = os.open(f"/proc/{thread}/fd/{request.target}", os.O_PATH)
    else:
        pinned = open_real(request.target.path, os.O_PATH | os.O_NOFOLLOW)
    with closing(pinned):
        found, path = os.fstat(pinned), os.readlink(itself := f"/proc/self/fd/{pinned}")
        has_name = path.startswith("/") and found.st_nlink
        # `git init` flips this bit of its config, to learn whether the file system keeps it.
        is_gits_test = request.what == "mode" and rules.guard.kind(path) == "config"
        is_gits_test = is_gits_test and (int(request.values[0] or 0) ^ found.st_mode) & 0o7777 == stat.S_IXUSR
        if has_name and not (is_gits_test or rules.may_change_metadata(path)):
            return rules.denial("change", path)
        # The guard is set up from git's config. The next process would have less of it, were that unreadable.
        if stat.S_ISDIR(found.st_mode) and _locks_out_owner(request) and rules.guard.holds_guarded(path):
            return Denial("change", path, guarded=True)
        match request.what, request.values:
            case "mode", (int(mode),):
                os.chmod(itself, mode & 0o7777)
            case "owner", (int(user), int(group)):
                os.chown(itself, user, group)
            case "times", (times,):
                checked(libc.utimensat(HERE, itself.encode(), times, 0))
            case "attribute", (str(name), bytes(value), int(flags)):
                os.setxattr(itself, name, value, flags)
            case "attribute", (str(name),):
                os.removexattr(itself, name)
    return 0


def _locks_out_owner(request: ChangeMetadata) -> bool:
    """Whether the owner of a folder could no longer list or enter it."""
    match request.what, request.values:
        case "mode", (int(mode),):
            return mode >> 6 & _READ_AND_SEARCH != _READ_AND_SEARCH
        case "attribute", ("system.posix_acl_access", bytes(acl), _) if len(acl) > _ACL_OWNER_RIGHTS:
            return acl[_ACL_OWNER_RIGHTS] & _READ_AND_SEARCH != _READ_AND_SEARCH
    return False
