"""Whether the container of a `docker run` or `podman run` entry confines its server.

The engine's own client cannot run in a sandbox, so such an entry has `sandbox = false`. The verdict is
never stored: it follows from the entry and the caller, so an edit that opens the host changes it.
"""

import contextlib
import csv
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.features.servers.proposals.container_args import (
    ContainerRun,
    Flag,
    Unreadable,
    is_engine,
    read_run,
)
from keelson_mcp.features.servers.proposals.entry_builder import PROJECT, UNKNOWN, EntryBuilder
from keelson_mcp.guardian.launch import holds_user_home, user_homes
from keelson_mcp.guardian.profile import within
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.servers import ServerEntry

_OFF = "0|f|false"
_HARMLESS_VALUES = {
    "privileged": _OFF,
    "use-api-socket": _OFF,
    "rootfs": _OFF,
    "pid": "|private",
    "ipc": "|none|private|shareable",
    # Docker's defaults, and two that affect only scheduling and paging.
    "cap-add": "(cap_)?(audit_write|chown|dac_override|fowner|fsetid|kill|mknod|net_bind_service|net_raw"
    "|setfcap|setgid|setpcap|setuid|sys_chroot|ipc_lock|sys_nice)",
    "security-opt": "no-new-privileges([:=].*)?",
    "device": r"(nvidia|amd)\.com/gpu=\w+",
    "device-cgroup-rule": "",
    "volumes-from": "",
    "volume-driver": "local",
    "pod": "",
}
"""The flags that open the host, unless their value matches."""
_CONTROLS = "/run /var/run /proc /sys /dev /var/lib/docker /var/lib/containers /var/lib/containerd"
_USER_CONTROLS = """
    .docker/run .docker/desktop .colima .lima .rd .orbstack .gnupg .local/share/containers .local/share/docker
"""
_NO_CONTROLS = ("/run/media", "/dev/null", "/dev/shm")
_SYSTEM = "/etc /usr /bin /sbin /lib /lib64 /boot /var/spool"
_LOADS_CODE = re.compile(r"LD_\w+|DYLD_\w+|BASH_ENV")
_FINDS_CODE = re.compile(r"PATH|HOME|XDG_CONFIG_HOME|DOCKER_CONFIG|CONTAINERS_\w+")


@dataclass
class Container:
    openings: list[str] = field(default_factory=list)
    """Each reason why it is not known to confine the server. With none, it does."""
    project_openings: list[str] = field(default_factory=list)
    """The reasons that apply only to this caller, whose folder is mounted."""
    mounts: list[str] = field(default_factory=list)
    credentials: list[str] = field(default_factory=list)
    """The credential files and folders that are mounted read-only."""
    variables: list[str] = field(default_factory=list)
    """What `-e NAME` takes from the environment of the engine's client."""


def describe(entry: ServerEntry, id: str, caller: Caller, home: Home) -> Json | None:
    """For `status` and `doctor`. None unless the entry runs an engine, with no sandbox."""
    if entry.sandbox or not is_engine(entry.command or ""):
        return None
    found = examine(EntryBuilder.for_caller(entry, id, caller, home))
    openings = found.openings + found.project_openings
    return {"confined": not openings, "openings": openings, "credentials": found.credentials}


def examine(builder: EntryBuilder) -> Container:
    templates = builder.entry.get("args", [])
    try:
        run = read_run([builder.partial_text(word) for word in templates])
    except Unreadable as why:
        return Container([str(why).replace(UNKNOWN, "…")])
    found = Container([*_client_openings(builder, run)], variables=[*dict.fromkeys(_variables(builder, run))])
    if run.image.startswith(UNKNOWN):
        found.openings.append("a secret or an unset variable stands where a flag could")
    for flag in run.flags:
        if not re.fullmatch(_HARMLESS_VALUES.get(flag.name, ".*"), flag.value, re.IGNORECASE | re.DOTALL):
            value = "" if flag.value == "true" else f"={flag.value.replace(UNKNOWN, '…')}"
            found.openings.append(f"it has --{flag.name}{value}")
        for source, read_only in _sources(flag):
            if UNKNOWN in source:
                found.openings.append("it mounts a path that takes a secret or an unset variable")
                continue
            path = builder.path(source)
            found.mounts.append(f"{path}{' (read-only)' * read_only}")
            if what := _exposed(builder, path, read_only):
                follows = PROJECT in templates[flag.at] or (source[0] == "." and "cwd" not in builder.entry)
                is_callers = follows and path == builder.checkout
                (found.project_openings if is_callers else found.openings).append(f"it mounts {path}, {what}")
            elif builder.is_credential(path):
                found.credentials.append(str(path))
    return found


