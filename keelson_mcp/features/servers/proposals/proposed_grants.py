"""Completes a server's entry with what it needs to work confined: inferred grants, and its recipe.

`propose` reads files and starts nothing. What the entry already says is kept.
"""

import contextlib
import glob
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.features.servers.proposals import containers, credential_paths
from keelson_mcp.features.servers.proposals.container_args import is_engine
from keelson_mcp.features.servers.proposals.entry_builder import PROJECT, UNCONFINED, EntryBuilder
from keelson_mcp.features.servers.proposals.inferred_grants import infer_grants, site_packages
from keelson_mcp.features.servers.proposals.moved_data import DataCopy
from keelson_mcp.features.servers.proposals.recipes import (
    Data,
    Invocation,
    Option,
    Recipe,
    invocation,
    recognise,
)
from keelson_mcp.guardian.linux.kernel import probe
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.variables import literal

_BARE_PATH = ("/usr/bin", "/bin")
_COMPOSERS = ("docker-compose", "podman-compose")
_PULL_SECONDS = 600
_WINDOWS_PATH = re.compile(r"(?:^|[=;])([A-Za-z]:(?:\\|/(?!/))[^;]*|\\\\[\w.$-]+\\[^;]*)")
# Any other runner fetches its package at each start.
_RUN_OFFLINE = ("", "npx", "uvx")
_RUN_BY_NPM = ("npx", "npm exec", "npm x")


@dataclass(frozen=True)
class Proposal:
    entry: Json
    notes: list[str] = field(default_factory=list)
    """Each thing that was added, and why."""
    problems: list[str] = field(default_factory=list)
    """What cannot work confined, or on this system, each with its remedy."""
    copies: list[DataCopy] = field(default_factory=list)
    """Existing data, for `carry_over`."""
    starts_here: bool = True
    """False if it needs the caller's project, and this folder, such as a home, cannot be granted."""


def propose(entry: Json, *, id: str, folder: Path, env: Mapping[str, str], home: Home) -> Proposal:
    """`folder` is where the entry's relative paths start, and `env` is the user's own environment."""
    if not entry.get("command"):
        return Proposal(dict(entry))
    builder = EntryBuilder(entry, id, folder, env, home)
    if problem := _unsupported(builder):
        return Proposal(builder.entry, problems=[problem])
    if cwd := builder.entry.get("cwd"):
        builder.entry["cwd"] = builder.anchor(cwd, from_cwd=False)
    command = _find_command(builder)
    if is_engine(entry["command"]):
        return _in_container(builder, command)
    builder.credentials = [pointer.path for pointer in credential_paths.pointers(builder)]
    call, installed = _program(builder, command)
    name, recipe = recognise(call.program, installed) or ("", Recipe())
    if name:
        builder.notes.append(f"It has the recipe for {name}. {recipe.note}".strip())
    builder.entry |= {key: value for key, value in recipe.settings.items() if key not in entry}
    copies = _keep_data(builder, recipe.data, recipe.packages[0], installed) if recipe.data else []
    if builder.confined and recipe.project == "always":
        builder.grant(PROJECT, "write", "it saves its files there")
    names_a_folder = infer_grants(builder, call, command, operands=recipe.operands)
    if builder.confined:
        if recipe.project == "unless_named" and not names_a_folder:
            builder.grant(PROJECT, "write", "it works on the caller's project")
        if recipe.operands and names_a_folder and "roots" not in entry:
            builder.entry["roots"] = False
            builder.notes.append("Is given no roots: they would replace the folders that it names.")
        _confine(builder, recipe, call)
    if command:
        _fix_search_path(builder, command, recipe)
        _grant_npm_install(builder, command, recipe)
    if builder.sandbox:
        builder.entry["sandbox"] = builder.sandbox
    builder.notes += [f"{each.warning} {each.remedy(id)}" for each in credential_paths.ungranted(builder)]
    on_project = PROJECT in (*builder.sandbox.get("read", []), *builder.sandbox.get("write", []))
    starts_here = not (on_project and builder.forbidden(builder.checkout, "read"))
    return Proposal(builder.entry, builder.notes, list(dict.fromkeys(builder.problems)), copies, starts_here)


