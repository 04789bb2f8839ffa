"""The rules, applied to the files that a call reaches without naming them, as a search of a folder does."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call, Spec
from keelson_mcp.settings.policy import Rule
from keelson_mcp.tools.policy.argument_match import ArgumentMatcher, passes
from keelson_mcp.tools.policy.rules import RuleFile, applying, concerns

_FILE_SELECTORS = ("*", "path", "paths", "paths[*]", "path[*]")
"""The selectors that would match a file if the call named it."""


@dataclass(frozen=True)
class _Candidates:
    file: RuleFile
    rules: list[tuple[int, Rule]]
    """The rules whose other conditions are met."""
    approved: set[int]
    """The numbers of the ask rules that a person already approved for this call."""


class FileRules:
    """A file is withheld if naming it would be denied or asked about, to this tool or to `reader`."""

    def __init__(self, files: Sequence[RuleFile], spec: Spec, reader: Spec, call: Call) -> None:
        self._spec, self._call, self._values = spec, call, ArgumentMatcher(spec, call)
        found = (self._candidates(file, reader) for file in files)
        self._files = [each for each in found if any(_names_files(rule) for _, rule in each.rules)]

    def __bool__(self) -> bool:
        return bool(self._files)

    def _candidates(self, file: RuleFile, reader: Spec) -> _Candidates:
        spec, call, values = self._spec, self._call, self._values

        def may_apply(rule: Rule) -> bool:
            guards_reading = rule.decision != "allow" and _names_files(rule) and concerns(rule, reader, call)
            return (guards_reading or concerns(rule, spec, call)) and all(
                values.fit(selector, test, surely=rule.decision == "allow")
                for selector, test in rule.arguments.items()
                if selector not in _FILE_SELECTORS
            )

        approved = {number for number, _, _ in file.met_by(spec, call)} if call.approved else set()
        return _Candidates(file, [(number, rule) for number, rule in file.rules if may_apply(rule)], approved)

    def refusal(self, real: Path) -> Refusal | None:
        """Why a file is withheld, or None. `real` has no symbolic links. This does no I/O, in any thread."""
        fits = partial(self._fits, real, self._values.names(str(real)))
        for found in self._files:
            for number, rule, _ in applying(found.rules, self._call.caller.chain, fits):
                if rule.decision == "deny":
                    return found.file.denial(f"{real} is denied by {found.file.source(number)}", rule.reason)
                if number not in found.approved:
                    message = f"{real} needs a person's approval, by {found.file.source(number)}."
                    return Refusal("denied", message, "Read it by its name, or ask the user.")
        return None

    def _fits(self, real: Path, names: set[str], rule: Rule) -> bool:
        if rule.decision == "allow" and _names_files(rule):  # To allow a folder is to allow what is in it.
            names = names.union(["."], *(self._values.names(str(folder)) for folder in real.parents))
        return all(
            passes(test, names) for selector, test in rule.arguments.items() if selector in _FILE_SELECTORS
        )


def _names_files(rule: Rule) -> bool:
    return any(selector in _FILE_SELECTORS for selector in rule.arguments)
