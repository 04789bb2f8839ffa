"""What a file's path says of its part in a project, by the conventions of each language."""

import re
from collections.abc import Container
from posixpath import basename, dirname, join

_ANYWHERE = re.compile(
    r"""_*(tests?|mocks?|fixtures?|snapshots?|benchmarks?|benches|e2e|vendor(ed)?|generated)_*
    |testing|test(data|suite|s?[-_].*|utils?|helpers?)|.*[-_]tests?
    |third[-_]?party|node_modules|site-packages""",
    re.VERBOSE | re.IGNORECASE,
)
_BESIDE_SOURCE = re.compile(
    r"_?(examples?|samples?|demos?|docs?(_src)?|specs?|bench|perf|fuzz|scripts|dist|build)"
)
"""These folders are part of the product if they are in its source, as `src/docs` is."""
_SOURCE = frozenset({"src", "source", "lib", "app", "internal", "pkg"})
_NAME = re.compile(
    r"""(tests?|testing|conftest|noxfile|test[-_].*|test(utils?|helpers?)|.*[-_.]tests?|.*[a-z]Tests?|.*_pb2(_grpc)?
        |.*\.(spec|test-d|bench|stories|config|pb|gen|generated)|.*_generated|zz_generated.*
    )\.\w+|.*_spec\.(rb|lua)|.*_gen\.go""",
    re.VERBOSE,
)
_BUILD_SCRIPTS = ("setup.py", "build.rs")
_LAYOUT = re.compile(r"(^|(?<=/))(src|source|lib|dist|types|typings|stubs|esm|cjs)/|-stubs(?=/)|(\.d)?\.\w+$")
_DECLARED = re.compile(r"\.(?:(py)i?|d\.([cm]?)ts|([cm]?)js)$")
_ENTRY = re.compile(r"__init__\.pyi?|index(\.d)?\.[cm]?[jt]sx?|(mod|lib)\.rs")


def is_auxiliary(path: str, paths: Container[str]) -> bool:
    """Whether it is a test, an example, a benchmark, documentation, or vendored or generated code."""
    *folders, name = path.split("/")
    if any(map(_ANYWHERE.fullmatch, folders)) or _NAME.fullmatch(name):
        return True
    for depth, folder in enumerate(folders):
        if _BESIDE_SOURCE.fullmatch(folder):
            return True
        if folder in _SOURCE or "/".join([*folders[: depth + 1], "__init__.py"]) in paths:
            return False
    return name in _BUILD_SCRIPTS


def is_private(path: str) -> bool:
    """Whether it is a private Python module, or in a private package."""
    return path.endswith((".py", ".pyi")) and bool(re.search(r"(^|/)_(?!_init__)", path))


def is_internal(path: str) -> bool:
    """Whether Go keeps it from other modules. An application has most of its code there."""
    return path.endswith(".go") and "/internal/" in f"/{path}"


def is_stub(path: str) -> bool:
    """Whether it only declares types."""
    return path.endswith((".pyi", ".d.ts", ".d.mts", ".d.cts"))


def is_entry(path: str) -> bool:
    """Whether it stands for its folder, and so usually passes on what the other files define."""
    return bool(_ENTRY.fullmatch(basename(path)))


def module_of(path: str) -> str:
    """The same for a file, its type declarations and its compiled copies, and for all of a Go package."""
    return join(dirname(path), "*.go") if path.endswith(".go") else _LAYOUT.sub("", path)


def shared_scope(path: str) -> str:
    """The same for the files in which one name is one symbol: a file and the declarations beside it, or the
    files of a Go package, which define it once for each platform."""
    return module_of(path) if path.endswith(".go") else _DECLARED.sub(r".\1\2\3", path)
