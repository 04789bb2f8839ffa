"""Finds the code that a command's arguments name, and grants it without the data or `.env` beside it."""

import os
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path

from keelson_mcp.guardian.runtimes.inferred_grants import InferredGrants
from keelson_mcp.guardian.runtimes.installations import package_store
from keelson_mcp.system.file_reads import entries, head

_JAVASCRIPT = {".js", ".mjs", ".cjs", ".jsx", ".ts", ".mts", ".cts", ".tsx"}
CODE = {".py", ".sh", ".rb", ".pl", ".php", ".jar", ".java", *_JAVASCRIPT}
_CODE_FOLDERS = {"node_modules", "dist", "build", "lib", "src"}
_MANIFESTS = ("package.json", "deno.json", "deno.jsonc")
_JAVASCRIPT_PARTS = (*_MANIFESTS, "node_modules", "tsconfig.json", "jsconfig.json", "deno.lock")
_CLASS_PATH = ("-cp", "-classpath", "--class-path", "-p", "--module-path")
_DOTNET = (".dll", ".so", ".pdb", ".deps.json", ".runtimeconfig.json")
_GO = (".go", ".s", ".c", ".h", "go.mod", "go.sum", "modules.txt")
_MAX_FILES = 500
_MAX_FOLDERS = 2000
_MAX_MANIFEST = 1 << 20


class SourceFiles:
    def __init__(self, inferred: InferredGrants) -> None:
        self._inferred = inferred

    def named(self, program: str, args: Sequence[str], cwd: Path) -> Path | None:
        """Grant what an interpreter is told to run. Returns the script, if there is one."""
        if program == "go":
            self._go(args, cwd)
            return None
        if program == "java":
            self._java(args, cwd)
        if program == "deno":
            self._deno(args, cwd)
        paths = (cwd / word.removeprefix("file://") for word in args if not word.startswith("-"))
        script = next((path for path in paths if _is_script(path)), None)
        if script and not self._inferred.is_tainted(script):
            self.script(script.resolve(), listed=program == "bun")
        return script

    def script(self, script: Path, siblings: bool = True, listed: bool = False) -> None:
        """Grant a script, by its real path, and what it imports. With `listed`, its folder can be listed."""
        self._inferred.add(script)
        if store := package_store(script):
            self._inferred.add(store)
        elif script.suffix == ".dll":
            self.dotnet(script.parent)
        elif script.suffix == ".jar":
            self._jar(script)
        elif siblings:
            self._siblings(script.parent, python=script.suffix == ".py")
        if script.suffix in _JAVASCRIPT and not store:
            packages = (p for p in script.parents if any(os.path.isfile(p / name) for name in _MANIFESTS))
            if package := next(packages, None):
                self._siblings(package, python=False)
            for folder in (script.parent, package) if listed else ():
                if folder and not self._inferred.is_shared(folder):
                    self._inferred.add(folder, "list")
            for folder in script.parents:
                self._inferred.add_parts(folder, *_JAVASCRIPT_PARTS)

    def editable(self, venv: Path) -> None:
        """Grant the sources of a venv's editable installs."""
        for paths in venv.glob("lib/*/site-packages/*.pth"):
            for line in head(paths).splitlines():
                if os.path.isabs(line) and not self._inferred.is_tainted(Path(line)):
                    self._siblings(Path(line), python=True)

    def dotnet(self, folder: Path) -> None:
        """Grant an application's assemblies, but not its `appsettings.json`."""
        if ".store" in folder.parts:
            self._inferred.add(folder)
        else:
            self._files(folder, lambda name: name.endswith(_DOTNET))

    def class_path(self, value: str, cwd: Path) -> None:
        for word in filter(None, value.split(":")):
            path = cwd / word.removesuffix("*")
            if self._inferred.is_tainted(path):
                continue
            real = path.resolve()
            if real.suffix == ".jar":
                self._jar(real)
            elif word.endswith("*"):
                self._files(real, lambda name: name.endswith(".jar"), deep=False)
            elif "classes" in real.parts[-3:] and not self._inferred.is_shared(real):
                self._inferred.add(real)  # As Maven and Gradle build it, with its resources.
            else:
                self._files(real, lambda name: name.endswith((".class", ".jar")))

    def _java(self, args: Sequence[str], cwd: Path) -> None:
        words = [part for word in args for part in (word.split("=", 1) if word.startswith("--") else [word])]
        for option, value in pairwise([*words, ""]):
            if option in _CLASS_PATH:
                self.class_path(value, cwd)
            elif option.startswith("-javaagent:"):
                self.class_path(option.removeprefix("-javaagent:").partition("=")[0], cwd)

    def _jar(self, jar: Path) -> None:
        self._inferred.add(jar)
        for name in _manifest_class_path(jar):
            path = jar.parent / name
            if not self._inferred.is_tainted(path) and path.resolve().suffix == ".jar":
                self._inferred.add(path)
        if jar.name == "quarkus-run.jar":
            self._inferred.add_parts(jar.parent, "app", "lib", "quarkus")

    def _deno(self, args: Sequence[str], cwd: Path) -> None:
        for option, value in pairwise(args):
            config = cwd / value
            is_manifest = option in ("-c", "--config") and config.name in _MANIFESTS
            if is_manifest and not self._inferred.is_tainted(config):
                self._inferred.add_parts(config.parent, *_JAVASCRIPT_PARTS)

    def _go(self, args: Sequence[str], cwd: Path) -> None:
        cwd /= next((value for option, value in pairwise(args) if option == "-C"), "")
        words = [
            word for option, word in pairwise(["", *args]) if option != "-C" and not word.startswith("-")
        ]
        if words[:1] != ["run"]:
            return
        named = next((w for w in words if w.startswith((".", "/")) or w.endswith(".go") or "@" in w), "@")
        # Go downloads a package that is named with a version.
        if "@" in named or self._inferred.is_tainted(target := cwd / named):
            return
        real = target.resolve()
        module = next((p for p in (real, *real.parents) if os.path.isfile(p / "go.mod")), None)
        if real.suffix == ".go":
            self._inferred.add(real)
            real = real.parent
        self._files(module or real, lambda name: name.endswith(_GO), deep=module is not None)

    def _siblings(self, folder: Path, python: bool) -> None:
        if self._inferred.is_shared(folder):
            return
        if python:
            self._inferred.add(folder, "list")  # Python finds modules by listing.
        for entry in [entry for entry in entries(folder) if _is_code(entry, python)][:_MAX_FILES]:
            self._inferred.add(entry.path)

    def _files(self, folder: Path, wanted: Callable[[str], bool], deep: bool = True) -> None:
        """Grant files of one kind, for a runtime that finds them by listing."""
        if self._inferred.is_shared(folder):
            return
        self._inferred.add(folder, "list")
        listings = islice(_listings(folder), _MAX_FOLDERS if deep else 1)
        files = (e for listing in listings for e in listing if e.is_file(follow_symlinks=False))
        for entry in islice((entry for entry in files if wanted(entry.name)), _MAX_FILES):
            self._inferred.add(entry.path)