def original_data(
    builder: EntryBuilder, known: Callable[[Path], list[Path]]
) -> tuple[Path, str, list[Path]] | None:
    """If a client's entry has data that `propose` moves: its new place, its variable, and where the entry
    itself looks for it. `known` gives the folders that a moved file is known to have come from.
    """
    call, installed = _program(builder, _find_command(builder))
    _, recipe = recognise(call.program, installed) or ("", Recipe())
    if not (data := recipe.data) or not (names := _data_names(builder, data)):
        return None
    kept = builder.private_home / os.path.basename(names[0])
    folders = [root / data.folder for root in _installations(builder, recipe.packages[0], installed)]
    folders = [(folder / names[0]).parent for folder in folders] + ([] if installed else known(kept))
    found = dict.fromkeys(filter(os.path.isdir, folders)) if installed or call.runner in _RUN_BY_NPM else {}
    return kept, data.variable, [_data_file(folder, [*map(os.path.basename, names)]) for folder in found]


def _data_file(folder: Path, names: list[str]) -> Path:
    """The file that is there, or else the one that this version's code names."""
    if name := next((name for name in names if os.path.lexists(folder / name)), None):
        return folder / name
    with contextlib.suppress(OSError):
        code = b"".join(script.read_bytes() for script in folder.glob("*.js"))
        name = next((name for name in names if name.encode() in code), None)
    return folder / (name or names[0])


def _program(builder: EntryBuilder, command: Path | None) -> tuple[Invocation, str]:
    """What the entry starts, and its real path if it is installed."""
    call = invocation(builder.entry["command"], builder.entry.get("args", []))
    program = builder.place(builder.anchor(call.program)) if call.own else command
    return call, os.path.realpath(program) if program and os.path.exists(program) else ""


def _unsupported(builder: EntryBuilder) -> str | None:
    """Why no grant could make this entry work, if so."""
    entry = builder.entry
    name = os.path.basename(entry["command"]).lower()
    named = {
        "`command`": [entry["command"]],
        "`cwd`": [entry.get("cwd", "")],
        "An argument": entry.get("args", []),
        **{f"`env.{variable}`": [value] for variable, value in entry.get("env", {}).items()},
    }
    for what, values in named.items():
        if found := next(filter(None, map(_WINDOWS_PATH.search, values)), None):
            return f"{what} names the Windows path {found[1]}. Write the path that it has on this system."
    if name in ("cmd", "powershell", "wsl") or name.endswith((".exe", ".cmd", ".bat", ".ps1")):
        return f"{name} is a Windows command. Give the server's own command, such as `npx`, instead."
    if name in _COMPOSERS and builder.confined:
        return _not_contained(["only `run` shows what a container can reach"])
    return None


def _in_container(builder: EntryBuilder, command: Path | None) -> Proposal:
    """The paths among its arguments are the container's, so none is anchored or granted."""
    entry, found = builder.entry, containers.examine(builder)
    if builder.sandbox:
        builder.problems.append(
            "A container's engine cannot run in a sandbox, so no grant applies to it. Take the grants out, "
            "and use the engine's own flags, such as -v and --network=none."
        )
    elif not found.openings:
        entry["sandbox"], builder.confined = False, False
        mounts = ", ".join(found.mounts) or "none of your files"
        builder.notes.append(
            f"It is confined by its container, so it has `sandbox = false`. It mounts {mounts}."
        )
        builder.notes += [f"Its container can read the credentials in {path}." for path in found.credentials]
        builder.notes += [
            f"Started from this folder it is not confined: {why}." for why in found.project_openings
        ]
    elif builder.confined:
        builder.problems.append(_not_contained(found.openings))
    for name in found.variables:
        if name not in (*entry.get("env", {}), "HOME", "PATH"):
            entry.setdefault("env", {})[name] = f"${{env:{name}{'' if name in builder.env else ':-'}}}"
            builder.notes.append(f"Its container is given {name} from the agent's environment.")
    if "startup_timeout" not in entry:
        entry["startup_timeout"] = _PULL_SECONDS
        builder.notes.append(f"It has {_PULL_SECONDS} s to start, since a first run pulls the image.")
    if command:
        _fix_search_path(builder, command, Recipe())
    return Proposal(entry, builder.notes, builder.problems, starts_here=not found.project_openings)


