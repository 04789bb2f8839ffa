"""Which language a file is in."""

import os
from typing import TYPE_CHECKING

from keelson_mcp.code.languages.go import GO
from keelson_mcp.code.languages.javascript import JAVASCRIPT, TYPESCRIPT
from keelson_mcp.code.languages.language import Language
from keelson_mcp.code.languages.python import PYTHON
from keelson_mcp.code.languages.rust import RUST
from keelson_mcp.contract.refusal import Refusal

if TYPE_CHECKING:
    from tree_sitter import Tree

FilePath = str | os.PathLike[str]

LANGUAGES = (PYTHON, JAVASCRIPT, TYPESCRIPT, GO, RUST)
_BY_SUFFIX = {suffix: language for language in LANGUAGES for suffix in language.suffixes}


def suffix_of(path: FilePath) -> str:
    return os.path.splitext(path)[1].lower()


def language_of(path: FilePath) -> Language | None:
    return _BY_SUFFIX.get(suffix_of(path))


def require_language(path: FilePath) -> Language:
    if (language := language_of(path)) is None:
        known = ", ".join(language.id for language in LANGUAGES)
        raise Refusal("unsupported_language", f"{path} is in none of {known}.", "Read it as text.")
    return language


def parse(path: FilePath, data: bytes) -> "Tree":
    return require_language(path).parse(suffix_of(path), data)