def _sources(flag: Flag) -> Iterator[tuple[str, bool]]:
    """The host's paths that a flag mounts, and whether read-only. A named volume is the engine's own."""
    if flag.name == "volume":
        source, *rest = flag.value.split(":")
        if UNKNOWN in source or (rest and re.match(r"[.~]|.*/", source)):
            yield source, len(rest) > 1 and "ro" in rest[-1].split(",")
    elif flag.name == "mount":
        try:
            fields = [text.partition("=") for text in next(csv.reader([flag.value], strict=True), [])]
        except csv.Error:
            fields = [(UNKNOWN, "", "")]
        keys = {key.strip().lower(): value if equals else "true" for key, equals, value in fields}
        read_only = keys.get("readonly", keys.get("ro", "")).lower() in ("true", "1")
        kind = keys.get("type", "volume").lower()
        for key, _, value in fields:
            if UNKNOWN in key or UNKNOWN in kind:
                yield UNKNOWN, False
            elif key.strip().lower() in ("source", "src") and kind not in ("volume", "image"):
                yield re.sub(r"[^/]*[*?[].*", "", value) or "." if kind == "glob" else value or ".", read_only
            elif key.strip().lower() == "volume-opt" and value.startswith("device="):
                yield value.removeprefix("device=") or ".", read_only


def _exposed(builder: EntryBuilder, path: Path, read_only: bool) -> str:
    """What a mount of this path exposes, if it is more than an ordinary folder's files."""
    real = os.path.realpath(path)
    if within(real, os.path.realpath(builder.private_home)):
        return ""
    if holds_user_home(Path(real), builder.env):
        return "which holds your home"
    # A socket takes connections through a read-only mount too.
    if real.endswith(".sock") or (os.path.exists(real) and Path(real).is_socket()):
        return "which is a socket"
    for place in () if any(within(real, each) for each in _NO_CONTROLS) else _controls(builder):
        if within(real, place) or within(place, real):
            return "which holds the sockets or the state of the system or of an engine"
    if builder.is_credential(path):
        return "" if read_only else "whose credentials it could change (`:ro` prevents that)"
    if protected := builder.forbidden(path, "read" if read_only else "write"):
        return f"which exposes {protected.what}"
    if not read_only and any(within(real, folder) for folder in _SYSTEM.split()):
        return "whose system files it could change (`:ro` prevents that)"
    return ""


def _controls(builder: EntryBuilder) -> list[str]:
    places = [f"{user}/{name}" for user in user_homes(builder.env) for name in _USER_CONTROLS.split()]
    for name in ("DOCKER_HOST", "CONTAINER_HOST", "XDG_RUNTIME_DIR"):
        named = (builder.env.get(name, ""), builder.partial_text(builder.entry.get("env", {}).get(name, "")))
        places += [value.removeprefix("unix://") for value in named if UNKNOWN not in value]
    return [os.path.realpath(place) for place in (*_CONTROLS.split(), *places) if os.path.isabs(place)]


def _client_openings(builder: EntryBuilder, run: ContainerRun) -> Iterator[str]:
    """The engine's client runs unconfined, so a repository must not choose its code."""
    command = builder.partial_text(builder.entry["command"])
    named = [("its command", command)] * ("/" in command) + [("--config", v) for v in run.values("config")]
    for name, value in builder.entry.get("env", {}).items():
        if _LOADS_CODE.fullmatch(name):
            yield f"{name} loads code into the engine's client"
        elif _FINDS_CODE.fullmatch(name):
            named += [(name, part) for part in builder.partial_text(value).split(":")]
    for what, text in () if holds_user_home(builder.checkout, builder.env) else named:
        path = builder.path(text.replace(UNKNOWN, ""))
        if any(within(each, str(builder.checkout)) for each in (str(path), os.path.realpath(path))):
            yield f"{what} leads into the project, whose code would run outside the container"


def _variables(builder: EntryBuilder, run: ContainerRun) -> Iterator[str]:
    settings = run.values("env")
    for name in run.values("env-file"):
        with contextlib.suppress(OSError, ValueError):
            if (file := builder.path(name)).is_file():
                settings += map(str.strip, file.read_text(encoding="utf-8-sig").splitlines())
    for setting in settings:
        if re.fullmatch(r"[A-Za-z_]\w*", setting, re.ASCII):
            yield setting
        elif re.fullmatch(r"\w+\*", setting):  # Podman's form for all that start so.
            yield from sorted(name for name in builder.env if re.fullmatch(rf"{setting[:-1]}\w*", name))
