"""Masks the credentials that a script may spell out. It reads tokens, since the code may not parse."""

import keyword
import re

from keelson_mcp.tools.redaction.passwords import names_a_password

_STRING = r"QQQ(?:[^Q\\]++|\\.|Q(?!QQ))*+(?:QQQ)?|Q(?:[^Q\\]++|\\.)*+Q?"
_QUOTES = "\"'"
_TOKEN = re.compile(
    "|".join([r"#[^\r\n]*", *(_STRING.replace("Q", quote) for quote in _QUOTES), r"\w+|\S"]), re.DOTALL
)
_LONG_NUMBER = re.compile(r"\d\w{3,}")


def script_without_passwords(code: str, mask: str) -> str:
    """The code with `mask` for each literal that a dict, a keyword or an assignment names as a credential."""
    before_last = last = field = ""

    def masked(token: re.Match[str]) -> str:
        nonlocal before_last, last, field
        text = token[0]
        key = before_last.strip(_QUOTES) if last in (":", "=") and text[0] in _QUOTES else ""
        before_last, last = last, text
        if key in ("name", "key"):  # A form's field or a header is often given as a `name` and a `value`.
            field = text.strip(_QUOTES)
        return f'"{mask}"' if key and names_a_password(field if key == "value" else key) else text

    return _TOKEN.sub(masked, code)


def outline(code: str, mask: str) -> str:
    """The code with `mask` for whatever could become a credential, which only running it would show.

    That is each comment, long number and string, except the names of tools and keys.
    """
    tokens = ["", "", *_TOKEN.findall(code), ""]
    neighbours = zip(tokens, tokens[1:], tokens[3:], strict=False)

    def masked(token: re.Match[str]) -> str:
        text, is_name = token[0], _is_name(*next(neighbours))
        if text[0] in _QUOTES:
            return text if is_name else f"{text[0]}{mask}{text[0]}"
        return f"# {mask}" if text[0] == "#" else mask if _LONG_NUMBER.match(text) else text

    return _TOKEN.sub(masked, code)


def _is_name(before_last: str, last: str, following: str) -> bool:
    """Whether a string between these tokens is the tool of a `call`, a dict's key or a subscript."""
    is_value = before_last in (")", "]") or (
        before_last.isidentifier() and not keyword.iskeyword(before_last)
    )
    return (
        (before_last, last) == ("call", "(")
        or (last in ("{", ",") and following == ":")
        or (is_value and (last, following) == ("[", "]"))
    )


def mentions_a_password(code: str) -> bool:
    """Whether a variable, a string or a word in one is named as a credential."""
    tokens = (token for token in _TOKEN.findall(code) if not keyword.iskeyword(token))
    return any(names_a_password(name) for token in tokens for name in (token, *re.findall(r"[\w-]+", token)))
