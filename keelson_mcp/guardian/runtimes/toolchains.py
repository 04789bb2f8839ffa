"""Makes the programs on a PATH runnable, so that a name finds the same program in the sandbox as outside.

No program is asked, since that would slow every start. Version managers are made readable instead, and
their shims choose a version inside the sandbox.
"""

import configparser
import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

from keelson_mcp.guardian.environment import without_login
from keelson_mcp.guardian.launch import Launch
from keelson_mcp.guardian.runtimes.inferred_grants import InferredGrants
from keelson_mcp.guardian.runtimes.installations import Installations, is_system
from keelson_mcp.system.file_reads import entries, head, is_program

_CHOICES = """
    PYENV_VERSION RBENV_VERSION NODENV_VERSION GOENV_VERSION JENV_VERSION RUSTUP_TOOLCHAIN
    JAVA_HOME DOTNET_ROOT DOTNET_ROOT_X64 DOTNET_ROOT_ARM64 DOTNET_ROLL_FORWARD
    GOROOT GOTOOLCHAIN GOPRIVATE GONOPROXY GONOSUMDB GOSUMDB GOPROXY
"""
_SHELL_CHOICES = ("VIRTUAL_ENV", "CONDA_PREFIX")
_DOTNET_ROOTS = ("DOTNET_ROOT", "DOTNET_ROOT_X64", "DOTNET_ROOT_ARM64")
_HOMES = {"JAVA_HOME": "bin", "GOROOT": "bin", **dict.fromkeys(_DOTNET_ROOTS, "")}
_VERSION_FILES = """
    .python-version .node-version .ruby-version .go-version .java-version .nvmrc .tool-versions
    rust-toolchain rust-toolchain.toml
"""
# WSL adds Windows' own PATH, whose thousands of files all count as executable and are slow to read.
_WINDOWS = re.compile(r"/mnt/[a-z]/")
_CREDENTIAL = re.compile(
    r"token|secret|passw|pass=|pwd=|api.?key|_key\b|credential|bearer|authorization|private key"
    r"|://[^/\s]+:[^/\s]+@|(?<![\w/.@-])(?=[\w-]*\d)[\w-]{32}",
    re.IGNORECASE,
)
_MAX_SCRIPT = 1 << 16


