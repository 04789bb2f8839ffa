"""Detects text written for Archon that would run here without an error but do the wrong thing.

Archon pastes values into shell and script source, and has its own variables. Each check suggests a rewrite.
The same spellings are valid shell too, so names that the text itself assigns are ignored.
"""

import re
from bisect import bisect_right
from collections.abc import Container, Iterator
from typing import Literal

from keelson_mcp.features.workflows.format.problems import FormatFinding, Keys
from keelson_mcp.features.workflows.format.substitution import env_name

Language = Literal["bash", "uv", "bun", "template"]

_INPUT = "Declare an input, and use {}."
_VARIABLES = {
    "USER_MESSAGE": ("ARGUMENTS", "Write {}."),
    "ARGUMENTS": ("ARGUMENTS", "Write {}."),
    "ARTIFACTS_DIR": ("ARTIFACTS_DIR", "Write {}."),
    "WORKFLOW_ID": ("ARTIFACTS_DIR", "For a place that is the run's own, use {}."),
    "STATE_DIR": ("ARTIFACTS_DIR", "Use a folder of the project, or {} for one run."),
    "BASE_BRANCH": ("inputs.base_branch", _INPUT),
    "DOCS_DIR": ("inputs.docs_dir", _INPUT),
    "CONTEXT": ("inputs.context", _INPUT),
}
_USE = re.compile(
    r"\\.|\$(?P<brace>\{)?(?:(?P<inputs>inputs|INPUTS)\.(?P<input>\w+)"
    r"|(?P<node>[A-Za-z_][\w-]*|\d+)\.output(?!\w)(?:\.(?P<field>\w+))?"
    rf"|(?P<name>{'|'.join(_VARIABLES)})(?!\w)(?(brace)(?P<guard>:?[-=+?])?))"
    r"""|(?:\.env\.|(?:\.env|environ)\[["']|(?:environ\.get|getenv)\(["'])(?P<read>ARGUMENTS|USER_MESSAGE)\b""",
    re.ASCII,
)
_ASSIGNMENT = re.compile(r"(?<![\w$/.-])([A-Za-z_]\w*)(?:\+?=|:=)(?=([^\n;&]{0,300}))", re.ASCII)
_BINDING = re.compile(
    r"\b(?:read|mapfile|readarray|local|declare|typeset|getopts)\b([^\n;&|<=]{0,300})"
    r"|(?:\b(?:for|select|printf -v)|--arg(?:json)?|--(?:slurp|raw)file)[ \t]+(\w+)"
    r"|\b(?:as|my|const|let|var)[ \t]+\$(\w+)",
    re.ASCII,
)
_SHELL_TOKEN = re.compile(
    r"""\\.|"(?:\\.|[^"\\])*+"?|(?P<literal>'[^']*+'?)|(?P<comment>(?<!\S)\#[^\n]*)"""
    r"""|(?<!<)<<-?[ \t]*(?P<quoted>['"\\])?(?P<end>[A-Za-z_]\w*+)['"]?.*?(?:\n\t*(?P=end)(?=\n|\Z)|\Z)""",
    re.DOTALL,
)
_SCRIPT_COMMENT = re.compile(r"^[ \t]*(?P<comment>(?:#|//|/?\*).*)", re.MULTILINE)
_LOADS_VARIABLES = re.compile(r"(?:^|[;&|])[ \t]*(?:source|eval|\.)[ \t]", re.MULTILINE)
_RUNS_A_SHELL = re.compile(r"""expandvars|shell\s*=\s*True|os\.(?:system|popen)|execSync|\$`|["']-c["']""")


def misuses(keys: Keys, text: str, language: Language, ids: Container[str]) -> Iterator[FormatFinding]:
    uses = [use for use in _USE.finditer(text) if not use[0].startswith("\\")]
    if not uses:
        return
    scanner = _Scanner(text, language, ids)
    for use in uses:
        if (place := scanner.place(use.start())) != "comment" and (found := scanner.check(use, place)):
            yield FormatFinding(keys, *found, use)


def item_in_source(keys: Keys, text: str, language: Language) -> Iterator[FormatFinding]:
    """`$item` in the source of a node with `for_each`. A shell would read it as an empty variable."""
    if "item" in _assigned_names(text):
        return
    scanner = _Scanner(text, language, ())
    for use in re.finditer(r"(?<!\\)\$\{?item\b" if language == "bash" else r"\$item\b", text):
        if scanner.place(use.start()) != "comment":
            message = "`$item` is not filled in here: an item never becomes source."
            yield FormatFinding(keys, message, f"Write {scanner._spell('ITEM')}.", True, use)
            return


