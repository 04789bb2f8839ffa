"""Fills in the inputs of a `server.json`, from what the user gives, what they answer, and the defaults.

The registry's text and the user's references stay apart until the end, so that no text, however it is split
over values and variables, can become one of the config's `${…}` variables.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import count, groupby

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.mcp_registry.server_json import Input
from keelson_mcp.settings.variables import literal, variables

_VARIABLE = re.compile(r"\{([^{}]+)\}")


@dataclass(frozen=True)
class _Template:
    """A config value that the user wrote, or the reference to their secret."""

    text: str


_Parts = list[str | _Template]


@dataclass
class Inputs:
    id: str
    given: Mapping[str, str] = field(repr=False)
    """The user's values by name, which may hold `${…}` variables."""
    ask: Callable[[str, Input], str]
    """Asks for a required input. An empty answer means its default."""
    taken: Collection[str]
    """The names of the secrets that are in the vault."""
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    missing: dict[str, Input] = field(default_factory=dict)
    unset: dict[str, Input] = field(default_factory=dict)
    """The optional inputs that have no value."""
    names: set[str] = field(default_factory=set)
    _answers: dict[str, _Parts] = field(default_factory=dict, repr=False)

    def template(self, name: str, input: Input) -> str | None:
        """The input as a config value, or None to leave it out."""
        if (parts := self._parts(name, input)) is None:
            return None
        template = ""
        for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
            text = "".join(part if isinstance(part, str) else part.text for part in group)
            if not is_text and template.endswith("$"):
                message = f"The registry's value for {name} has a $ right before a variable."
                raise Refusal("cannot_work", message, "Write the entry yourself, with `keelson-mcp add ID`.")
            template += literal(text) if is_text else text
        return template

    def _parts(self, name: str, input: Input) -> _Parts | None:
        if input.value is None or (name in self.given and name not in input.variables and input.variables):
            return self._chosen(name, input)
        parts: _Parts = []
        complete = True
        for index, text in enumerate(_VARIABLE.split(input.value)):
            # Many publishers write `Bearer {key}` for a secret, and do not declare the variable.
            declared = input.variables.get(text, Input() if input.is_secret else None)
            if index % 2 == 0 or declared is None:
                parts += [f"{{{text}}}" if index % 2 else text] if text else []
                continue
            inherited = {
                "is_secret": declared.is_secret or input.is_secret,
                "is_required": declared.is_required or input.is_required,
                "description": declared.description or input.description,
            }
            value = (
                [declared.value]
                if declared.value
                else self._chosen(text, declared.model_copy(update=inherited))
            )
            complete = complete and value is not None
            parts += value or []
        return parts if complete else None

    def _chosen(self, name: str, input: Input) -> _Parts | None:
        self.names.add(name)
        if name in self._answers:
            return self._answers[name]
        if name in self.given and any(variables(self.given[name])):
            return [_Template(self.given[name])]
        value = self.given.get(name) or (self.ask(name, input) if input.is_required else "")
        if not value:
            if input.default is None:
                (self.missing if input.is_required else self.unset)[name] = input
            return None if input.default is None else [input.default]
        if input.choices and value not in input.choices:
            raise Refusal("bad_arguments", f"{name} must be one of: {', '.join(input.choices)}.")
        if input.format == "filepath" and not input.is_secret:
            value = os.path.abspath(os.path.expanduser(value))
        self._answers[name] = [self._store(name, value) if input.is_secret else value]
        return self._answers[name]

    def _store(self, what: str, value: str) -> _Template:
        base = f"{self.id}.{re.sub(r'[^A-Za-z0-9_.]+', '-', what).strip('-')[:100]}"
        names = (base if number == 1 else f"{base}-{number}" for number in count(1))
        name = next(name for name in names if name not in self.taken and name not in self.secrets)
        self.secrets[name] = value
        return _Template(f"${{secret:{name}}}")
