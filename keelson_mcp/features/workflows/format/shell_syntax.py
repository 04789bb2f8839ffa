"""Splits bash source into simple commands, to tell code from strings, comments and here-documents.

It serves checks before a run, so it expands nothing and accepts any text. Bash reports syntax errors.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

MAX_DEPTH = 40
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[[^]]*\])?\+?=(.*)", re.ASCII | re.DOTALL)
_KEYWORDS = {
    "!",
    "{",
    "}",
    "if",
    "then",
    "elif",
    "else",
    "fi",
    "while",
    "until",
    "do",
    "done",
    "esac",
    "time",
}
_QUOTED = r"""\\.|'[^']*+'|"(?:\\.|[^"\\])*+\""""
_ARITHMETIC = r"\(\((?:[^()]|\([^()]*+\))*+\)\)"
_BETWEEN_WORDS = re.compile(
    r"(?P<blank>[ \t]+|\\\n)|(?P<comment>#[^\n]*)"
    r"""|<<-?[ \t]*(?P<heredoc>(?:'[^'\n]*'|"[^"\n]*"|[^\s;&|()<>])+)"""
    r"|(?P<redirect>(?:\d*|&)(?:<<<|>>|[<>][&|]?)(?!\()[ \t]*)"
    rf"|(?P<arithmetic>{_ARITHMETIC})|(?P<function>\([ \t]*\))|(?P<next_case>;;&?|;&)|[\n;&|()]"
)
_EXPANSION = rf"\\.|\${_ARITHMETIC}|\$\{{[^{{}}]*+\}}|`[^`]*+`"
_UNQUOTED_PART = re.compile(
    rf"{_EXPANSION}|\$'(?:\\.|[^'\\])*+'|'[^']*+'|(?P<nested>[$<>]\()|(?P<list>[=@?*+!]\()|[^ \t\n;&|()<>]",
    re.DOTALL,
)
_QUOTED_PART = re.compile(rf"{_EXPANSION}|(?P<nested>\$\()|(?P<list>(?!))|.", re.DOTALL)
_CASE_PATTERN = re.compile(rf"(?:\s|#[^\n]*)*+(?!esac\b)(?:{_QUOTED}|[^)\n])*+\)", re.DOTALL)
_REST_OF_TEST = re.compile(r".{0,2000}?\s\]\]", re.DOTALL)


@dataclass(frozen=True)
class Command:
    """Words keep their quotes. Leading keywords and redirections are left out."""

    assignments: tuple[str, ...]
    name: str
    """Empty if the command only assigns. A function's definition is `function NAME`, and `((…))` is `let`."""
    arguments: tuple[str, ...]
    offset: int
    """Of the name, in the source."""


@dataclass(frozen=True)
class Span:
    """A part of the source in which bash expands nothing."""

    kind: Literal["comment", "literal"]
    start: int
    end: int


def parse(source: str) -> tuple[list[Command], list[Span]]:
    reader = _Reader(source)
    return list(reader.commands(0)), reader.spans


class _Reader:
    def __init__(self, source: str) -> None:
        self._source, self._at = source, 0
        self.spans: list[Span] = []
        self._heredocs: list[str] = []
        """The delimiters of the here-documents that start after this line."""

    def commands(self, depth: int) -> Iterator[Command]:
        """Read to the end of the source, or past the `)` that closes a substitution."""
        words: list[tuple[int, str]] = []
        subshells = 0
        while (start := self._at) < len(self._source):
            if not (token := self._skip(_BETWEEN_WORDS)):
                yield from self._word(depth)
                if (word := self._source[start : self._at]) == "[[":
                    self._skip(_REST_OF_TEST)
                if words or word not in _KEYWORDS:
                    words.append((start, word))
                if len(words) == 3 and (words[0][1], word) == ("case", "in"):
                    self._skip(_CASE_PATTERN)
                    words = []
                elif len(words) == 2 and words[0][1] == "function":
                    yield _command(words)
                    words = []
            elif token["comment"]:
                self.spans.append(Span("comment", *token.span()))
            elif token["heredoc"]:
                self._heredocs.append(token["heredoc"])
            elif token["redirect"]:
                yield from self._word(depth)
            elif token["arithmetic"]:
                yield Command((), "let", (token[0],), start)
            elif not token["blank"]:
                if words:
                    yield _command([(start, "function"), *words] if token["function"] else words)
                words = []
                subshells += (token[0] == "(") - (token[0] == ")")
                if depth and subshells < 0:
                    return
                if token["next_case"]:
                    self._skip(_CASE_PATTERN)
                elif token[0] == "\n":
                    self._skip_heredocs()
        if words:
            yield _command(words)

    def _word(self, depth: int) -> Iterator[Command]:
        """Move past one word, and yield the commands that are substituted in it."""
        quoted = False
        while part := self._skip(_QUOTED_PART if quoted else _UNQUOTED_PART):
            if part[0] == '"':
                quoted = not quoted
            elif not quoted and part[0].startswith(("'", "$'")):
                self.spans.append(Span("literal", *part.span()))
            elif (part["nested"] or part["list"]) and depth < MAX_DEPTH:
                inside = list(self.commands(depth + 1))
                yield from inside if part["nested"] else ()

    def _skip_heredocs(self) -> None:
        for written in self._heredocs:
            delimiter = re.sub(r"""['"\\]""", "", written)
            end = re.compile(rf"^\t*{re.escape(delimiter)}$|\Z", re.MULTILINE).search(self._source, self._at)
            assert end
            if delimiter != written:
                self.spans.append(Span("literal", self._at, end.start()))
            self._at = end.end()
        self._heredocs.clear()

    def _skip(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._source, self._at):
            self._at = match.end()
        return match


def _command(words: list[tuple[int, str]]) -> Command:
    assignments = tuple(takewhile(ASSIGNMENT.match, (word for _, word in words)))
    (offset, name), *arguments = words[len(assignments) :] or [(words[0][0], "")]
    return Command(assignments, name, tuple(word for _, word in arguments), offset)
