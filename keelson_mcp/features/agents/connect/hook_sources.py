"""Reads the scripts that a hook runs, and the files that those name. It runs nothing."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from keelson_mcp.features.agents.formats.known_agents import Env, user_home

_MAX_BYTES = 1 << 20
_DEPTH = 2
"""A command's script, and a module or a list of rules that the script loads."""
_PATH = re.compile(r"[\w.@+~/-]+")
_QUOTED = re.compile(r""""([^"\n]{1,300})"|'([^'\n]{1,300})'""")
_HOME = re.compile(r"\$HOME\b|\$\{HOME\}")
_APPENDED_TO = re.compile(r">>\s*\S+")
_NOT_SOURCE = re.compile(r"settings.*\.json$|^\.claude\.json$|\.(md|log|jsonl)$")
"""Logs and a client's settings name tools too, but a hook that names those files tests nothing by them."""
_VARIABLE = re.compile(r"\$\{?\w+\}?")


def read(command: str, folders: list[Path], env: Env) -> str:
    """Return the command with the text of its files. A relative path is tried in each of `folders`."""
    sources: dict[Path, str] = {}
    words = (word for line in command.splitlines() for word in line.split()[:1])
    programs = filter(None, [shutil.which(word, path=env.get("PATH", "")) for word in words])
    pending = [(" ".join([command, *programs]), folders)]
    for _ in range(_DEPTH):
        paths = {path for text, bases in pending for path in _named_files(text, bases, env)} - sources.keys()
        sources |= {path: _text(path) for path in paths}
        pending = [(sources[path], [path.parent, *folders]) for path in paths]
    return "\n".join([command, *sources.values()])


def _named_files(text: str, folders: list[Path], env: Env) -> Iterator[Path]:
    text = _HOME.sub("~", _APPENDED_TO.sub("", text))
    quoted = [_VARIABLE.sub("", double or single) for double, single in _QUOTED.findall(text)]
    for word in {*_PATH.findall(text), *quoted}:
        # `/x` may follow a variable that names one of the folders, and `x` may be a Python module.
        paths = [folder / name for folder in folders for name in (word.lstrip("/"), f"{word}.py")]
        paths += [Path(word)] if word.startswith("/") else []
        paths += [user_home(env) / word[2:]] if word.startswith("~/") else []
        yield from (p for p in paths if os.path.isfile(p) and not _NOT_SOURCE.search(p.name))


def _text(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        data = file.read(_MAX_BYTES)
        return "" if b"\0" in data else data.decode(errors="replace")
    return ""
