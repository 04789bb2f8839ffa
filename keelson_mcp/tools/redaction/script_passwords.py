"""Masks the credentials that a script spells out for its calls. Only string literals are ever hidden."""

import re

from keelson_mcp.tools.redaction.passwords import names_a_password

_STRING = r"QQQ(?:[^Q\\]++|\\.|Q(?!QQ))*+(?:QQQ)?|Q(?:[^Q\\]++|\\.)*+Q?"
_QUOTES = "\"'"
_TOKEN = re.compile(
    "|".join([r"#[^\r\n]*", *(_STRING.replace("Q", quote) for quote in _QUOTES), r"\w+|\S"]), re.DOTALL
)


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