class _Scanner:
    def __init__(self, text: str, language: Language, ids: Container[str]) -> None:
        self._language = language
        self._ids = ids
        self._assigned = _assigned_names(text)
        self._loads_variables = language == "bash" and bool(_LOADS_VARIABLES.search(text))
        self._runs_a_shell = bool(_RUNS_A_SHELL.search(text))
        self._portable = "KEELSON_ARGUMENTS" in text
        tokens = _SHELL_TOKEN if language == "bash" else _SCRIPT_COMMENT
        self._tokens = [] if language == "template" else list(tokens.finditer(text))

    def place(self, offset: int) -> Literal["code", "comment", "literal"]:
        index = bisect_right(self._tokens, offset, key=lambda token: token.start()) - 1
        if index < 0 or offset >= (token := self._tokens[index]).end():
            return "code"
        if token["comment"]:
            return "comment"
        return "literal" if token["literal"] or token["quoted"] else "code"

    def check(self, use: re.Match[str], place: str) -> tuple[str, str, bool] | None:
        language = self._language
        # Outside a shell, `${…}` is the language's own.
        if use["brace"] and language != "bash":
            return None
        if (use["node"] or use["inputs"] or use["name"]) in self._assigned:
            return None
        if use["node"]:
            return self._output(use, place)
        if use["input"]:
            if language == "template" and use["inputs"] == "inputs":
                return None
            written = f"${use['inputs']}.{use['input']}"
            rewrite = self._spell(f"inputs.{use['input']}")
            return f"`{written}` is not filled in here.", f"Write {rewrite}.", True
        if use["read"] and (language in ("template", "bash") or self._portable):
            return None
        name = use["name"] or use["read"]
        if name == "ARGUMENTS" and language == "template":
            return None
        if name == "ARTIFACTS_DIR" and (language in ("bash", "template") or self._runs_a_shell):
            return None
        target, fix = _VARIABLES[name]
        if use["guard"] and (target != "ARGUMENTS" or self._portable):
            return None
        escape = f" To keep it as text, write `\\${name}`." if language == "template" else ""
        sure = place == "code" and (target == "ARGUMENTS" or not self._loads_variables)
        return f"`${name}` has a value here only in Archon.", fix.format(self._spell(target)) + escape, sure

    def _output(self, use: re.Match[str], place: str) -> tuple[str, str, bool] | None:
        node = use["node"]
        if self._language == "template":
            return None
        if node not in self._ids or node.isdigit():
            inherited = node.isupper() or node.isdigit() or node.startswith("KEELSON_")
            if (
                self._language != "bash"
                or place != "code"
                or inherited
                or node.split("-")[0] in self._assigned
            ):
                return None
        rewrite = self._spell(f"NODE_{env_name(node)}_OUTPUT")
        if use["field"] and self._language == "bash":
            rewrite = f'`"$(jq -r .{use["field"]} "$KEELSON_NODE_{env_name(node)}_OUTPUT_FILE")"`'
        elif use["field"]:
            rewrite += ", and parse it as JSON"
        message = f"`${node}.output` is not filled in here: outputs never become source."
        return message, f"Write {rewrite}.", True

    def _spell(self, reference: str) -> str:
        variable = "KEELSON_" + reference.replace("inputs.", "INPUTS_")
        return {
            "template": f"`${reference}`",
            "bash": f'`"${variable}"`',
            "uv": f'`os.environ["{variable}"]`',
            "bun": f"`process.env.{variable}`",
        }[self._language]


def _assigned_names(text: str) -> set[str]:
    """The variables that the text gives a value. `plan=$plan.output` does not count."""
    names = {name for name, value in _ASSIGNMENT.findall(text) if not _reads(value, name)}
    for groups in _BINDING.findall(text):
        names.update(word for group in groups for word in group.split() if word.isidentifier())
    return names


def _reads(value: str, name: str) -> bool:
    """Whether the value depends on the variable being set already. With a fallback it does not, except that
    the user's request must fall back to a KEELSON_ variable."""
    fallback = r":?[-=]\$\{?KEELSON_" if name in ("ARGUMENTS", "USER_MESSAGE") else r":?[-=]"
    return "$" in value and any(
        used == name and not guard for used, guard in re.findall(rf"\$\{{?(\w+)({fallback})?", value)
    )
