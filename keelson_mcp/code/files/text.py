"""Decodes a file to text that encodes back to exactly the same bytes, and cuts text to a size."""

import codecs
import contextlib
import re
from dataclasses import dataclass

from keelson_mcp.contract.refusal import Refusal

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_DECLARED = re.compile(rb"(?:.*\n)??(?:[ \t]*#.*?coding[:=][ \t]*|<\?xml .*?encoding=[\"'])([-\w.]+)")
_STRAY = re.compile("[\ud800-\udfff]")
_WORD = re.compile(r"[\w+/=.~-]{0,400}")
ASSUMED = "windows-1252"
"""For a file that is not Unicode and does not say what it is."""


@dataclass(frozen=True)
class Encoding:
    name: str = "utf-8"
    mark: bytes = b""

    @property
    def is_wide(self) -> bool:
        return self.name.startswith(("utf-16", "utf-32"))

    @property
    def _errors(self) -> str:
        return "surrogatepass" if self.is_wide else "surrogateescape"

    def decode(self, data: bytes) -> str:
        return data[len(self.mark) :].decode(self.name, self._errors)

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.name, self._errors)


def decode(data: bytes) -> tuple[str, Encoding] | None:
    """None for a binary."""
    for encoding in _candidates(data):
        with contextlib.suppress(LookupError, ValueError):
            if encoding.encode(text := encoding.decode(data)) == data:
                return None if "\0" in text else (text, encoding)
    return None


def require_text(name: str, data: bytes) -> tuple[str, Encoding]:
    if (decoded := decode(data)) is None:
        raise Refusal("binary_file", f"{name} is binary, or UTF-16 without a byte order mark.")
    return decoded


def _candidates(data: bytes) -> list[Encoding]:
    if marked := [Encoding(name, mark) for mark, name in _MARKS.items() if data.startswith(mark)]:
        return marked[:1]
    if b"\0" in data:
        return []
    valid = data.decode(errors="ignore")
    stray, wide = len(data) - len(valid.encode()), len(valid) - len(valid.encode("ascii", "ignore"))
    found = [Encoding() if wide >= stray else Encoding(ASSUMED)]
    if (stray or not wide) and (declared := _DECLARED.match(data[:400])):
        with contextlib.suppress(LookupError, ValueError):
            if "#\n".encode(name := codecs.lookup(declared[1].decode()).name) == b"#\n":
                found.insert(0, Encoding(name))
    return found


def line_end(text: str) -> str:
    """The character that ends a line. It is CR only in a file that has no LF."""
    return "\r" if "\n" not in text and "\r" in text else "\n"


def plain(text: str) -> str:
    """With LF for every line end."""
    return text.replace("\r\n", "\n").replace(line_end(text), "\n")


def split(text: str, end: str = "\n", most: int = -1) -> list[str]:
    """The lines, with their ends. Unlike `str.splitlines`, this counts lines as compilers and editors do.

    After `most` lines, the rest is one item.
    """
    *whole, last = text.split(end, most)
    return [line + end for line in whole] + [last] * bool(last)


def shown(text: str) -> str:
    """With U+FFFD for each byte that is no character."""
    return _STRAY.sub("\ufffd", text)


def head(text: str, size: int) -> str:
    """At most `size` bytes. It does not end inside a word, as half a secret would not be masked."""
    if len(data := shown(text).encode()) <= size:
        return data.decode()
    return _after_word(data[:size].decode(errors="ignore")[::-1])[::-1]


def tail(text: str, size: int) -> str:
    return head(text[::-1], size)[::-1]


def _after_word(text: str) -> str:
    return _WORD.sub("", text, count=1) or text
