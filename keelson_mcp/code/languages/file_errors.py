"""A file's syntax errors, whatever its encoding. It lies outside `editor`, which a worker need not load."""

from keelson_mcp.code.files.text import Encoding, decode, plain, shown
from keelson_mcp.code.languages import syntax_errors


def file_errors(name: str, data: bytes) -> list[tuple[str, str]]:
    """It runs in a worker. No parser reads UTF-16, and Python's minds the encoding that a file declares."""
    text, encoding = decode(data) or ("", Encoding())
    source = shown(plain(text)).encode() if encoding.is_wide else encoding.encode(plain(text))
    return [
        (f"Line {problem.range.line}: {problem.message}", problem.evidence)
        for problem in syntax_errors(name, source)
    ]