class Toolchains:
    def __init__(self, inferred: InferredGrants, installations: Installations, launch: Launch) -> None:
        self._inferred, self._installations, self._launch = inferred, installations, launch
        self._seen: set[str] = set()

    def choices(self, cwd: Path) -> None:
        """Pass on the variables and files with which the user has chosen versions."""
        caller = self._launch.caller_env
        names = [*_CHOICES.split(), *(_SHELL_CHOICES if self._launch.toolchains else ())]
        names += [name for name in caller if re.fullmatch(r"(ASDF|MISE)_\w+_VERSION", name)]
        self._inferred.env |= {name: without_login(caller[name]) for name in names if name in caller}
        for folder in (cwd, *cwd.parents, self._launch.user_home):
            present = [name for name in _VERSION_FILES.split() if os.path.isfile(f"{folder}/{name}")]
            self._inferred.add_parts(folder, *present)
        if self._launch.toolchains:
            self._pip_settings()

    def homes(self, env: Mapping[str, str]) -> None:
        """Grant the runtimes that launchers find by a variable, and not on the PATH."""
        folders = [f"{env[name]}/{part}" for name, part in _HOMES.items() if name in env]
        for folder in filter(os.path.isabs, folders):
            self._installations.around(Path(os.path.realpath(folder)), tainted=True)

    def search(self, folders: Iterable[str]) -> None:
        for folder in folders:
            if folder not in self._seen and os.path.isabs(folder) and not _WINDOWS.match(folder):
                self._seen.add(folder)
                if os.path.isdir(folder):
                    self._folder(Path(folder))

    def _folder(self, folder: Path) -> None:
        inferred, real = self._inferred, Path(os.path.realpath(folder))
        if inferred.is_tainted(folder):
            self._installations.venv(folder.parent, tainted=True)
            return
        if str(real) in ("/usr/bin", "/usr/sbin", "/bin", "/sbin"):
            return
        installed, listing = self._installations.around(real), entries(real)
        for entry in listing:
            if entry.is_symlink():
                self._link(entry.path, real.parent if installed else None)
        if installed:
            return
        self._unknown_prefix(real)
        files = [entry.path for entry in listing if not entry.is_symlink()]
        programs = [path for path in files if is_program(path) and self._may_read(path)]
        if not inferred.is_shared(real):
            if self._launch.toolchains or (real.name == "bin" and programs == files):
                inferred.add(real)
            elif not any(entry.is_dir(follow_symlinks=False) for entry in listing):
                inferred.add(real, "list")  # uv, for one, finds Pythons by listing.
        for path in programs:
            inferred.add(path)
            self._interpreter(path)

    def _link(self, link: str, installation: Path | None) -> None:
        target = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
        if installation and target.startswith(f"{installation}/"):
            return
        if is_program(link) and not self._inferred.is_tainted(Path(link)):
            program = Path(os.path.realpath(link))
            if self._installations.around(program.parent) or self._may_read(str(program)):
                self._inferred.add(program)
                self._unknown_prefix(program.parent)

    def _unknown_prefix(self, folder: Path) -> None:
        """A shell gets the `lib` and `share` beside any `bin`. A server must not: they may be a project's."""
        usual = folder.name in ("bin", "sbin") and not is_system(folder)
        if self._launch.toolchains and usual and not self._inferred.is_shared(folder.parent):
            self._installations.prefix(folder.parent)

    def _interpreter(self, script: str) -> None:
        """A command that pip installed names its Python, which may be on no PATH."""
        if found := re.match(r"#!(/\S+/python[\d.]*)\s", head(script, 256)):
            python = Path(found[1])
            if not self._inferred.is_tainted(python):
                self._installations.around(Path(os.path.realpath(python.parent)))
                self._installations.user_packages(Path(os.path.realpath(python)).name)

    def _may_read(self, program: str) -> bool:
        """Running a script means reading it, and people keep tokens in the scripts that start servers."""
        if self._launch.toolchains:
            return True
        try:
            status = os.stat(program)
        except OSError:
            return False
        return _is_plain_program(program, status.st_ino, status.st_ctime_ns)

    def _pip_settings(self) -> None:
        """As for npm and uv: the files may hold logins, so only their addresses are passed."""
        files = configparser.RawConfigParser(strict=False)
        with contextlib.suppress(configparser.Error, UnicodeError):  # pip itself explains those.
            home, config = self._launch.user_home, self._launch.user_config
            files.read(["/etc/pip.conf", home / ".pip/pip.conf", config / "pip/pip.conf"])
        for key in ("index-url", "extra-index-url", "find-links", "cert"):
            name = f"PIP_{key.upper().replace('-', '_')}"
            written = files.get("install", key, fallback=files.get("global", key, fallback=""))
            if addresses := self._launch.caller_env.get(name, written).split():
                self._inferred.env[name] = without_login(" ".join(addresses))
            for address in addresses:
                if (path := address.removeprefix("file://")).startswith("/"):
                    mirror = Path(path).parent  # Its files lie beside its index.
                    whole = Path(path).name == "simple" and not self._inferred.is_shared(mirror)
                    self._inferred.add(mirror if whole else path)


@lru_cache(maxsize=4096)
def _is_plain_program(path: str, *_version: int) -> bool:
    text = head(path, _MAX_SCRIPT)
    if text.startswith("\x7fELF"):
        return True
    return text.startswith("#!") and len(os.fsencode(text)) < _MAX_SCRIPT and not _CREDENTIAL.search(text)
