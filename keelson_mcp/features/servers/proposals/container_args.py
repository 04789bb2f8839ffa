"""Reads the arguments of `docker run` or `podman run` as the engine does. `containers` checks them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

ENGINES = ("docker", "podman", "nerdctl")

_GLOBAL_SWITCHES = "debug tls tlsverify remote"
_GLOBAL_VALUED = "config context host log-level tlscacert tlscert tlskey connection url identity namespace"
_GLOBAL_LETTERS = {"D": "debug", "r": "remote", "c": "context", "H": "host", "l": "log-level"}
_SWITCHES = """
    detach interactive tty rm rmi init quiet publish-all read-only read-only-tmpfs sig-proxy no-healthcheck
    oom-kill-disable disable-content-trust replace no-hosts http-proxy tls-verify env-host unsetenv-all
    privileged use-api-socket rootfs
"""
_VALUED = """
    add-host annotation arch attach authfile blkio-weight cap-add cap-drop cgroupns cgroups cidfile cpu-period
    cpu-quota cpu-shares cpus cpuset-cpus cpuset-mems detach-keys device device-cgroup-rule dns dns-option
    dns-search domainname entrypoint env env-file expose gidmap gpus group-add health-cmd health-interval
    health-retries health-start-interval health-start-period health-timeout hostname ip ip6 ipc label
    label-file link log-driver log-opt mac-address memory memory-reservation memory-swap memory-swappiness
    mount name net net-alias network network-alias oom-score-adj os pid pids-limit platform pod publish pull
    restart secret security-opt shm-size stop-signal stop-timeout storage-opt sysctl timeout tmpfs tz uidmap
    ulimit umask unsetenv user userns uts volume volume-driver volumes-from workdir
"""
_LETTERS = {
    "d": "detach",
    "i": "interactive",
    "t": "tty",
    "q": "quiet",
    "P": "publish-all",
    "a": "attach",
    "c": "cpu-shares",
    "e": "env",
    "h": "hostname",
    "l": "label",
    "m": "memory",
    "p": "publish",
    "u": "user",
    "v": "volume",
    "w": "workdir",
}


class Unreadable(Exception):
    """The command is not `run`, or has an unknown flag, which may or may not take the next word."""


@dataclass(frozen=True, slots=True)
class Flag:
    name: str
    """Its long name, without dashes."""
    value: str
    at: int
    """The index of the argument that ends with the value."""


@dataclass(frozen=True, slots=True)
class ContainerRun:
    flags: list[Flag]
    """The engine's and those of `run`. What follows the image is the server's own."""
    image: str

    def values(self, name: str) -> list[str]:
        return [flag.value for flag in self.flags if flag.name == name]


def is_engine(command: str) -> bool:
    return os.path.basename(command) in ENGINES


def read_run(args: Sequence[str]) -> ContainerRun:
    before, at = _flags(args, 0, _GLOBAL_SWITCHES, _GLOBAL_VALUED, _GLOBAL_LETTERS)
    at += args[at : at + 1] == ["container"]
    if args[at : at + 1] != ["run"]:
        raise Unreadable("only `run` shows what a container can reach")
    flags, at = _flags(args, at + 1, _SWITCHES, _VALUED, _LETTERS)
    if at >= len(args):
        raise Unreadable("it names no image")
    return ContainerRun(before + flags, args[at])


def _flags(
    args: Sequence[str], at: int, switches: str, valued: str, letters: dict[str, str]
) -> tuple[list[Flag], int]:
    """The flags from `at` on, and the index of the first word that is not a flag."""
    flags: list[Flag] = []
    while at < len(args) and (word := args[at]).startswith("-"):
        if word == "--":
            return flags, at + 1
        is_long, rest = word.startswith("--"), word[1:]
        while rest:  # Letters may be joined, as in `-itv/a:/b`.
            spelled = word.partition("=")[0] if is_long else f"-{rest[0]}"
            name, rest = spelled[2:] if is_long else letters.get(rest[0], ""), rest[len(spelled) - 1 :]
            if name in switches.split():
                value, rest = (rest[1:], "") if rest.startswith("=") else ("true", rest)
            elif name not in valued.split():
                raise Unreadable(f"keelson-mcp does not know what {spelled} does")
            elif rest:
                value, rest = rest.removeprefix("="), ""
            else:
                at += 1
                value = args[at] if at < len(args) else ""
            flags.append(Flag(name, value, at))
        at += 1
    return flags, at
