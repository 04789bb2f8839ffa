"""The words in which a caller is told what a sandbox denied, and how to allow it."""

import shlex

from keelson_mcp.contract.json import to_text
from keelson_mcp.guardian.denials.advice import GrantAdvice, explain
from keelson_mcp.guardian.denials.log import DenialSet
from keelson_mcp.guardian.plan import Plan

UNSEEN = (
    "The sandbox may be the cause. On this machine its denials cannot be seen: `keelson-mcp doctor` says "
    "why, and what that costs."
)


def summary(found: DenialSet, plan: Plan, *, failed: bool, table: str = "") -> str:
    """Describe denials for a command's output. `table` is the config table that widens its sandbox."""

    def line(advice: GrantAdvice) -> str:
        sentence = f"The sandbox denied {advice.denial.what}.{advice.warning}"
        if not table or advice.kind in (None, "credential"):
            return sentence
        option, *value = advice.options[:2]
        key, shown = option[2:].replace("-", "_"), value[0] if value and value[0] != "all" else None
        change = f"add {to_text(shown)} to `{key}`" if shown else f"set `{key} = true`"
        return f"{sentence} To allow it, the user can {change} under {table} in config.toml."

    denials = found.all(probes=False) or found.all(probes=failed)
    if failed and not denials and plan.profile and not plan.enforcement.listener:
        return UNSEEN
    return "\n".join(map(line, explain(denials, plan, None)))


def server_note(id: str, advice: GrantAdvice, *, of_project: bool, allowed: bool) -> tuple[str, str | None]:
    """The note for a server's result, and the `grant` command in it, if one can help."""
    denied, options = f"The sandbox of {id} denied {advice.denial.what}.{advice.warning}", advice.options
    if allowed:
        return f"{denied} That is allowed now, from its next call on.", None
    if not options:
        why = f"is suggested: {advice.why_not}" if advice.why_not else "can allow it"
        return f"{denied} No grant {why}.", None
    if of_project:
        where = "the project's .keelson/config.toml, then run `keelson-mcp trust`"
        how = f"the user can widen its `sandbox` ({shlex.join(options)}) in {where}"
        return f"{denied} To allow it, {how}.", None
    command = shlex.join(["keelson-mcp", "grant", id, *options])
    how = "If the server is meant to have that" if advice.warning else "To allow it"
    return f"{denied} {how}, the user can run:\n{command}", command
