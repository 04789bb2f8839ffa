"""Infers grants from an entry itself: the paths that it names, and the code that it runs from."""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from keelson_mcp.features.servers.local.untrusted_code import SCRIPTS
from keelson_mcp.features.servers.proposals.entry_builder import PROJECT, UNCONFINED, Access, EntryBuilder
from keelson_mcp.features.servers.proposals.recipes import Invocation, invocation
from keelson_mcp.settings.variables import literal

# These are saved by way of a journal or a new file beside them, so a grant of the file alone fails.
_STORES = (".db", ".sqlite", ".sqlite3", ".duckdb", ".jsonl", ".log")
_WRITTEN = re.compile(r"(?<![a-z])(db|database|memory|log|out|output|cache)(?![a-z])", re.IGNORECASE)
_ONLY_READ = re.compile(r"conf|cert|cred|key|exec|bin|browsers|_home$|read-?only", re.IGNORECASE)
_NAMES_A_PATH = re.compile(r"(dir|directory|folder|path|root|file|repo|repository|project)s?$", re.IGNORECASE)
_CODE_PATHS = ("PYTHONPATH", "NODE_PATH", "CLASSPATH", "LD_LIBRARY_PATH")
_JAVA_PATHS = ("-cp", "-classpath", "--class-path", "-p", "--module-path")
_JAVA_VALUED = (*_JAVA_PATHS, "--add-modules", "--add-opens", "--add-exports", "--add-reads", "--source")
_GO_VALUED = ("-C", "-tags", "-ldflags", "-gcflags", "-mod", "-modfile", "-exec", "-overlay", "-p")
_NOT_GRANTS = ("PATH", "HOME", "TMPDIR", "PWD", "SHELL")
_DATABASE_PORTS = {"postgres": 5432, "mysql": 3306, "mariadb": 3306, "redis": 6379, "mongodb": 27017}
_DATABASE = re.compile(
    rf"\b({'|'.join(_DATABASE_PORTS)})[\w+]*://(?:[^/\s]*@)?(localhost|127\.0\.0\.1|\[::1\]|)(?::(\d+))?(?:[/?]|$)"
)


def infer_grants(builder: EntryBuilder, call: Invocation, command: Path | None, *, operands: bool) -> bool:
    """Anchor and grant the entry's paths. Return whether the server's own arguments name one."""
    entry, named = builder.entry, False
    args: list[str] = entry.get("args", [])
    if call.runner == "uv run":
        _uv_project(builder, args[: call.own])
    read_only = any(re.fullmatch(r"--read-?only", word) for word in args)
    moved, program = folder_argument(entry["command"], args), os.path.basename(entry["command"])
    package = _first_operand(args, _GO_VALUED, after="run") if program == "go" else None
    main_class = _first_operand(args, _JAVA_VALUED) if program == "java" else None
    if package is not None and moved is None:
        _go_module(builder, args[package])
    for index, word in enumerate(args):
        flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        label = flag or (args[index - 1] if index and re.fullmatch(r"-[^=]*", args[index - 1]) else "")
        if moved not in (None, index) and not value.startswith(("/", "~", "$")):
            continue
        if main_class is not None and index < main_class and label in _JAVA_PATHS:
            args[index] = flag + equals + _search_path(builder, value, "its class path")
            continue
        is_own, access = index >= call.own and index not in (moved, package), None
        if not is_own:  # uv keeps a project's venv and lock file inside it.
            access = "write" if label in ("--directory", "--project") else "read"
        elif read_only:
            access = "read"
        if path := _path(builder, value, label, access, operand=operands and is_own, is_program=not is_own):
            args[index], named = flag + equals + path, named or is_own
    for name, value in entry.get("env", {}).items():
        if name in _CODE_PATHS:
            entry["env"][name] = _search_path(builder, value, name)
        elif name not in _NOT_GRANTS:
            entry["env"][name] = _path(builder, value, name, "read" if read_only else None) or value
    if cwd := entry.get("cwd"):
        if (folder := builder.place(cwd)) and not os.path.isdir(folder):
            builder.problems.append(f"Its folder {folder} does not exist. Create it, or correct `cwd`.")
        else:
            builder.grant(cwd, "read", "it runs there")
    if command and builder.confined:
        for source in _editable_sources(command):
            builder.grant(literal(source), "read", "it is an editable install's source")
    for value in (*args, *entry.get("env", {}).values()) if builder.confined else ():
        _database(builder, builder.text(value) or value)
    return named


def folder_argument(command: str, args: Sequence[str]) -> int | None:
    """Which argument names the folder that uv or go moves to. The others are relative to that one."""
    is_go = os.path.basename(command) == "go"
    flag, end = ("-C", 2) if is_go else ("--directory", invocation(command, args).own)
    for index, word in enumerate(args[:end]):
        if word.partition("=")[0] == flag:
            return index + (word == flag)
    return None


def _first_operand(args: Sequence[str], valued: Sequence[str], after: str | None = None) -> int | None:
    operands = [
        index
        for index, word in enumerate(args)
        if not word.startswith("-") and not (index and args[index - 1] in valued)
    ]
    if after:
        operands = operands[1:] if operands and args[operands[0]] == after else []
    return operands[0] if operands else None


