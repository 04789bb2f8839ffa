"""The `${…}` variables in a config value. They are filled in once, so a value is never expanded again."""

import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, cast

_REFERENCE = re.compile(r"\$(\$?)\{([^{}]*)\}")
_VARIABLE = re.compile(r"(project|home)|env:([A-Za-z_]\w*)(?::-(.*))?|secret:([\w.-]+)", re.DOTALL)


class Variable(NamedTuple):
    kind: Literal["project", "home", "env", "secret"]
    name: str = ""
    default: str | None = None


def _parse(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text)
    if match is None:
        hint = f"${{env:{text}}}" if text.isidentifier() else "${env:NAME}"
        raise ValueError(
            f"${{{text}}} is not a variable; write {hint}, ${{secret:NAME}}, ${{project}} or ${{home}}, "
            f"or $${{{text}}} for that very text"
        )
    place, env, default, secret = match.groups()
    if place:
        return Variable(cast(Literal["project", "home"], place))
    return Variable("env", env, default) if env else Variable("secret", secret)


def variables(template: str) -> Iterator[Variable]:
    return (_parse(match[2]) for match in _REFERENCE.finditer(template) if not match[1])


def check_variables(template: str) -> str:
    """Return a template whose variables are all well formed, or raise `ValueError`."""
    if "\0" in template:
        raise ValueError("it holds a NUL character, which no command or variable can carry")
    list(variables(template))
    return template


def fill(template: str, value_of: Callable[[Variable], str]) -> str:
    return _REFERENCE.sub(lambda match: match[0][1:] if match[1] else value_of(_parse(match[2])), template)


def literal(text: str) -> str:
    """The template that stands for exactly this text."""
    return re.sub(r"\$(?=\{[^{}]*\})", "$$", text)