def _not_contained(openings: list[str]) -> str:
    return (
        f"Its container is not known to confine it: {'; '.join(dict.fromkeys(openings))}. An engine cannot "
        f"run in a sandbox either. Change that, use the server's package or URL, or {UNCONFINED}."
    )


def _find_command(builder: EntryBuilder) -> Path | None:
    command = builder.entry["command"]
    if (text := builder.text(command)) is None:
        return None
    if "/" in text:
        builder.entry["command"] = builder.anchor(command)
        path = builder.place(builder.entry["command"])
        if path and os.path.isfile(path):
            return path
        builder.problems.append(f"The command {path} does not exist. Install it, or correct `command`.")
    elif not (path := _which(builder, text)):
        hint = " Its arguments belong in `args`." if " " in text else ""
        builder.problems.append(
            f"The command {text!r} is not on PATH. Install it, or give its full path.{hint}"
        )
    return path if "/" not in text else None


def _which(builder: EntryBuilder, name: str) -> Path | None:
    stated = builder.text(builder.entry.get("env", {}).get("PATH", "")) or ""
    folders = [*filter(os.path.isabs, stated.split(":")), *builder.launch.search_path]
    if not (found := shutil.which(name, path=":".join(folders))):
        return None
    folder = Path(found).parent
    # fnm gives each shell a link of its own, which goes when the shell does.
    return (folder.resolve() if "fnm_multishells" in folder.parts else folder) / name


def _fix_search_path(builder: EntryBuilder, command: Path, recipe: Recipe) -> None:
    """Write what this PATH finds into the entry, since Codex and desktop launchers pass on little of it.

    The value is fixed, not built on the caller's, as only callers with equal variables share a process.
    """
    is_bare = "/" not in (builder.text(builder.entry["command"]) or "/")
    if is_bare and (str(command.parent) not in _BARE_PATH or builder.entry.get("share", "none") != "none"):
        builder.entry["command"] = literal(str(command))
    needed = [*_interpreter(command), *(["python3"] if command.name in ("uv", "uvx") else []), *recipe.runs]
    found = {name: path for name in needed if (path := _which(builder, name))}
    folders = {str(path.parent) for path in found.values()} - {*_BARE_PATH}
    if folders and "PATH" not in builder.entry.get("env", {}):
        order = builder.launch.search_path
        kept = sorted(folders, key=lambda folder: order.index(folder) if folder in order else -1)
        search = dict.fromkeys([*kept, *order])
        builder.entry.setdefault("env", {})["PATH"] = literal(":".join(search))
        builder.notes.append(f"Its PATH is fixed, so that it finds {' and '.join(found)} under any client.")


def _grant_npm_install(builder: EntryBuilder, command: Path, recipe: Recipe) -> None:
    for inside in recipe.installs if _which(builder, "npm") else ():
        for folder in site_packages(command, inside):
            if not (folder / "node_modules").exists():
                builder.grant(literal(str(folder)), "write", "it runs `npm install` there on first use")


def _interpreter(script: Path) -> list[str]:
    """The program that a script's `#!/usr/bin/env` line, or its launcher, looks for on PATH."""
    if script.name in ("npx", "npm", "pnpm", "pnpx", "yarn") or script.parent.name == ".bin":
        return ["node"]  # These may be shims or shell wrappers.
    try:
        with script.open("rb") as file:
            line = re.match(rb"#! ?\S*/env +(?:-\S+ +)*([\w.-]+)", file.read(256))
    except OSError:
        return []
    return [line[1].decode()] if line else []


