"""Matches a call's arguments against a rule.

Ambiguity counts against the call. A deny or an ask matches if any value matches in any spelling. An allow
matches only if every value does in every likely coercion, with paths resolved through symbolic links.
"""

import os
import time
from fnmatch import fnmatchcase
from urllib.parse import unquote

from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.tool import Call, Spec
from keelson_mcp.settings.policy import ArgumentTest
from keelson_mcp.system.safe_regex import compiled, raw
from keelson_mcp.tools.policy.argument_coercion import ABSENT, Subschemas, select

BUDGET_SECONDS = 0.5
_PATH_MAX = 4096


class ArgumentMatcher:
    """One call's arguments. Any text may be a path, so each is tried as one too."""

    def __init__(self, spec: Spec, call: Call) -> None:
        place, project = call.caller.place, call.caller.project
        self._arguments: Json = call.arguments
        schema = spec.definition.get("inputSchema")
        self._subschemas = Subschemas(schema if isinstance(schema, dict) else {}, [schema])
        self._top = str(project.checkout) if project else None
        self._cwd = str(place.cwd) if place else self._top or "/"
        self._home = os.path.expanduser("~")
        self._deadline: float | None = None

    def fit(self, selector: str, test: ArgumentTest, *, surely: bool) -> bool:
        steps = selector.replace("[*]", ".[*]").split(".")
        found = select(self._arguments, steps, self._subschemas, surely=surely)
        fits = (self._fits(value, test, surely) for value in found)
        return all(fits) if surely else any(fits)

    def _fits(self, value: object, test: ArgumentTest, surely: bool) -> bool:
        self._deadline = self._deadline or time.thread_time() + BUDGET_SECONDS
        if time.thread_time() > self._deadline:
            raise TimeoutError(f"its arguments take over {BUDGET_SECONDS} s to check")
        if value is ABSENT:
            return False
        texts = self._spellings(value, surely) if isinstance(value, str) else {_text(value)}
        return passes(test, texts)

    def _spellings(self, text: str, surely: bool) -> set[str]:
        home, path = self._home, text
        if text[:5].lower() == "file:":
            path = unquote("/" + text[7:].partition("/")[2] if text[5:7] == "//" else text[5:])
        path = os.path.join(self._cwd, home + path[1:] if text == "~" or text[:2] == "~/" else path)
        named = os.path.normpath("/" + path.lstrip("/"))
        real = _real(path) or _real(named) or named
        if surely and (real != named or ".." in unquote(text).split("/")):
            return self.names(real)
        return {text} | self.names(named) | self.names(real)

    def names(self, path: str) -> set[str]:
        """The absolute path, and its forms relative to the working directory, the project and `~`."""
        bases = [(self._cwd, ""), (self._top or self._cwd, ""), (self._home, "~/")]
        inside = ((base.rstrip("/") + "/", mark) for base, mark in bases if base != "/" or not mark)
        return {path, *(mark + path[len(base) :] for base, mark in inside if path.startswith(base))}


def passes(test: ArgumentTest, texts: set[str]) -> bool:
    if test.regex is not None:
        return any(compiled(test.regex).search(raw(text)) for text in texts)
    return any(fnmatchcase(text, glob) for text in texts for glob in test.glob)


def _real(path: str) -> str | None:
    """The path with symbolic links resolved, or None if the kernel would not accept it as a path."""
    try:
        return os.path.realpath(path) if len(path) <= _PATH_MAX else None
    except ValueError:
        return None


def _text(value: object) -> str:
    return to_text(int(value) if isinstance(value, float) and value.is_integer() else value)
