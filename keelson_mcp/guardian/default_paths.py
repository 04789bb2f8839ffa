"""The paths that every child may read, the paths that no grant may expose, and link resolution."""

import errno
import os
import re
from functools import cache
from pathlib import Path

from keelson_mcp.guardian.launch import Launch, user_homes
from keelson_mcp.guardian.profile import Grant, Protected
from keelson_mcp.settings.home import Home

_MAX_LINKS = 40
_SYSTEM = """
    /usr /bin /sbin /lib /lib32 /lib64 /nix/store /opt/google/chrome /opt/microsoft/msedge
    /dev/urandom /dev/random /dev/zero /proc/cpuinfo /proc/meminfo /proc/stat
    /sys/devices/system /sys/fs/cgroup /sys/kernel/mm /var/cache/fontconfig
    /etc/ld.so.cache /etc/localtime /etc/timezone /etc/passwd /etc/group /etc/nsswitch.conf /etc/hosts
    /etc/host.conf /etc/resolv.conf /etc/gai.conf /etc/services /etc/protocols /etc/os-release
    /etc/debian_version /etc/mime.types /etc/gitconfig /etc/gitattributes /etc/fonts
    /etc/ssl/certs /etc/ssl/openssl.cnf /etc/ssl/cert.pem /etc/pki/tls/certs /etc/pki/tls/openssl.cnf
    /etc/pki/ca-trust /etc/ca-certificates /etc/crypto-policies /etc/hostname /etc/lsb-release
    /etc/magic /etc/profile /etc/bash.bashrc /etc/inputrc /etc/shells /etc/terminfo /etc/locale.alias
    /etc/ld.so.conf /etc/ld.so.conf.d /etc/papersize /etc/perl /etc/opt/chrome /etc/opt/edge
    /opt/pyca/cryptography/openssl /etc/gnutls /etc/gcrypt /etc/pkcs11 /etc/selinux/config /etc/login.defs
    /etc/locale.conf /etc/default/locale /etc/networks /etc/netconfig /etc/mailcap /etc/matplotlibrc /etc/zsh
    /etc/xml /etc/sgml /etc/texmf /var/lib/texmf /etc/ghostscript /etc/libreoffice /etc/odbcinst.ini
"""
_VERSIONED = ("java*", "python3*", "chromium*", "ImageMagick*")
_KERNEL_FACTS = re.compile(
    r"/proc(/(version|uptime|loadavg|filesystems|vmstat|swaps|cgroups|diskstats|pressure/.*"
    r"|sys/(vm|fs|net/core|net/ipv[46]|user|crypto)/.*"
    r"|sys/kernel/(os(release|type)|version|hostname|\w+[_-]max|random/.*|cap_last_cap|overflow.id|yama/.*)))?"
)
# A rule applies to an inode, and these resolvers replace resolv.conf when the network changes.
_RESOLVERS = "/run/systemd/resolve /run/resolvconf"
_SERVICE_CREDENTIALS = """
    .aws .azure .kube .docker .netrc .git-credentials .npmrc .pypirc .pgpass .vault-token
    .cargo/credentials.toml .terraform.d .local/share/uv/credentials
"""
_CONFIG_SERVICE_CREDENTIALS = "gh glab-cli gcloud rclone git/credentials"
_PERSONAL_CREDENTIALS = ".ssh .gnupg .password-store .local/share/keyrings .local/share/kwalletd .mozilla"
_CONFIG_PERSONAL_CREDENTIALS = "op google-chrome chromium BraveSoftware"
_SYSTEM_CREDENTIALS = "/etc/shadow /etc/ssh /etc/ssl/private"
_AGENT_CREDENTIALS = ".local/share/opencode/auth.json .claude.json"
_CONFIG_AGENT_CREDENTIALS = "github-copilot Claude Code/User Cursor/User opencode"
_AGENTS = ".claude .codex .copilot .cursor .gemini .codeium"
_AGENT_VARIABLES = ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "COPILOT_HOME")
_AGENT_CODE = ("plugins", "extensions", "skills")
_STARTUP = ".bashrc .bash_profile .profile .zshrc .zshenv .zprofile .gitconfig .local/bin"
_CONFIG_STARTUP = "autostart systemd environment.d fish git"


