"""Which files of a project an import means. It decides from their paths and manifests, and runs nothing."""

import json
import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from posixpath import basename, dirname, join, normpath, splitext
from typing import Any

from keelson_mcp.code.languages.language import Import
from keelson_mcp.code.languages.registry import require_language
from keelson_mcp.code.languages.syntax import uncommented

MANIFEST = re.compile(r"go\.mod|Cargo\.toml|package\.json|[tj]sconfig.*\.json")
"""The names of the files that `Resolver` reads."""

_SCRIPTS = (".ts", ".tsx", ".d.ts", ".js", ".jsx", ".mjs", ".cjs")
_SOURCES = {".js": (".ts", ".tsx"), ".jsx": (".tsx",), ".mjs": (".mts",), ".cjs": (".cts",)}
_CRATE_FOLDERS = ("tests", "examples", "benches", "bin")
_MOST_EXTENDS = 8
_Aliases = list[tuple[str, str]]
"""Patterns with at most one `*`, each with a path from the project's root, best first."""


def key_of(path: str) -> str:
    """Roughly the word by which a file is imported. It can only change imports that sought this key."""
    folder, _, name = path.rpartition("/")
    stem = name.partition(".")[0]
    return folder.rpartition("/")[2] if stem in ("__init__", "index", "mod") or name.endswith(".go") else stem


