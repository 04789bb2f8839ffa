"""Which language server answers for a file, and how it is started. This looks at the disk, so it blocks."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ty import find_ty_bin

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.project_programs import ProjectPrograms
from keelson_mcp.guardian.launch import user_homes

_WITH_STANDARD_CRATES = """
mkdir -p "$RUST_SRC_PATH"
ln -sf "${1:-$(rustc --print sysroot)/lib/rustlib/src/rust/library}"/*/ "$RUST_SRC_PATH"
exec "$0"
"""
"""Starts rust-analyzer with links to the standard library's crates, but not to the Cargo.toml above them.
With that file it must download their dependencies, and offline it loses most of `std`.
This runs inside the sandbox, since a project can choose its own `rustc`."""


@dataclass(frozen=True)
class Program:
    name: str
    argv: tuple[str, ...]
    folder: Path
    """The part of the checkout that it loads."""
    watched: Sequence[Path]
    """Settings and installed packages, which the index does not follow. If one changes, it starts anew."""
    options: Json = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    first_on_path: Sequence[Path] = ()
    read: Sequence[Path] = ()
    """The user's downloaded packages."""
    own_read: Sequence[Path] = ()


def program_for(programs: ProjectPrograms, language: str, path: str, imported: Iterable[Path]) -> Program:
    """`imported` are the folders whose packages are imported from elsewhere in the checkout."""
    folder = Path(path).parent
    match language:
        case "python":
            return _ty(programs, folder, imported)
        case "javascript" | "typescript":
            return _typescript(programs, folder)
        case "go":
            return _gopls(programs, folder)
        case "rust":
            return _rust_analyzer(programs, folder)
    raise Refusal("no_language_server", f"No language server is known for {language}.")


def _ty(programs: ProjectPrograms, folder: Path, imported: Iterable[Path]) -> Program:
    root, ty = programs.workspace.root, Path(find_ty_bin())
    bins = [bin for bin in programs.installed(folder) if (bin.parent / "pyvenv.cfg").exists()][:1]
    # By itself it looks only in the root and its `src`, and a monorepo's packages lie deeper.
    nested = [str(root / each) for each in imported if each != Path("src") and _is_packaged(root, each)]
    packages = [found for bin in bins for found in bin.parent.glob("lib/*/site-packages")]
    return Program(
        "ty",
        (str(ty), "server"),
        root,
        [root / "pyproject.toml", root / "ty.toml", *packages],
        {"configuration": {"environment": {"python-platform": "all"}}},  # Or it skips other systems' code.
        env={"PYTHONPATH": ":".join(sorted(nested))} | ({"VIRTUAL_ENV": str(bins[0].parent)} if bins else {}),
        first_on_path=bins,
        own_read=[ty],
    )


def _is_packaged(root: Path, folder: Path) -> bool:
    project = folder.parent if folder.name == "src" else folder
    return any((root / project / name).exists() for name in ("pyproject.toml", "setup.py", "setup.cfg"))


def _typescript(programs: ProjectPrograms, folder: Path) -> Program:
    installed = programs.installed(folder)
    tsc = Path(_require(programs.find("tsc", installed), "TypeScript", "npm install --save-dev typescript"))
    root, watched = programs.workspace.root, _above(programs, folder, "node_modules")
    if (tsserver := tsc.with_name("tsserver")).exists():
        flags = "--disableAutomaticTypingAcquisition --useSingleInferredProject --suppressDiagnosticEvents"
        return Program("tsserver", (str(tsserver), *flags.split()), root, watched)
    options = {"userPreferences": {"disableAutomaticTypeAcquisition": True}}
    return Program("tsc", (str(tsc), "--lsp", "--stdio"), root, watched, options)


def _gopls(programs: ProjectPrograms, folder: Path) -> Program:
    env = programs.caller_env
    gopath = Path(env.get("GOPATH", "").partition(":")[0] or _home(env) / "go")
    gopls = programs.find("gopls", last=[gopath / "bin"])
    modules = Path(env.get("GOMODCACHE") or gopath / "pkg/mod")
    return Program(
        "gopls",
        (_require(gopls, "gopls", "go install golang.org/x/tools/gopls@latest"),),
        programs.workspace.root,
        _above(programs, folder, "go.sum", "go.work"),
        {"pullDiagnostics": True},
        env={"GOMODCACHE": str(modules), "GOPROXY": "off"},
        read=_existing([modules]),
    )


def _rust_analyzer(programs: ProjectPrograms, folder: Path) -> Program:
    install = "rustup component add rust-analyzer rust-src"
    command = _require(programs.find("rust-analyzer"), "rust-analyzer", install)
    if not (manifests := _existing(_above(programs, folder, "Cargo.toml"))):
        raise Refusal("no_language_server", f"rust-analyzer needs a Cargo.toml in or above {folder}.")
    cargo = Path(programs.caller_env.get("CARGO_HOME") or _home(programs.caller_env) / ".cargo")
    top, workspace = manifests[-1].parent, programs.workspace
    cache = cache_of(programs, "rust-analyzer")
    library = [Path(given)] if (given := programs.caller_env.get("RUST_SRC_PATH")) else []
    return Program(
        "rust-analyzer",
        ("/bin/sh", "-c", _WITH_STANDARD_CRATES, command, *map(str, library)),
        top,
        [top / "Cargo.lock", workspace.root / "rust-toolchain.toml"],
        {"checkOnSave": False, "cachePriming": {"enable": False}},
        {
            "CARGO_HOME": str(cargo),
            "CARGO_NET_OFFLINE": "true",
            "CARGO_TARGET_DIR": str(cache / "target"),
            "RUST_SRC_PATH": str(cache / "library"),
        },
        read=_existing([*library, *(cargo / part for part in ("registry", "git", "config.toml", "config"))]),
    )


def cache_of(programs: ProjectPrograms, name: str) -> Path:
    """A server's private home."""
    return programs.core.home.root / "caches" / "language-servers" / f"{name}-{programs.workspace.key}"


def _require(found: str | None, name: str, command: str) -> str:
    if found is None:
        raise Refusal("no_language_server", f"{name} is not installed.", f"Run `{command}`.")
    return found


def _above(programs: ProjectPrograms, folder: Path, *names: str) -> list[Path]:
    """Nearest first."""
    return [programs.workspace.root / each / name for each in (folder, *folder.parents) for name in names]


def _existing(paths: Iterable[Path]) -> list[Path]:
    return list(filter(os.path.exists, paths))


def _home(env: Mapping[str, str]) -> Path:
    return user_homes(env)[0]