def _search_path(builder: EntryBuilder, value: str, label: str) -> str:
    """Folders and archives of code, joined by colons. Java reads `lib/*` as every jar in `lib`."""

    def anchored(part: str) -> str:
        folder = part.removesuffix("/*")
        return (_path(builder, folder, label, "read") or folder) + part[len(folder) :]

    return ":".join(map(anchored, value.split(":")))


def _go_module(builder: EntryBuilder, package: str) -> None:
    """`go run` finds a package only from inside its module, so it has to start there."""
    path = builder.folder / package
    is_here = (package.startswith((".", "/")) or package.endswith(".go")) and path.is_relative_to(
        builder.folder
    )
    if is_here and "cwd" not in builder.entry and (builder.folder / "go.mod").is_file():
        builder.entry["cwd"] = PROJECT if builder.entry.get("projects") else literal(str(builder.folder))


def _path(
    builder: EntryBuilder,
    value: str,
    label: str,
    access: str | None,
    *,
    operand: bool = False,
    is_program: bool = False,
) -> str | None:
    """If a value is a path, grant it, and return what to write in its place."""
    scheme, spelled = re.findall(r"^(sqlite:///|file://(?=/))?(.*)", value, re.DOTALL)[0]
    text = builder.text(spelled)
    if not text or "://" in text or (path := builder.place(template := builder.anchor(spelled))) is None:
        return None
    if path.is_relative_to(builder.private_home):
        return None
    is_explicit = text.partition("/")[0] in ("", ".", "..", "~")
    # A bare word may be a subcommand, a module or a package, even if a file has that name.
    likely = "/" in text or ("." in text and os.path.isfile(path)) or _NAMES_A_PATH.search(label)
    is_store = text.endswith(_STORES) and not is_program
    if not (is_explicit or operand or is_store or (likely and os.path.exists(path))):
        return None
    why = f"{label or 'an argument'} names it"
    if os.path.isdir(path):
        reads = access == "read" or (access is None and _ONLY_READ.search(label))
        builder.grant(template, "read" if reads else "write", why)
    elif os.path.exists(path) and not os.path.isfile(path):
        if path.is_socket() and builder.confined:
            builder.problems.append(f"The socket {path} is outside the sandbox. Use TCP, or {UNCONFINED}.")
    elif is_store or (_WRITTEN.search(label) and not _ONLY_READ.search(label) and path.suffix):
        kind: Access = "read" if access == "read" else "write"
        if os.path.isdir(path.parent) and "/" in template:
            builder.grant(os.path.dirname(template), kind, f"it keeps {path.name} there")
        else:
            builder.notes.append(f"{path.parent} does not exist, so it was not granted.")
    elif os.path.isfile(path):
        if not (is_program and path.suffix in SCRIPTS):  # The guardian finds a script's code by itself.
            builder.grant(template, "read", why)
    elif is_program or operand:
        builder.problems.append(f"{path} does not exist. Create it, or correct the argument.")
    elif _NAMES_A_PATH.search(label) and builder.confined:
        builder.notes.append(f"{path} does not exist, so it was not granted.")
    else:
        return None
    return value if "cwd" in builder.entry and not text.startswith("~") else scheme + template


def _uv_project(builder: EntryBuilder, args: list[str]) -> None:
    """Unless told otherwise, `uv run` works on the project that it is started in."""
    if {"--directory", "--project", "--no-project", "--script"} & {word.partition("=")[0] for word in args}:
        return
    if "cwd" not in builder.entry and "--with" not in args and (builder.folder / "pyproject.toml").is_file():
        builder.entry["cwd"] = PROJECT if builder.entry.get("projects") else literal(str(builder.folder))
    if (folder := builder.place(builder.entry.get("cwd", ""))) and (folder / "pyproject.toml").is_file():
        builder.grant(builder.entry["cwd"], "write", "uv keeps its venv and lock file there")


def site_packages(command: Path, pattern: str) -> list[Path]:
    """What matches among the packages of a command's venv. pipx and uv put a link to it on PATH."""
    venvs = {path.parent.parent for path in (command, command.resolve())}
    return sorted(path for venv in venvs for path in venv.glob(f"lib/*/site-packages/{pattern}"))


def _editable_sources(command: Path) -> Iterator[str]:
    """What setuptools' import hooks lead to. The guardian itself follows a plain `.pth` file."""
    for finder in site_packages(command, "__editable__*_finder.py"):
        try:
            found = re.findall(r"^MAPPING\b[^=]*= *(\{.*\})$", finder.read_text(encoding="utf-8"), re.M)
            modules = [str(path) for text in found for path in ast.literal_eval(text).values()]
        except (OSError, ValueError, SyntaxError):
            continue
        yield from filter(os.path.exists, (m + suffix for m in modules for suffix in ("", ".py")))


def _database(builder: EntryBuilder, value: str) -> None:
    if not (found := _DATABASE.search(value)):
        return
    address, network = (
        f"localhost:{found[3] or _DATABASE_PORTS[found[1]]}",
        builder.sandbox.get("network", True),
    )
    if not found[2] and not re.search(r"[?&]host=\w", value):
        builder.problems.append(
            f"Its {found[1]} URL names no host, so it means a unix socket, which is outside the sandbox. "
            f"Write {address} in the URL, or {UNCONFINED}."
        )
    elif found[2] and network is False:
        builder.problems.append(
            f'It has no network, but a database at {address}. Set `network = ["{address}"]`.'
        )
    elif found[2] and network is not True and address not in network:
        network.append(address)
        builder.notes.append(f"May connect to {address}: its database is there.")