def _confine(builder: EntryBuilder, recipe: Recipe, call: Invocation) -> None:
    entry = builder.entry
    stated = {*(word.partition("=")[0] for word in entry.get("args", [])[call.own :]), *entry.get("env", {})}
    for flag in stated & recipe.cannot.keys():
        builder.problems.append(f"With {flag} it {recipe.cannot[flag]}. Take {flag} out, or {UNCONFINED}.")
    for path in (builder.launch.user_cache / name for name in recipe.cached_data):
        builder.grant(literal(str(path)), "write", "it keeps its logins there")
    for option in recipe.options:
        if not stated & {option.flag, *option.unless} and (words := _option_args(builder, option)):
            entry["args"] = [*entry.get("args", []), *words]
            builder.notes.append(f"Added {' '.join(words)}: {option.why}.")
    if recipe.browser and not probe().listener and "unix_sockets" not in builder.sandbox:
        builder.grant("/proc", "read", "a browser hangs without it")
        builder.sandbox["unix_sockets"] = True
        builder.notes.append("May make unix sockets: a browser needs its own.")
    if recipe.offline and call.runner in _RUN_OFFLINE and "network" not in builder.sandbox:
        builder.sandbox["network"] = False
        builder.notes.append("Has no network: it needs none.")


def _option_args(builder: EntryBuilder, option: Option) -> list[str]:
    if not option.program:
        return [option.flag]
    for path in filter(None, (_which(builder, name) for name in option.program)):
        if path.resolve().name != "snap":  # A snap starts through a setuid program.
            builder.grant(literal(str(path.resolve().parent)), "read", f"it holds {path.name}")
            return [option.flag, literal(str(path))]
    builder.notes.append(
        f"None of {', '.join(option.program)} is on PATH. Install one, and add {option.flag}."
    )
    return []


def _keep_data(builder: EntryBuilder, data: Data, package: str, installed: str) -> list[DataCopy]:
    """Move a server's file out of its package, which is read-only now, and which an update replaces."""
    if not (names := _data_names(builder, data)):
        return []
    target = builder.private_home / os.path.basename(names[0])
    builder.entry.setdefault("env", {})[data.variable] = f"${{home}}/{target.name}"
    builder.notes.append(f"Its data is kept in {target}.")
    if os.path.lexists(target):
        return []
    sources: list[Path] = []
    for root in _installations(builder, package, installed):
        sources += [file for name in names if os.path.isfile(file := root / data.folder / name)][:1]
    builder.notes += [f"The data in {source} is copied there." for source in sources]
    return [DataCopy(source, target) for source in sources]


def _data_names(builder: EntryBuilder, data: Data) -> list[str]:
    """What the file may be called inside the package. A relative name in the variable starts there too."""
    stated = builder.entry.get("env", {}).get(data.variable, "")
    return [] if stated.startswith(("/", "~", "$")) else [stated] if stated else data.names


def _installations(builder: EntryBuilder, package: str, installed: str) -> Iterator[Path]:
    """Where the package may have run from so far. npx has a folder for each way of naming its version."""
    if installed:
        yield from [p for p in Path(installed, "x").parents if os.path.isfile(p / "package.json")][:1]
        return
    env = {name.lower(): value for name, value in builder.env.items()}
    cache = Path(env.get("npm_config_cache") or builder.launch.user_home / ".npm")
    prefixes = [node.resolve().parent.parent / "lib" for node in [_which(builder, "node")] if node]
    cached = map(Path, sorted(glob.glob(f"{glob.escape(str(cache))}/_npx/*")))
    for folder in (builder.folder, *prefixes, *cached):
        yield folder / "node_modules" / package
