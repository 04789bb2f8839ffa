"""Applies the `[policy]` rules of the home's config and of a trusted project's config.

Each file is applied separately, once for each caller in the chain, and the strictest outcome wins. So a
project can only tighten the rules, and a caller gains nothing by delegating a call.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Ask, Call, Spec
from keelson_mcp.projects.detect import find_project
from keelson_mcp.projects.trust import Trust
from keelson_mcp.settings.loader import Settings
from keelson_mcp.settings.policy import PolicySettings, Rule
from keelson_mcp.tools.names import matches
from keelson_mcp.tools.policy.argument_match import ArgumentMatcher

_REMEDY = "Do without it, or ask the user to change the rule."


@dataclass(frozen=True)
class RuleFile:
    policy: PolicySettings
    name: str
    error: Refusal | None = None
    """Why only a part of the file could be read."""

    @property
    def rules(self) -> Iterable[tuple[int, Rule]]:
        return enumerate(self.policy.rules, 1)

    def met_by(self, spec: Spec, call: Call) -> Iterator[tuple[int, Rule, list[str]]]:
        values = ArgumentMatcher(spec, call)

        def fits(rule: Rule) -> bool:
            surely = rule.decision == "allow"
            return concerns(rule, spec, call) and all(
                values.fit(selector, test, surely=surely) for selector, test in rule.arguments.items()
            )

        return applying(self.rules, call.caller.chain, fits)

    def source(self, number: int) -> str:
        return f"a rule in {self.name}" if self.error else f"rule {number} in {self.name}"

    def denial(self, verdict: str, reason: str = "") -> Refusal:
        message = with_reason(verdict, reason)
        if self.error is None:
            return Refusal("denied", message, _REMEDY)
        message += f" That file has an error, so its rules are read as widely as may be meant: {self.error}"
        return Refusal("denied", message, "Ask the user to correct the file.")


class Rules:
    def __init__(self, settings: Settings, trust: Trust) -> None:
        self._settings, self._trust = settings, trust

    def ask_timeout(self, project: Project | None) -> float:
        """How many seconds a call waits for an approval."""
        seconds, its = self._settings.config.policy.ask_timeout, self._trust.state(project).config.policy
        return min(seconds, its.ask_timeout) if "ask_timeout" in its.model_fields_set else seconds

    def files(self, project: Project | None) -> list[RuleFile]:
        """The config files that have rules. An invalid or untrusted edit still restricts."""
        settings, state = self._settings, self._trust.state(project)
        its = "the project's .keelson/config.toml"
        files = [RuleFile(settings.config.policy, "config.toml")]
        files += [RuleFile(policy, "config.toml", settings.error) for policy in settings.salvaged]
        if state.edited:
            is_broken = state.problem and state.problem.code == "bad_config"
            files.append(RuleFile(state.edited, its, state.problem if is_broken else None))
            its += ", as it was last trusted"
        files.append(RuleFile(state.config.policy, its))
        return [file for file in files if file.policy.deny or file.policy.rules]

    async def check(self, spec: Spec, call: Call) -> list[Ask]:
        return self.decide(spec, call)

    def decide(self, spec: Spec, call: Call) -> list[Ask]:
        """The approvals that the call needs. Raises `Refusal` if it is denied."""
        return [ask for file in self.files(call.caller.project) for ask in _apply(file, spec, call)]

    def depend_on_caller(self, spec: Spec, call: Call) -> bool:
        """Whether the same call could be decided otherwise for a caller of another name."""
        rules = (rule for file in self.files(call.caller.project) for rule in file.policy.rules)
        return any(rule.caller and concerns(rule, spec, call) for rule in rules)


def _apply(file: RuleFile, spec: Spec, call: Call) -> Iterator[Ask]:
    for pattern in file.policy.deny:
        if matches(pattern, spec):
            raise file.denial(
                f"{spec.name} is denied by the pattern {pattern!r} in [policy] deny in {file.name}"
            )
    for number, rule, actors in file.met_by(spec, call):
        if rule.decision == "ask":
            yield Ask(file.source(number), rule.reason, rule.elicit)
        else:
            behind = "" if call.caller.actor in actors else f", as the call is made for {actors[-1]}"
            raise file.denial(f"{spec.name} is denied by {file.source(number)}{behind}", rule.reason)


def applying(
    rules: Iterable[tuple[int, Rule]], chain: Sequence[str], fits: Callable[[Rule], bool]
) -> Iterator[tuple[int, Rule, list[str]]]:
    """Yield each deny or ask that matches and is not lifted, with its number and the callers it affects."""
    allowed = set[str]()
    for number, rule in rules:
        actors = [
            actor
            for actor in chain
            if _names(rule.caller, actor) and not (rule.unless_allowed and actor in allowed)
        ]
        if not (actors and fits(rule)):
            continue
        if rule.decision == "allow":
            allowed.update(actors)
        else:
            yield number, rule, actors


def with_reason(verdict: str, reason: str) -> str:
    """Join a verdict and an optional reason into one sentence, with final punctuation."""
    text = f"{verdict}: {reason.strip()}" if reason.strip() else verdict
    return text if text.endswith((".", "!", "?")) else f"{text}."


def _names(patterns: Sequence[str], actor: str) -> bool:
    return not patterns or any(fnmatchcase(actor.lower(), pattern.lower()) for pattern in patterns)


def concerns(rule: Rule, spec: Spec, call: Call) -> bool:
    """Whether the call meets its conditions, apart from `caller` and `arguments`."""
    surely = rule.decision == "allow"
    if rule.tool and not any(matches(pattern, spec) for pattern in rule.tool):
        return False
    # Every tool reads, so to allow `read` must not be to allow them all.
    held = spec.capabilities
    if rule.capability and not (held <= {"read", *rule.capability} if surely else held & {*rule.capability}):
        return False
    if rule.finding and not {*rule.finding} & {*call.findings}:
        return False
    return not rule.project or any(_holds(folder, call.caller.project) for folder in rule.project)


def _holds(folder: str, project: Project | None) -> bool:
    """Whether the folder is in the project or the project in the folder. Worktrees count too."""
    if project is None:
        return False
    path = Path(folder).expanduser().resolve()
    if project.checkout.is_relative_to(path) or Path(project.id).is_relative_to(path):
        return True
    return path.is_dir() and find_project(path).id == project.id
