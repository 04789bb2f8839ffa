"""Recognises harmless denials. Runtimes and libraries try these paths, and work the same without them."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

from keelson_mcp.guardian.denials.log import Denial
from keelson_mcp.guardian.plan import Plan
from keelson_mcp.guardian.profile import within
from keelson_mcp.guardian.tmpdirs import SHARED_FOLDERS


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(patterns.split())})(/.*)?", re.DOTALL)


_NEVER_REPORTED = _any_of(
    r"""
    .*/__pycache__  /tmp/hsperfdata_[^/]+  /dev/tty
    /proc/\d+/(task/\d+/)?(oom_\w+|coredump_filter|clear_refs)
    ~/\.config/[\w-]+/Crash\sReports
    (/var)?/run/(nscd|systemd/userdb)  /var/lib/sss/pipes  /var/cache/fontconfig  /usr/share/fonts
    """
)
"""Bytecode, statistics, a terminal that it does not have, and caches that the system can do without."""
_PROBES = _any_of(
    r"""
    /sys  /proc/(?!\d)[^/]+  /proc/1  /dev/(?!shm|pts|ptmx)[^/]+
    (/var)?/run/(dbus|udev|systemd|user/\d+/bus)  /var/lib/dbus  /\.dockerenv
    /etc/(machine-id|profile\.d|pip\.conf|xdg|gtk-[^/]+|vulkan|pulse|alsa|glvnd|drirc|krb5\.conf)
    /etc/[\w-]+[-_](release|version)
    ~/\.(netrc|pip|fonts|fonts\.conf|fontconfig|icons|pki|Xauthority|inputrc|node_repl_history)
    ~/\.config/(pip|fontconfig|gtk-[^/]+|dconf|pulse|user-dirs\.\w+|mimeapps\.list)
    ~/\.local/share/(fonts|icons|mime|pki|applications|vulkan|glib-2\.0)
    """
)
"""Hardware, the desktop, and settings that libraries look for on every start."""
_MANIFESTS = ("package.json", "tsconfig.json", "jsconfig.json")


def classify(plan: Plan, denial: Denial, thread: int) -> Denial | None:
    """The denial, marked if it is a probe. None if it is never worth reporting."""
    path = denial.subject
    if denial.action in ("network", "other"):
        return denial
    in_home = f"~{path[len(plan.user_home) :]}" if within(path, plan.user_home) else path
    if _NEVER_REPORTED.fullmatch(in_home):
        return None
    is_above = denial.action == "list" and (
        path in SHARED_FOLDERS or (within(plan.cwd, path) and path != plan.cwd) or _is_above_code(plan, path)
    )
    is_above |= (denial.action, path) == ("list", plan.cwd) and _runs_system_script(thread)
    is_probe = is_above or _PROBES.fullmatch(in_home) or (denial.action == "read" and path in plan.empty)
    return replace(denial, probe=True) if is_probe else denial


def _runs_system_script(thread: int) -> bool:
    """Such a launcher, as Debian's for Chromium, may expand an unquoted `*` by accident."""
    with contextlib.suppress(OSError):
        shell, script, *_ = [*Path(f"/proc/{thread}/cmdline").read_bytes().split(b"\0"), b""]
        return shell.endswith((b"/sh", b"/bash")) and script.startswith((b"/usr/", b"/opt/"))
    return False


def is_usual_at_start(plan: Plan, denial: Denial) -> bool:
    """Python lists its working folder, and npx reads the manifests there and above, whatever they run."""
    folder, _, name = denial.subject.rpartition("/")
    if denial.action == "read":
        return name in _MANIFESTS and within(plan.cwd, folder)
    return (denial.action, denial.subject) == ("list", plan.cwd)


def _is_above_code(plan: Plan, path: str) -> bool:
    """Bun lists every folder above a script, in search of `node_modules`."""
    if not (profile := plan.profile):
        return False
    folders = [profile.private_home, *(grant.path for grant in profile.grants if grant.access == "list")]
    return any(within(folder, path) for folder in folders)
