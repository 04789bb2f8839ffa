"""Recognises an installation by its layout, wherever it lies, and grants its code but not its config."""

import os
import re
from glob import glob
from pathlib import Path

from keelson_mcp.guardian.launch import Launch
from keelson_mcp.guardian.runtimes.inferred_grants import InferredGrants
from keelson_mcp.system.file_reads import entries, head

# Not the whole prefix: its etc/npmrc, pip.conf or .condarc may hold a token.
_PARTS = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share", "ssl", "pyvenv.cfg")
_JAVA = "conf jmods release jre"
# Maps a pattern that identifies a runtime to the parts that it has besides `_PARTS`.
_RUNTIMES = {
    "lib*/p*3*/os.py": "",
    "lib/node_modules": "",
    "lib/ruby": "",
    "lib/jvm.cfg": _JAVA,
    "jre/lib/*/jvm.cfg": _JAVA,
    "lib/*/jvm.cfg": _JAVA,
    "pkg/tool": "pkg src api VERSION go.env go",
    "conda-meta": "conda-meta/history go etc/fonts etc/conda/activate.d *-conda-linux-gnu",
}
_PROGRAMS = {"lib*/*.so*": "", "libexec": "", "lib/*.jar": "boot"}
_DOTNET = "dotnet host shared sdk sdk-manifests packs library-packs templates metadata"
_HOMEBREW = ("bin", "sbin", "Cellar", "opt", "lib", "share", "etc/openssl@3", "etc/ca-certificates")
_SYSTEM = ("/usr", "/nix/store")
# Maps a version manager to the variable for its folder, and the pattern of its versions there.
_MANAGERS = {
    "pyenv": ("PYENV_ROOT", "versions/*"),
    "rbenv": ("RBENV_ROOT", "versions/*"),
    "nodenv": ("NODENV_ROOT", "versions/*"),
    "goenv": ("GOENV_ROOT", "versions/*"),
    "jenv": ("JENV_ROOT", "versions/*"),
    "asdf": ("ASDF_DATA_DIR", "installs/*/*"),
    "mise": ("MISE_DATA_DIR", "installs/*/*"),
    "volta": ("VOLTA_HOME", "tools/image/*/*"),
    "nvm": ("NVM_DIR", "versions/node/*"),
}
_MANAGER_PARTS = ("bin", "shims", "lib", "libexec", "plugins", "version", "alias", "nvm.sh", "tools/user")


