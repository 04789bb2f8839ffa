"""Detects text written for Archon that would run here without an error but do the wrong thing.

Archon pastes values into shell and script source, and has variables that are not supplied here. Each check
suggests a rewrite. The same spellings are valid shell too, so names that the text itself assigns are ignored.
"""

import re
from bisect import bisect_right
from collections.abc import Container, Iterator
from typing import Literal

from keelson_mcp.features.workflows.format import shell_syntax
from keelson_mcp.features.workflows.format.problems import FormatFinding, Keys
from keelson_mcp.features.workflows.format.shell_syntax import Command, Span
from keelson_mcp.features.workflows.format.substitution import RUN_VARIABLES, env_name

Language = Literal["bash", "uv", "bun", "template"]

_UNSUPPLIED = {
    "STATE_DIR": ("ARTIFACTS_DIR", "Use a folder of the project, or {} for one run."),
    "CONTEXT": ("inputs.context", "Declare an input, and use {}."),
}
_USE = re.compile(
    r"\\.|\$(?P<brace>\{)?(?:(?P<inputs>inputs|INPUTS)\.(?P<input>\w+)"
    r"|(?P<node>[A-Za-z_][\w-]*|\d+)\.output(?!\w)(?:\.(?P<field>\w+))?"
    rf"|(?P<name>{'|'.join((*RUN_VARIABLES, 'ARTIFACTS_DIR', *_UNSUPPLIED))})(?!\w)"
    r"(?(brace)(?P<guard>:?[-=+?])?))",
    re.ASCII,
)
_ASSIGNMENT = re.compile(r"(?<![\w$/.-])([A-Za-z_]\w*)(?:\+?=|:=)(?=([^\n;&]{0,300}))", re.ASCII)
_BINDING = re.compile(
    r"\b(?:read|mapfile|readarray|local|declare|typeset|getopts)\b([^\n;&|<=]{0,300})"
    r"|\b(?:for|select|printf -v)[ \t]+(\w+)",
    re.ASCII,
)
_DOLLAR_BINDING = re.compile(r"\b(?:as|my|const|let|var)[ \t]+\$(\w+)(?!\w|\.output)", re.ASCII)
"""How jq, Perl and JavaScript name a variable that is written with `$`."""
_JQ_ARGUMENT = re.compile(r"--(?:arg|argjson|slurpfile|rawfile)[ \t]+(\w+)", re.ASCII)
_DECLARING = {"export", "readonly", "local", "declare", "typeset", "read", "mapfile", "readarray", "getopts"}
_SCRIPT_COMMENT = re.compile(r"^[ \t]*(?:#|//|/?\*).*", re.MULTILINE)
_LOADS_VARIABLES = re.compile(r"(?:^|[;&|])[ \t]*(?:source|eval|\.)[ \t]", re.MULTILINE)
_RUNS_A_SHELL = re.compile(r"""expandvars|shell\s*=\s*True|os\.(?:system|popen)|execSync|\$`|["']-c["']""")
_SCRIPT_READ = re.compile(
    r"""(?:\.env\.|(?:\.env|environ)\[["']|(?:environ\.get|getenv)\(["'])(?P<name>\w++)"""
    r"""(?P<guard>["']\s*,|["'\])]*\s*(?:\?\?|\|\||or\b))?"""
)


def misuses(keys: Keys, text: str, language: Language, ids: Container[str]) -> Iterator[FormatFinding]:
    uses = [use for use in _USE.finditer(text) if not use[0].startswith("\\")]
    if not uses:
        return
    scanner = _Scanner(text, language, ids)
    for use in uses:
        if (place := scanner.place(use.start())) != "comment" and (found := scanner.check(use, place)):
            yield FormatFinding(keys, *found, use, spares_stored=True)


def relies_on(name: str, source: str, *, bash: bool) -> bool:
    """Whether source reads a run variable that it neither sets nor has a fallback for."""
    scanner = _Scanner(source, "bash" if bash else "uv", ())
    return not scanner.loads_variables and any(
        use["name"] == name
        and not use["guard"]
        and scanner.place(use.start()) != "comment"
        and name not in scanner.assigned_at(use.start())
        for use in (_USE if bash else _SCRIPT_READ).finditer(source)
    )


def item_in_source(keys: Keys, text: str, language: Language) -> Iterator[FormatFinding]:
    """`$item` in the source of a node with `for_each`. A shell would read it as an empty variable."""
    scanner = _Scanner(text, language, ())
    for use in re.finditer(r"(?<!\\)\$\{?item\b" if language == "bash" else r"\$item\b", text):
        if scanner.place(use.start()) != "comment" and "item" not in scanner.assigned_at(use.start()):
            message = "`$item` is not filled in here: an item never becomes source."
            yield FormatFinding(keys, message, f"Write {scanner._spell('ITEM')}.", True, use)
            return


