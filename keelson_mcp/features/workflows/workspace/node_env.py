"""Passes inputs and outputs to shell and script nodes as variables and files, never as source. No I/O."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.format.archon_checks import relies_on
from keelson_mcp.features.workflows.format.conversion import ABSENT, as_text
from keelson_mcp.features.workflows.format.substitution import (
    RUN_VARIABLES,
    TemplateValues,
    env_name,
    no_base_branch,
)

MAX_VALUE_BYTES = 100 * 1024
"""Linux takes 128 KiB for one argument or variable, and 2 MiB for all. A node's own commands need some."""
MAX_TOTAL_BYTES = 512 * 1024
_EXCERPT = 8192


@dataclass
class NodeEnv:
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """What the host must write, by file name."""
    prelude: str = ""
    """Bash that loads values too large for the environment into shell variables. It holds only names."""
    warnings: list[str] = field(default_factory=list)


def node_variables(values: TemplateValues, readable: Sequence[str]) -> dict[str, str]:
    """Each value that a node may read, by the name of its variable."""
    inputs = {name: as_text(value) for name, value in values.inputs.items() if value is not None}
    return {
        "KEELSON_ARGUMENTS": inputs.get("ARGUMENTS", ""),
        **{f"KEELSON_INPUTS_{env_name(name)}": text for name, text in inputs.items()},
        **{f"KEELSON_NODE_{env_name(id)}_OUTPUT": values.outputs.get(id, "") for id in readable},
        **({} if values.item is ABSENT else {"KEELSON_ITEM": as_text(values.item)}),
    }


def run_variables_for(source: str, values: TemplateValues, *, bash: bool) -> dict[str, str]:
    """Only those that the source names, since a Makefile may have a `DOCS_DIR` of its own."""
    named = {name: values.run_variable(name) for name in RUN_VARIABLES if re.search(rf"\b{name}\b", source)}
    if named.get("BASE_BRANCH", "") is None and relies_on("BASE_BRANCH", source, bash=bash):
        raise no_base_branch()
    return {name: value for name, value in named.items() if value is not None}


def build_env(texts: Mapping[str, str], source: str, folder: str, *, bash: bool) -> NodeEnv:
    """Raises `Refusal` if the source uses a value that would be truncated."""
    result, room = NodeEnv(), MAX_TOTAL_BYTES
    named = set(re.findall(r"\w+", source, re.ASCII))
    expanded = set(re.findall(r"\$\{?#?(\w+)", source, re.ASCII)) if bash else set()
    for name in sorted(texts, key=lambda name: (name not in named, len(texts[name]))):
        text, pointer = texts[name], f"{name}_FILE"
        value = text.replace("\0", "\ufffd")
        fits = len(value) <= MAX_VALUE_BYTES and _size(value) <= min(MAX_VALUE_BYTES, max(room, 0))
        if pointer not in texts and (name.startswith("KEELSON_NODE_") or pointer in named or not fits):
            file = _file_name(name, text)
            result.files[file] = text
            result.env[pointer] = f"{folder}/{file}"
        if not fits and name in expanded and value == text and pointer in result.env:
            result.prelude += f"IFS= read -rd '' {name} <\"${pointer}\"; "
            continue
        if not fits and name in named and pointer not in named:
            raise Refusal(
                "value_too_large",
                f"{name} has {_size(text):,} bytes, and the environment has room for "
                f"{MAX_VALUE_BYTES >> 10} KiB in a variable and {MAX_TOTAL_BYTES >> 10} KiB in all.",
                f"Read the file that {pointer} names.",
            )
        if value != text and name in named:
            result.warnings.append(f"No variable can hold a NUL, so {name} has U+FFFD; {pointer} is exact.")
        result.env[name] = value if fits else _excerpt(value, room)
        room -= _size(result.env[name])
    return result


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _excerpt(text: str, room: int) -> str:
    notice = "[keelson: cut; see _FILE]"
    if len(text) <= 2 * _EXCERPT or room < 8 * _EXCERPT:
        return notice
    return f"{text[:_EXCERPT]}\n{notice}\n{text[-_EXCERPT:]}"


def _file_name(variable: str, text: str) -> str:
    """Ids may be longer than a file's name, and may differ only in case.

    Inputs and outputs are the same for the whole run. Other values differ between commands that run at once.
    """
    key = variable if variable.startswith(("KEELSON_NODE_", "KEELSON_INPUTS_")) else text
    return f"{variable[:100]}.{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:16]}.txt"