class Resolver:
    def __init__(self, paths: Iterable[str], read: Callable[[str], str]) -> None:
        """`paths` has the sources and the manifests. `read` gives a manifest's text."""
        self._paths = frozenset(paths)
        self._read = read
        self._roots: dict[str, list[str]] = {}
        self._aliases: dict[str, _Aliases] = {}
        self._sought: set[str] = set()

    def take_sought(self) -> list[str]:
        """The keys of the files looked for since the last call, whether or not they were there."""
        sought, self._sought = self._sought, set()
        return sorted(set(map(key_of, sought)))

    def targets(self, path: str, imported: Import) -> list[str]:
        """Nothing if it is not in the project. A Go import means every file of a package."""
        match require_language(path).id:
            case "python":
                found = self._python(path, imported)
            case "go":
                return self._go(path, imported.module)
            case "rust":
                found = self._rust(path, imported.module)
            case _:
                found = self._script(path, imported.module)
        return [found] if found else []

    def _first(self, candidates: Iterable[str]) -> str | None:
        for path in candidates:
            self._sought.add(path)
            if path in self._paths:
                return path
        return None

    def _named(self, name: str) -> list[str]:
        return sorted(path for path in self._paths if basename(path) == name)

    def _document(self, path: str) -> Any:
        """A manifest that is missing or broken maps nothing, so its imports show as unresolved."""
        try:
            text = self._read(path) if path in self._paths else ""
            return tomllib.loads(text) if path.endswith(".toml") else json.loads(uncommented(text))
        except (ValueError, RecursionError):
            return None

    def _python(self, path: str, imported: Import) -> str | None:
        module = imported.module.lstrip(".")
        stems = [join(module.replace(".", "/"), imported.member), module.replace(".", "/")]

        def under(root: str) -> str | None:
            places = [join(root, stem).rstrip("/") for stem in stems]
            ends = ("/__init__.py", ".py", "/__init__.pyi", ".pyi")
            return self._first((place + end).lstrip("/") for place in places for end in ends)

        if level := len(imported.module) - len(module):
            return next(map(under, _upward(dirname(path))[level - 1 :]), None)
        near = self._python_roots(dirname(path))
        if module.partition(".")[0] in sys.stdlib_module_names:
            return next(map(under, near), None)
        if found := next(filter(None, (under(r) or under(join(r, "src")) for r in near)), None):
            return found
        self._sought.add(f"{module.partition('.')[0]}/__init__.py")
        elsewhere = set(filter(None, map(under, self._packages.get(module.partition(".")[0], ()))))
        return elsewhere.pop() if len(elsewhere) == 1 else None

    def _python_roots(self, folder: str) -> list[str]:
        """The folders above it that are inside no package, nearest first."""
        if folder not in self._roots:
            above = _upward(folder)
            inside = [at for at, f in enumerate(above) if f and f"{f}/__init__.py" in self._paths]
            self._roots[folder] = above[max(inside, default=-1) + 1 :]
        return self._roots[folder]

    @cached_property
    def _packages(self) -> dict[str, list[str]]:
        """The folders that hold a top-level package of each name."""
        found = defaultdict(list)
        for package in map(dirname, self._named("__init__.py")):
            if dirname(package) == self._python_roots(package)[0]:
                found[basename(package)].append(dirname(package))
        return found

    def _script(self, path: str, module: str) -> str | None:
        if module.partition("/")[0] in (".", ".."):
            return self._script_at(path, join(dirname(path), module))
        places = _expanded(module, self._aliases_in(dirname(path)))
        name = "/".join(module.split("/")[: 1 + module.startswith("@")])
        if package := self._workspaces.get(name):
            folder, entry = package
            inner = module[len(name) + 1 :]
            tails = [f"src/{inner}", inner] if inner else ["src/", entry, ""]
            places = iter([*places, *(join(folder, tail) for tail in tails)])
        return next(filter(None, (self._script_at(path, place) for place in places)), None)

    def _script_at(self, importer: str, spelled: str) -> str | None:
        place = normpath(spelled)
        stem, suffix = splitext(place)
        sources = [stem + end for end in _SOURCES.get(suffix, ())]
        typed = require_language(importer).id == "typescript"
        ends = _SCRIPTS if typed else _SCRIPTS[3:] + _SCRIPTS[:3]
        files = [*sources, place] if typed else [place, *sources]
        files += [place + end for end in ends] + [f"{stem}.d.ts"] * bool(sources)
        indexes = [normpath(f"{place}/index{end}") for end in ends]
        return self._first(indexes if basename(spelled) in ("", ".", "..") else files + indexes)

    @cached_property
    def _workspaces(self) -> dict[str, tuple[str, str]]:
        """The folder and entry of each of the project's own npm packages."""
        documents = {dirname(path): self._document(path) for path in self._named("package.json")}
        return {
            name: (folder, _at(document, str, "main"))
            for folder, document in documents.items()
            if (name := _at(document, str, "name"))
        }

    def _aliases_in(self, folder: str) -> _Aliases:
        if folder not in self._aliases:
            names = ("tsconfig.app.json", "tsconfig.json", "jsconfig.json")
            config = self._first(join(above, name) for above in _upward(folder) for name in names)
            self._aliases[folder] = self._aliases_of(config) if config else []
        return self._aliases[folder]

    def _aliases_of(self, config: str) -> _Aliases:
        base, home = None, ""
        paths: dict[str, object] = {}
        waiting = [config]
        for _ in range(_MOST_EXTENDS):
            if not waiting:
                break
            folder, document = dirname(waiting[-1]), self._document(waiting.pop())
            if base is None and (url := _at(document, str, "compilerOptions", "baseUrl")):
                base = join(folder, url)
            if not paths:
                paths, home = _at(document, dict, "compilerOptions", "paths"), folder
            for parent in _at(document, list, "extends") or [_at(document, str, "extends")]:
                if str(parent).startswith("."):
                    waiting.append(normpath(join(folder, parent.removesuffix(".json") + ".json")))
        ordered = sorted(paths, key=lambda pattern: ("*" in pattern, -pattern.find("*")))
        aliases = [(p, join(base or home, str(to))) for p in ordered for to in _at(paths, list, p)]
        return [*aliases, ("*", f"{base}/*")] if base else aliases

    def _go(self, path: str, module: str) -> list[str]:
        owners = [(name, folder) for name, folder in self._go_modules if f"{module}/".startswith(f"{name}/")]
        if not owners:
            return []
        name, folder = max(owners, key=lambda owner: (len(owner[0]), path.startswith(f"{owner[1]}/")))
        package = (folder + module[len(name) :]).strip("/")
        self._sought.add(join(package, "*.go"))
        return self._go_packages.get(package, [])

    @cached_property
    def _go_modules(self) -> list[tuple[str, str]]:
        found = ((re.search(r'(?m)^module\s+"?([^\s"]+)', self._read(p)), p) for p in self._named("go.mod"))
        return [(name[1], dirname(path)) for name, path in found if name]

    @cached_property
    def _go_packages(self) -> dict[str, list[str]]:
        packages = defaultdict(list)
        for path in sorted(self._paths):
            if path.endswith(".go") and not path.endswith("_test.go"):
                packages[dirname(path)].append(path)
        return packages

    def _rust(self, path: str, module: str) -> str | None:
        """A module is known by the folder that holds its children."""
        if module.startswith("./"):
            return self._first([normpath(join(dirname(path), module))])
        parent, parts = dirname(path), module.split("::")
        is_root = basename(path) in ("lib.rs", "main.rs") or join(parent, "Cargo.toml") in self._paths
        is_root |= basename(parent) in _CRATE_FOLDERS and not self._rust_file(parent)
        here = parent if is_root or basename(path) == "mod.rs" else path.removesuffix(".rs")
        found: str | None = path
        if parts[0] == "crate" and not is_root:
            found = self._first(join(f, name) for f in _upward(parent) for name in ("lib.rs", "main.rs"))
            here = dirname(found or path)
        elif parts[0] not in ("crate", "self") and not self._rust_file(join(here, parts[0])):
            found = self._first(self._crates.get(parts[0], ()))
            here = dirname(found or path)
        elif parts[0] not in ("crate", "self"):
            parts.insert(0, "self")
        if found is None:
            return None
        places = [here]
        for part in parts[1:]:
            places = (
                places[:-1] or [dirname(places[0])] if part == "super" else [*places, join(places[-1], part)]
            )
        files = (found if place == here else self._rust_file(place) for place in reversed(places))
        return next(filter(None, files), None)

    def _rust_file(self, place: str) -> str | None:
        return self._first([f"{place}.rs", *(join(place, name) for name in ("mod.rs", "lib.rs", "main.rs"))])

    @cached_property
    def _crates(self) -> dict[str, list[str]]:
        crates = defaultdict(list)
        for path in self._named("Cargo.toml"):
            document = self._document(path)
            name = _at(document, str, "lib", "name") or _at(document, str, "package", "name")
            root = normpath(join(dirname(path), _at(document, str, "lib", "path") or "src/lib.rs"))
            crates[name.replace("-", "_")].append(root)
        return crates


def _upward(folder: str) -> list[str]:
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:depth]) for depth in range(len(parts), -1, -1)]


def _at(document: Any, kind: type, *keys: str) -> Any:
    """The value under the keys if it is of that kind, else an empty one."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, kind) else kind()


def _expanded(module: str, aliases: _Aliases) -> Iterator[str]:
    for pattern, place in aliases:
        start, star, end = pattern.partition("*")
        if module == pattern or (star and module.startswith(start) and module.endswith(end)):
            yield place.replace("*", module.removeprefix(start).removesuffix(end))