class _Scanner:
    def __init__(self, text: str, language: Language, ids: Container[str]) -> None:
        self.loads_variables = language == "bash" and bool(_LOADS_VARIABLES.search(text))
        self._language = language
        self._ids = ids
        self._runs_a_shell = bool(_RUNS_A_SHELL.search(text))
        self._bound = set(_DOLLAR_BINDING.findall(text))
        self._text = text
        self._assigned_within: dict[Span, set[str]] = {}
        self._spans: list[Span] = []
        if language == "bash":
            commands, self._spans = shell_syntax.parse(text)
            self._assigned = self._bound | _assigned_in_bash(text, commands)
        else:
            self._assigned = self._bound | _assigned_in_text(text)
        if language in ("uv", "bun"):
            self._spans = [Span("comment", *comment.span()) for comment in _SCRIPT_COMMENT.finditer(text)]

    def _span(self, offset: int) -> Span | None:
        index = bisect_right(self._spans, offset, key=lambda span: span.start) - 1
        return self._spans[index] if index >= 0 and offset < self._spans[index].end else None

    def place(self, offset: int) -> Literal["code", "comment", "literal"]:
        return span.kind if (span := self._span(offset)) else "code"

    def assigned_at(self, offset: int) -> set[str]:
        """A literal may be another program's source, with variables of its own."""
        if (span := self._span(offset)) is None:
            return self._assigned
        if span not in self._assigned_within:
            inner = self._text[span.start : span.end].strip("$'")
            own = _assigned_in_bash(inner, shell_syntax.parse(inner)[0])
            self._assigned_within[span] = self._assigned | own | set(_JQ_ARGUMENT.findall(self._text))
        return self._assigned_within[span]

    def check(self, use: re.Match[str], place: str) -> tuple[str, str, bool] | None:
        language = self._language
        # Outside a shell, `${…}` is the language's own.
        if use["brace"] and language != "bash":
            return None
        own = self._bound if language in ("uv", "bun") and use["node"] else self.assigned_at(use.start())
        if (use["node"] or use["inputs"] or use["name"]) in own:
            return None
        if use["node"]:
            return self._output(use, place)
        if use["input"]:
            if language == "template" and use["inputs"] == "inputs":
                return None
            written = f"${use['inputs']}.{use['input']}"
            rewrite = self._spell(f"inputs.{use['input']}")
            return f"`{written}` is not filled in here.", f"Write {rewrite}.", True
        if (name := use["name"]) not in _UNSUPPLIED:
            return self._supplied(name, place)
        if use["guard"]:
            return None
        target, fix = _UNSUPPLIED[name]
        escape = f" To keep it as text, write `\\${name}`." if language == "template" else ""
        sure = place == "code" and not self.loads_variables
        return f"`${name}` has a value here only in Archon.", fix.format(self._spell(target)) + escape, sure

    def _supplied(self, name: str, place: str) -> tuple[str, str, bool] | None:
        language, message = self._language, f"`${name}` is not filled in here: values never become source."
        if language == "template" or (name == "ARTIFACTS_DIR" and (language == "bash" or self._runs_a_shell)):
            return None
        if language == "bash":  # A literal may be meant for a shell that the node starts.
            return None if place == "code" else (message, f'Write `"${name}"`, in double quotes.', False)
        return message, f"Write {self._spell(name)}.", True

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
        prefix = "" if reference in RUN_VARIABLES else "KEELSON_"
        variable = prefix + reference.replace("inputs.", "INPUTS_")
        return {
            "template": f"`${reference}`",
            "bash": f'`"${variable}"`',
            "uv": f'`os.environ["{variable}"]`',
            "bun": f"`process.env.{variable}`",
        }[self._language]


def _assigned_in_bash(source: str, commands: list[Command]) -> set[str]:
    """The variables that the commands give a value. Neither `echo plan=1` nor `plan=$plan.output` counts."""
    names = set(re.findall(r"\$\{(\w+):?=", source))
    for command in commands:
        words, arguments = command.assignments, command.arguments
        if command.name in _DECLARING:
            words += tuple(word.strip('"') for word in arguments)
        elif command.name in ("for", "select"):
            words += arguments[:1]
        elif command.name == "printf" and arguments[:1] == ("-v",):
            words += arguments[1:2]
        elif command.name in ("let", "eval"):
            names |= _assigned_in_text(" ".join(arguments))
        for word in words:
            assignment = shell_syntax.ASSIGNMENT.match(word)
            name, value = assignment.groups() if assignment else (word, "")
            if not _reads(value, name):
                names.add(name)
    return names


def _assigned_in_text(text: str) -> set[str]:
    """The variables that shell snippets in a prompt or a script seem to set."""
    names = {name for name, value in _ASSIGNMENT.findall(text) if not _reads(value, name)}
    for groups in _BINDING.findall(text):
        names.update(word for group in groups for word in group.split() if word.isidentifier())
    return names | set(_JQ_ARGUMENT.findall(text))


def _reads(value: str, name: str) -> bool:
    """Whether the value depends on the variable being set already. With a fallback it does not."""
    return any(used == name and not guard for used, guard in re.findall(r"\$\{?(\w+)(:?[-=])?", value))