class Installations:
    def __init__(self, inferred: InferredGrants, launch: Launch) -> None:
        self._inferred, self._launch = inferred, launch
        self._home = Path(os.path.realpath(launch.user_home))
        self._known: dict[tuple[Path, bool], bool] = {}
        self._managers: set[Path] = set()

    def around(self, folder: Path, tainted: bool = False) -> bool:
        """Grant the installation that a real folder of programs belongs to, and say if there is one.

        A tainted path gets only a runtime, which is public code, and not a venv or another program.
        """
        if (folder, tainted) not in self._known:
            self._known[folder, tainted] = True
            self._known[folder, tainted] = self._around(folder, tainted)
        return self._known[folder, tainted]

    def _around(self, folder: Path, tainted: bool) -> bool:
        root, inferred = folder.parent, self._inferred
        if is_system(folder):
            return True
        if os.path.isdir(folder / "host/fxr"):
            inferred.add_parts(folder, *_DOTNET.split())
            self._conda_above(folder)
            return True
        if brew := next((p.parent for p in (root / "Cellar", *root.parents) if _is_cellar(p)), None):
            inferred.add_parts(brew, *_HOMEBREW)
            return True
        if not tainted and self._packages(folder):
            return True
        if folder.name not in ("bin", "sbin"):
            return False
        if inferred.is_shared(root):  # As ~/.local is, after `pip install --user` or `npm install --global`.
            for standard in root.glob("lib/python3*/os.py"):
                inferred.add(standard.parent)
            if os.path.isfile(folder / "node"):
                inferred.add_parts(root, "lib/node_modules")
            return False
        if os.path.isfile(root / "pyvenv.cfg"):
            self.venv(root, tainted)
            return not tainted
        if root.name == "jre":
            self.around(root.parent / "bin", tainted)
        marks = _RUNTIMES if tainted else _RUNTIMES | _PROGRAMS
        if found := [parts for mark, parts in marks.items() if glob(mark, root_dir=root)]:
            patterns = " ".join(found).split()
            self.prefix(root, *(part for pattern in patterns for part in glob(pattern, root_dir=root)))
            self._conda_above(root)
        return bool(found)

    def _packages(self, folder: Path) -> bool:
        """Grant the packages behind the commands that a package manager has put in a folder."""
        inferred = self._inferred
        if store := package_store(folder):
            inferred.add(store)
            return True
        if os.path.isdir(folder / ".store"):  # dotnet tool install
            inferred.add_parts(folder, ".store")
        for home in (folder, folder.parent):
            if any(glob(f"global/{version}/node_modules", root_dir=home) for version in ("*", "v*/*")):
                inferred.add_parts(home, "global", ".tools", *glob("store/v*/links", root_dir=home))  # pnpm
        if os.path.isfile(folder / "rustup"):
            rustup = self._launch.caller_env.get("RUSTUP_HOME") or str(self._home / ".rustup")
            inferred.env["RUSTUP_HOME"] = rustup
            inferred.add_parts(Path(rustup), "toolchains", "settings.toml")
        if folder.name == "shims" or os.path.isfile(folder / "volta-shim"):
            return self.manager(folder.parent)
        return False

    def manager(self, root: Path) -> bool:
        """Grant a version manager and its versions, so that a shim can choose among them in the sandbox."""
        name = root.name.lstrip(".")
        if name not in _MANAGERS or self._inferred.is_shared(root):
            return False
        if root not in self._managers:
            self._managers.add(root)
            variable, versions = _MANAGERS[name]
            self._inferred.env[variable] = str(root)
            self._inferred.add(root, "list")
            self._inferred.add_parts(root, *_MANAGER_PARTS, f"{name}.d")
            for version in root.glob(versions):
                if not self._inferred.is_tainted(version):
                    real = version.resolve()
                    if not (self.around(real / "bin") or self.around(real / "go/bin") or self.around(real)):
                        self._inferred.add_parts(
                            real, "bin", *(e.name for e in entries(real) if is_binary(e))
                        )
        return True

    def prefix(self, root: Path, *more: str) -> None:
        parts = (*_PARTS, *more)
        if os.access(root, os.R_OK) and all(entry.name in parts for entry in entries(root)):
            self._inferred.add(root)  # One rule in place of several.
            parts = tuple(entry.name for entry in entries(root) if entry.is_symlink())
        self._inferred.add_parts(root, *parts)

    def venv(self, venv: Path, tainted: bool) -> None:
        if not tainted:
            self.prefix(venv)
        if base := re.search(r"^home\s*=\s*(/.*?)\s*$", head(venv / "pyvenv.cfg"), re.MULTILINE):
            self.interpreter(Path(os.path.realpath(f"{base[1]}/python3")))

    def interpreter(self, program: Path) -> None:
        """Grant the runtime of an interpreter, given a real path that a tainted path led to."""
        self.around(program.parent, tainted=True)
        has_library = any(program.parent.parent.glob("lib*/p*3*/os.py"))
        python = has_library and program.name.startswith(("python", "pypy"))
        if program.parent.name == "bin" and (python or program.name == "node"):
            self._inferred.add(program)

    def user_packages(self, python: str) -> None:
        """Grant what `pip install --user` put in the real home."""
        for packages in self._home.glob(f".local/lib/{python}/site-packages"):
            self._inferred.add(packages)
            self._inferred.env["PYTHONUSERBASE"] = str(self._home / ".local")

    def uv_pythons(self) -> list[Path]:
        """Grant the Pythons that uv has installed, and return their folders, the newest first."""
        named = self._launch.caller_env.get("UV_PYTHON_INSTALL_DIR")
        folder = Path(named or self._home / ".local/share/uv/python")
        pythons = {python.resolve() for python in folder.glob("*/bin/python3")}
        if not self._inferred.is_shared(folder):
            self._inferred.add(folder, "list")
        for python in pythons:
            self.interpreter(python)
        newest = sorted(pythons, key=lambda p: ([-int(n) for n in re.findall(r"\d+", p.name)], p))
        return [python.parent for python in newest]

    def _conda_above(self, root: Path) -> None:
        """conda puts Java, Go and .NET in folders of their own, and their shared libraries in its `lib`."""
        for prefix in root.parents[:2]:
            if os.path.isdir(prefix / "conda-meta") and root.parent.name != "envs":
                self.around(prefix / "bin", tainted=True)


def is_system(path: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in _SYSTEM)


def package_store(path: Path) -> Path | None:
    """The outermost `node_modules` that holds a path, or the store of pnpm's that holds that."""
    for folder in (*reversed(path.parents), path):
        if folder.name in ("node_modules", ".pnpm"):
            return folder
        if folder.name == "links" and folder.parent.parent.name == "store" and "node_modules" in path.parts:
            return folder
    return None


def _is_cellar(path: Path) -> bool:
    return path.name == "Cellar" and os.path.isdir(path)


def is_binary(entry: os.DirEntry[str]) -> bool:
    return entry.is_file(follow_symlinks=False) and head(entry.path, 4) == "\x7fELF"
