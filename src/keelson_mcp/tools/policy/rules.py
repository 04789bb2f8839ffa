"""`[policy]`, in the home's config and in a trusted project's.

Each file is applied by itself, once for each caller in the chain, and the strictest outcome holds. That is
why a project can only tighten, and why nobody gains by having another make the call.
"""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Ask, Call, Spec
from keelson_mcp.settings.loader import Settings
from keelson_mcp.settings.policy import PolicySettings, Rule
from keelson_mcp.store.projects import find_project
from keelson_mcp.store.trust import Trust
from keelson_mcp.tools.names import matches
from keelson_mcp.tools.policy.values import Values

_REMEDY = "Do without it, or ask the user to change the rule."


class Rules:
    def __init__(self, settings: Settings, trust: Trust) -> None:
        self._settings, self._trust = settings, trust

    def patience(self, project: Project | None) -> float:
        """How many seconds a question waits."""
        seconds, its = self._settings.config.policy.ask_timeout, self._trust.standing(project).config.policy
        return min(seconds, its.ask_timeout) if "ask_timeout" in its.model_fields_set else seconds

    async def check(self, spec: Spec, call: Call) -> list[Ask]:
        home, project = self._settings.config.policy, self._trust.standing(call.caller.project).config.policy
        if not (home.deny or home.rules or project.deny or project.rules):
            return []
        return [
            *_apply(home, "config.toml", spec, call),
            *_apply(project, "the project's .keelson/config.toml", spec, call),
        ]


def _apply(policy: PolicySettings, file: str, spec: Spec, call: Call) -> Iterator[Ask]:
    for pattern in policy.deny:
        if matches(pattern, spec):
            message = f"{spec.name} is denied by the pattern {pattern!r} in [policy] deny."
            raise Refusal("denied", message, "Do without it, or ask the user to change config.toml.")
    values, chain, allowed = Values(call), call.caller.chain, set[str]()
    for number, rule in enumerate(policy.rules, 1):
        whom = [
            actor
            for actor in chain
            if _names(rule.caller, actor) and not (rule.unless_allowed and actor in allowed)
        ]
        if not (whom and _fits(rule, spec, call, values)):
            continue
        source = f"rule {number} in {file}"
        if rule.decision == "allow":
            allowed.update(whom)
        elif rule.decision == "ask":
            yield Ask(source, rule.reason, rule.elicit)
        else:
            behind = "" if call.caller.actor in whom else f", as the call is made for {whom[-1]}"
            message = with_reason(f"{spec.name} is denied by {source}{behind}", rule.reason)
            raise Refusal("denied", message, _REMEDY)


def with_reason(verdict: str, reason: str) -> str:
    """One closed sentence, whether the reason is a sentence, a few words or nothing."""
    text = f"{verdict}: {reason.strip()}" if reason.strip() else verdict
    return text if text.endswith((".", "!", "?")) else f"{text}."


def _names(patterns: Sequence[str], actor: str) -> bool:
    return not patterns or any(fnmatchcase(actor.lower(), pattern.lower()) for pattern in patterns)


def _fits(rule: Rule, spec: Spec, call: Call, values: Values) -> bool:
    surely = rule.decision == "allow"
    if rule.tool and not any(matches(pattern, spec) for pattern in rule.tool):
        return False
    # Every tool reads, so to allow `read` must not be to allow them all.
    held = spec.capabilities
    if rule.capability and not (held <= {"read", *rule.capability} if surely else held & {*rule.capability}):
        return False
    if rule.finding and not {*rule.finding} & {*call.findings}:
        return False
    if rule.project and not any(_holds(folder, call.caller.project) for folder in rule.project):
        return False
    return all(values.fit(selector, test, surely=surely) for selector, test in rule.arguments.items())


def _holds(folder: str, project: Project | None) -> bool:
    """Whether a folder is in the project, or the project in the folder. Worktrees go along."""
    if project is None:
        return False
    path = Path(folder).expanduser().resolve()
    if project.checkout.is_relative_to(path) or Path(project.id).is_relative_to(path):
        return True
    return path.is_dir() and find_project(path).id == project.id
