"""A rib's language, and what the rib reports of a file for the index."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from keelson_mcp.contract.code_checks import MAX_SYNTAX_ERRORS, Diagnostic, SourceFile
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tree_queries import Span, body_start, compiled, matches, name_spans

if TYPE_CHECKING:
    from tree_sitter import Node, Tree

_DEFINITION = "definition."


class Tag(NamedTuple):
    """A definition, as a tags query finds it."""

    kind: str
    """What follows `@definition.` in the query."""
    span: Span
    name: Span
    body: int | None
    """Where its body starts."""


class TaggedFile(NamedTuple):
    """Offsets into a file's UTF-8. The host takes every name and signature from the file itself."""

    tags: list[Tag]
    names: list[Span]
    broken: bool


@dataclass(frozen=True)
class Grammar:
    """It is loaded where the rib runs, and never by the host."""

    load: Callable[[], object]
    """A tree-sitter package's `language` function."""
    tags: str | None = None
    """The query for definitions. By default, the one that the package ships."""

    def __post_init__(self) -> None:
        if self.tags is not None:
            from tree_sitter import Language

            query = compiled(Language(self.load()), self.tags)
            captures = [query.capture_name(at) for at in range(query.capture_count)]
            if "name" not in captures or not any(name.startswith(_DEFINITION) for name in captures):
                raise Refusal("bad_rib", "`tags` must capture a `@definition.KIND` and its `@name`.")

    def parse(self, source: bytes) -> "Tree":
        from tree_sitter import Language, Parser

        return Parser(Language(self.load())).parse(source)

    def errors(self, file: SourceFile) -> list[Diagnostic]:
        source = file.text.encode()
        return [
            Diagnostic.at(
                file.path,
                source,
                node,
                "syntax",
                f"{node.type!r} is missing." if node.is_missing else f"This is not valid {file.language}.",
            )
            for node in islice(_broken(self.parse(source).root_node), MAX_SYNTAX_ERRORS)
        ]

    def tagged(self, text: str) -> TaggedFile:
        tree = self.parse(text.encode())
        tags = [
            _tag(capture.removeprefix(_DEFINITION), nodes[0], captures["name"][0])
            for captures in matches(tree, self.tags or self._shipped_tags)
            for capture, nodes in captures.items()
            if capture.startswith(_DEFINITION) and "name" in captures and not captures["name"][0].is_missing
        ]
        return TaggedFile(tags, name_spans(tree), tree.root_node.has_error)

    @cached_property
    def _shipped_tags(self) -> str:
        """Older packages have the file but not the constant."""
        package = sys.modules.get((self.load.__module__ or "").partition(".")[0])
        if query := getattr(package, "TAGS_QUERY", None):
            return str(query)
        if (
            package
            and package.__package__
            and (file := resources.files(package) / "queries/tags.scm").is_file()
        ):
            return file.read_text("utf-8")
        raise Refusal(
            "bad_rib", "Its grammar ships no tags query, so it must give `rib.language` its own `tags`."
        )


def _tag(kind: str, node: "Node", name: "Node") -> Tag:
    # The queries of C and its relatives capture only the part of a function that holds its name.
    while node.parent and node.parent.child_by_field_name("declarator") == node:
        node = node.parent
    return Tag(kind, node.byte_range, name.byte_range, body_start(node))


def _broken(root: "Node") -> Iterator["Node"]:
    stack = [root] if root.has_error else []
    while stack:
        node = stack.pop()
        inner = [] if node.is_error else [c for c in reversed(node.children) if c.has_error or c.is_missing]
        stack += inner
        if not inner:
            yield node
