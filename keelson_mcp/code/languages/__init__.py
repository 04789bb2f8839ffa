"""The languages that the code tools understand.

Parsing holds the GIL, so the host calls `parse` and `syntax_errors` only through `Workers`.
"""

from keelson_mcp.code.languages.language import Import, Language, Range, SyntaxProblem
from keelson_mcp.code.languages.registry import LANGUAGES, language_of, parse
from keelson_mcp.code.languages.syntax import has_syntax, syntax_errors

__all__ = [
    "LANGUAGES",
    "Import",
    "Language",
    "Range",
    "SyntaxProblem",
    "has_syntax",
    "language_of",
    "parse",
    "syntax_errors",
]