def follow(path: str | Path, *, may_be_missing: bool = False) -> tuple[str, tuple[str, ...]]:
    """The real path, and each link on the way to it. Raises `OSError` if nothing is there."""
    real, links = "/", list[str]()
    pending = os.fspath(path).split("/")[::-1]
    while pending:
        step = os.path.normpath(os.path.join(real, pending.pop()))
        try:
            target = os.readlink(step)
        except OSError as error:
            if error.errno != errno.EINVAL and not (may_be_missing and error.errno == errno.ENOENT):
                raise
            real = step
            continue
        links.append(step)
        if len(links) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), os.fspath(path))
        if os.path.isabs(target):
            real = "/"
        pending += target.split("/")[::-1]
    return real, tuple(links)


@cache
def system_grants() -> tuple[Grant, ...]:
    versioned = [str(path) for pattern in _VERSIONED for path in Path("/etc").glob(pattern)]
    names = [*_SYSTEM.split(), *_RESOLVERS.split(), *versioned]
    readable = [Grant(name, os.path.realpath(name), "read", "system") for name in names]
    return (*readable, Grant("/dev/null", "/dev/null", "write", "system"))


STANDARD_FOLDERS = (".config", ".cache", ".local", ".local/share", ".local/state")
"""Folders of the user's home that hold a subfolder for each program. Any child may create them."""


def is_kernel_fact(path: str) -> bool:
    """The listener allows these. A Landlock rule on one would lapse once it left the kernel's cache."""
    return _KERNEL_FACTS.fullmatch(path) is not None


def protected_places(launch: Launch, home: Home) -> list[Protected]:
    """The paths that no grant may expose. Missing ones count too, as a later login may create them."""
    users = user_homes(launch.caller_env)
    configs = dict.fromkeys([str(launch.user_config), *(f"{user}/.config" for user in users)])

    def among(in_home: str, in_config: str = "") -> list[str]:
        named = [f"{user}/{name}" for user in users for name in in_home.split()]
        return named + [f"{config}/{name}" for config in configs for name in in_config.split()]

    places = [Protected(path, "the keelson home", ours=True) for path in _named_and_real(home.root)]
    for path in _named_and_real(*among(_SERVICE_CREDENTIALS, _CONFIG_SERVICE_CREDENTIALS)):
        places.append(Protected(path, "credentials", credential="service"))
    for path in _named_and_real(*among(_PERSONAL_CREDENTIALS, _CONFIG_PERSONAL_CREDENTIALS)):
        places.append(Protected(path, "credentials", credential="personal"))
    secret = [*_SYSTEM_CREDENTIALS.split(), *among(_AGENT_CREDENTIALS, _CONFIG_AGENT_CREDENTIALS)]
    places += [Protected(path, "credentials") for path in _named_and_real(*secret)]
    agents = [named for name in _AGENT_VARIABLES if os.path.isabs(named := launch.caller_env.get(name, ""))]
    agents, startup = agents + among(_AGENTS), among(_STARTUP, _CONFIG_STARTUP)
    for path in _named_and_real(*agents):
        # Agents keep checkouts, and the code of their plugins' servers, beside their keys.
        checkouts, code = f"{path}/worktrees", [f"{path}/{name}" for name in _AGENT_CODE]
        places.append(Protected(path, "an agent's config", exempt=(checkouts, *code)))
        places.append(Protected(path, "an agent's config", readable=True, exempt=(checkouts,)))
    what = "files that run outside the sandbox"
    return places + [Protected(path, what, readable=True) for path in _named_and_real(*startup)]


def _named_and_real(*paths: str | Path) -> list[str]:
    """Each path as named and with links resolved, because dotfiles are often links into a repository."""
    both = (spell(path) for path in paths for spell in (os.path.realpath, os.path.normpath))
    return list(dict.fromkeys(both))