def _listings(top: Path) -> Iterator[list[os.DirEntry[str]]]:
    """List a tree breadth first, without hidden names and without following links."""
    folders = [str(top)]
    for folder in folders:
        listing = [entry for entry in entries(folder) if not entry.name.startswith(".")]
        folders += [e.path for e in listing if e.is_dir(follow_symlinks=False) and e.name != "node_modules"]
        yield listing


def _manifest_class_path(jar: Path) -> list[str]:
    if not os.path.isfile(jar):
        return []
    try:
        with zipfile.ZipFile(jar) as archive, archive.open("META-INF/MANIFEST.MF") as manifest:
            text = manifest.read(_MAX_MANIFEST).decode(errors="replace")
    except Exception:  # A damaged archive fails in many ways, and Java explains them itself.
        return []
    found = re.search(r"^Class-Path: (.*)", re.sub(r"\r?\n ", "", text), re.MULTILINE)
    return found[1].replace("\0", "").split() if found else []


def _is_script(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    return bool({path.suffix, path.resolve().suffix} & {*CODE, ".dll"}) or head(path, 2) == "#!"


def _is_code(entry: os.DirEntry[str], python: bool) -> bool:
    if entry.is_dir(follow_symlinks=False):
        return os.path.isfile(f"{entry.path}/__init__.py") if python else entry.name in _CODE_FOLDERS
    suffix = os.path.splitext(entry.name)[1]
    is_code = suffix in CODE and (suffix == ".py") == python
    return is_code and entry.is_file(follow_symlinks=False) and not entry.name.startswith(".")
