"""Detects an upgrade of the files that the host runs from, and keeps a copy of the old ones.

An upgrade replaces files under a running host, which loads many modules on first use. Until the host exits,
those modules come from the copy, so that two versions never mix.
"""

import contextlib
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType, ModuleType

Stamp = tuple[int, int, int] | None
_FOLDER = os.path.dirname(__file__)


class Installation:
    """Its methods block, for a few milliseconds."""

    def __init__(self) -> None:
        self._stamps = {path: _stamp(path) for path in _own_files()}
        self._sources: dict[str, tuple[str, bytes]] = {}
        """By module, its path and its compressed text."""

    @property
    def is_present(self) -> bool:
        return os.path.exists(__file__)

    def changes(self) -> dict[str, Stamp]:
        """The files of this package, and of the libraries in use, that have changed since the boot."""
        stamps = self._stamps
        self._stamps = {path: _stamp(path) for path in _libraries() if path not in stamps} | stamps
        return {path: now for path, then in stamps.items() if (now := _stamp(path)) != then}

    def keep_sources(self) -> None:
        """Copy the modules that are not loaded yet."""
        for path, stamp in self._stamps.items():
            stem = path.removeprefix(_FOLDER).removesuffix(".py").removesuffix("/__init__")
            name = f"{__package__}{stem.replace('/', '.')}"
            if path.startswith(_FOLDER) and path.endswith(".py") and name not in sys.modules:
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    text = file.read()
                    if _stamp(path) == stamp:
                        self._sources[name] = path, zlib.compress(text, 1)

    @contextlib.contextmanager
    def serving_imports(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """The import finder. An unchanged file is left to Python, which has its bytecode."""
        file, text = self._sources.get(name, ("", b""))
        if not file or _stamp(file) == self._stamps[file]:
            return None
        return spec_from_file_location(name, file, loader=_KeptSource(name, file, text))


class _KeptSource(SourceFileLoader):
    def __init__(self, name: str, path: str, compressed: bytes) -> None:
        super().__init__(name, path)
        self._compressed = compressed

    def get_code(self, fullname: str) -> CodeType:
        return compile(zlib.decompress(self._compressed), self.path, "exec", dont_inherit=True)


def _own_files() -> Iterator[str]:
    for folder, folders, names in os.walk(_FOLDER):
        folders[:] = [name for name in folders if name != "__pycache__"]
        yield from (os.path.join(folder, name) for name in names if not name.startswith("."))


def _libraries() -> Iterator[str]:
    """The top file of each loaded library. An installer replaces it along with the rest."""
    for name, module in sys.modules.copy().items():
        is_library = "." not in name and name not in sys.stdlib_module_names and name != "__main__"
        if is_library and isinstance(path := getattr(module, "__file__", None), str):
            yield path


def _stamp(path: str) -> Stamp:
    """The ctime is left out, because it changes when uv links the same file into another venv."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns
