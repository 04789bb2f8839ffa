"""YAML text as a tree that remembers its lines, within limits.

A scalar stays the text that was typed until its key says what it is. So `until: 1.10`, `bash: true` and
`on: always` mean what they look like, and only free JSON, such as `with:`, is typed by YAML 1.2's rules.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import yaml

from keelson_mcp.features.workflows.format.problems import MAX_BYTES, Keys, Problem, too_large

MAX_DEPTH = 40
MAX_VALUES = 200_000
MAX_CHARACTERS = 4 * MAX_BYTES
"""These three limits count an alias's content each time the alias is used."""

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(
    r"[-+]?(0|[1-9]\d{0,300})(?P<fraction>(\.\d+)?([eE][-+]?\d+)?)|(?P<bare>[-+]?\.\d+)", re.ASCII
)
_QUOTE_IT = "Text that holds `: ` or starts with a symbol needs quotes, or a `|` block."


@dataclass(slots=True)
class Item:
    value: "str | list[Item] | dict[str, Item]"
    line: int
    """From 1. For a mapping's value it is the line of the key."""
    lines: range
    """Of the value itself, from 0."""
    plain: bool = False
    values: int = 1
    characters: int = 0
    height: int = 0
    anchored: bool = False

    @property
    def is_null(self) -> bool:
        return self.plain and self.value in ("", "~", "null", "Null", "NULL")

    @property
    def only_defines_anchors(self) -> bool:
        if self.anchored or isinstance(self.value, str):
            return self.anchored
        children = self.value.values() if isinstance(self.value, dict) else self.value
        return bool(children) and all(child.only_defines_anchors for child in children)

    def json(self) -> Any:
        if isinstance(self.value, dict):
            return {key: item.json() for key, item in self.value.items()}
        if isinstance(self.value, list):
            return [item.json() for item in self.value]
        if self.plain and (word := self.value.lower()) in _WORDS:
            return _WORDS[word]
        if self.plain and (match := _NUMBER.fullmatch(self.value)) and math.isfinite(float(self.value)):
            return float(self.value) if match["fraction"] or match["bare"] else int(self.value)
        return self.value

    def at(self, keys: Keys) -> "Item":
        """The item that the keys lead to, or the last one on the way."""
        item = self
        for key in keys:
            match item.value, key:
                case dict(items), str(name):
                    item = items.get(name, item)
                case list(rows), int(index) if index < len(rows):
                    item = rows[index]
        return item


class _Unreadable(Exception):
    """Takes a line, a message and a fix."""


def read(text: str, origin: str) -> tuple[Item | None, list[Problem]]:
    """The tree, unless the text is no YAML or past a limit."""
    if len(text) > MAX_BYTES or len(data := text.encode(errors="surrogatepass")) > MAX_BYTES:
        return None, [too_large(origin)]
    builder = _TreeBuilder(data, origin)
    try:
        return builder.document(), builder.problems
    except _Unreadable as error:
        problem = Problem(origin, *error.args)
    except yaml.MarkedYAMLError as error:
        problem = _syntax(error, text, origin)
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        problem = Problem(origin, line, "The text holds a character that YAML forbids.", "Remove it.")
    return None, [*builder.problems, problem]


def _syntax(error: yaml.MarkedYAMLError, text: str, origin: str) -> Problem:
    lines = text.rstrip().split("\n")
    index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    if re.match(r"[ -]*[\t\xa0]", lines[index]):
        return Problem(
            origin, index + 1, "The indentation has a tab or a no-break space.", "Use plain spaces."
        )
    if ":\xa0" in "".join(lines[max(index - 1, 0) : index + 1]):
        index -= ":\xa0" not in lines[index]
        return Problem(origin, index + 1, "A no-break space follows the colon.", "Use a plain space.")
    begun = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    message = f"This is not YAML: {error.problem}{begun}."
    return Problem(origin, index + 1, message, f"Check the indentation. {_QUOTE_IT}")


class _TreeBuilder:
    """Builds from libyaml's events, so that a limit stops it at once and no alias is ever expanded."""

    def __init__(self, data: bytes, origin: str) -> None:
        self.problems: list[Problem] = []
        self._origin = origin
        self._events: Iterator[Any] = yaml.parse(data, yaml.CBaseLoader)
        self._anchors: dict[str, Item] = {}

    def document(self) -> Item:
        roots = (self._item(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent))
        filled = (root for root in roots if not root.is_null)
        if (root := next(filled, None)) is None:
            raise _Unreadable(1, "The file is empty.", "Give it `name`, `description` and `nodes`.")
        if second := next(filled, None):
            raise _Unreadable(second.line, "A second YAML document starts here.", "Give it its own file.")
        return root

    def _item(self, event: Any, depth: int) -> Item:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if (known := self._anchors.get(event.anchor or "")) is None:
                raise _Unreadable(line, f"No anchor &{event.anchor} ends above this alias.", _QUOTE_IT)
            item = replace(known, line=line)
        else:
            if event.tag not in (None, "tag:yaml.org,2002:str"):
                message = f"YAML reads `{event.tag}` as a tag, and drops it from the text."
                self.problems.append(Problem(self._origin, line, message, _QUOTE_IT))
            lines = range(line - 1, event.end_mark.line + 1)
            if isinstance(event, yaml.ScalarEvent):
                item = Item(event.value, line, lines, not event.style and not event.tag, 1, len(event.value))
            else:
                item = Item([], line, lines)
        if depth + item.height > MAX_DEPTH:
            raise _Unreadable(line, f"The nesting is deeper than {MAX_DEPTH} levels.", "Flatten it.")
        if isinstance(event, yaml.CollectionStartEvent):
            children = list(self._children(item, depth))
            item.value = self._mapping(children) if isinstance(event, yaml.MappingStartEvent) else children
        item.anchored = bool(event.anchor) and not isinstance(event, yaml.AliasEvent)
        if event.anchor:
            self._anchors[event.anchor] = item
        return item

    def _children(self, parent: Item, depth: int) -> Iterator[Item]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            child = self._item(event, depth + 1)
            parent.values += child.values
            parent.characters += child.characters
            parent.height = max(parent.height, child.height + 1)
            if parent.values > MAX_VALUES or parent.characters > MAX_CHARACTERS:
                limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS >> 20} MiB"
                message = f"With its aliases written out, the file is over the limit of {limits}."
                raise _Unreadable(child.line, message, "Use fewer aliases, or split it up.")
            yield child

    def _mapping(self, children: list[Item]) -> dict[str, Item]:
        own: dict[str, Item] = {}
        for key, item in zip(children[::2], children[1::2], strict=True):
            item.line = key.line
            if not isinstance(key.value, str):
                self.problems.append(Problem(self._origin, key.line, "A key must be text.", _QUOTE_IT))
            elif first := own.get(key.value):
                message = f"The key `{key.value}` is given twice, first on line {first.line}."
                fix = "Keep one. If a new node starts here, put `- ` before it."
                self.problems.append(Problem(self._origin, key.line, message, fix))
            else:
                own[key.value] = item
        if merge := own.pop("<<", None):
            for source in merge.value if isinstance(merge.value, list) else [merge]:
                if not isinstance(source.value, dict):
                    raise _Unreadable(merge.line, "`<<` merges only mappings.", "Write `<<: *anchor`.")
                own |= {key: item for key, item in source.value.items() if key not in own}
        return own
