"""The `[policy]` table of `config.toml`. `tools.policy` applies its rules."""

import re
from collections.abc import Collection
from typing import Annotated, Literal, TypeVar, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from keelson_mcp.contract.caller import Kind
from keelson_mcp.contract.tool import Capability
from keelson_mcp.settings.base import Folder, Seconds, Section
from keelson_mcp.system.safe_regex import check_regex

_HOST = "keelson"
"""What agents call the host. A server may have that id too."""


def meant_pattern(pattern: str, server_ids: Collection[str]) -> str:
    """Convert a pattern from an agent's spelling of tool names to the host's."""
    if not pattern.startswith(("mcp__", "*")):
        return f"mcp__*__{pattern}"
    if _HOST not in server_ids:
        pattern = re.sub(rf"^mcp__{_HOST}(?:__(?=mcp__|\*)|$)", "", pattern) or "*"
    whole = re.fullmatch(r"(mcp__[^\W_]+(?:[-_][^\W_]+)*)(?:__)?", pattern)
    return f"{whole[1]}__*" if whole else pattern


def _check_tool_pattern(pattern: str, info: ValidationInfo) -> str:
    """Reject an agent's spelling, which would match nothing. The context is the file's server ids."""
    meant = meant_pattern(pattern, info.context or ())
    if not pattern.startswith(("mcp__", "*")):
        raise ValueError(f"no tool is named so; write its whole name, as in '{meant}'")
    if meant != pattern:
        raise ValueError(f"no tool is named {pattern!r}; write {meant!r}")
    return pattern


def _check_caller_pattern(pattern: str) -> str:
    kind, _, name = pattern.partition(":")
    if not pattern.startswith("*") and not (name and kind in get_args(Kind)):
        raise ValueError(f"a caller is KIND:NAME, as in 'client:claude*', of {', '.join(get_args(Kind))}")
    return pattern


def _check_selector(selector: str) -> str:
    if not re.fullmatch(r"(?:\*|[^.\[\]*]+)(?:\[\*\]|\.\*|\.[^.\[\]*]+)*", selector):
        raise ValueError("name an argument as in 'path', 'options.force' or 'edits[*].path', or all as '*'")
    return selector


ToolPattern = Annotated[str, AfterValidator(_check_tool_pattern)]
T = TypeVar("T")
OneOrMore = Annotated[
    list[T], Field(min_length=1), BeforeValidator(lambda v: v if isinstance(v, list) else [v])
]
"""One value, or a list of alternatives."""


class ArgumentTest(Section):
    glob: OneOrMore[str] = []
    regex: Annotated[str, AfterValidator(check_regex)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse_bare_value_as_glob(cls, value: object) -> object:
        if not isinstance(value, dict):
            values = value if isinstance(value, list) else [value]
            return {"glob": [str(each).lower() if isinstance(each, int) else each for each in values]}
        if set(value) not in ({"glob"}, {"regex"}):
            raise ValueError("give a glob or { regex = '…' }, and quote a nested name, as \"options.force\"")
        return value


class Rule(Section):
    """A rule applies to a call that meets all of its conditions."""

    decision: Literal["allow", "deny", "ask"]
    tool: OneOrMore[ToolPattern] = []
    capability: OneOrMore[Capability] = []
    caller: OneOrMore[Annotated[str, AfterValidator(_check_caller_pattern)]] = []
    project: OneOrMore[Folder] = []
    finding: OneOrMore[Literal["edit_before_read", "suppression", "empty_handler"]] = []
    arguments: dict[Annotated[str, AfterValidator(_check_selector)], ArgumentTest] = {}
    unless_allowed: bool = False
    """An earlier `allow` lifts it. Nothing lifts any other rule."""
    elicit: bool = False
    reason: str = ""

    @model_validator(mode="after")
    def _check_keys_fit_decision(self) -> "Rule":
        if self.elicit and self.decision != "ask":
            raise ValueError("only an ask can have elicit; take that out")
        if self.unless_allowed and self.decision == "allow":
            raise ValueError("unless_allowed belongs on the deny or ask that this allow is to lift")
        return self


class PolicySettings(Section):
    deny: list[ToolPattern] = []
    ask_timeout: Seconds = 300
    rules: list[Rule] = []

    @field_validator("rules")
    @classmethod
    def _check_allows_have_effect(cls, rules: list[Rule]) -> list[Rule]:
        last = max((number for number, rule in enumerate(rules, 1) if rule.unless_allowed), default=0)
        for number, rule in enumerate(rules[last:], last + 1):
            if rule.decision == "allow":
                raise ValueError(
                    f"rule {number} has no effect, as an allow only lifts a later rule that has "
                    "unless_allowed = true; add such a deny or ask below it"
                )
        return rules
