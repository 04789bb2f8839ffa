"""Translates the model that a workflow names, when it is run on a provider that it was not written for."""

import re

from keelson_mcp.contract.provider import TIERS
from keelson_mcp.settings.providers import ProviderEntry

_VENDORS = {
    "anthropic": r"\b(claude|opus|opusplan|sonnet|haiku)\b",
    "openai": r"\b(gpt(?!-oss)|codex|o\d)\b",
    "google": r"\bgemini\b",
}
_OWN_NAMES = {
    "claude": r"(claude-[^.]+|([a-z]+\.)+claude-.+|opus|opusplan|sonnet|haiku)(\[\w+\])?",
    "codex": r"(gpt|codex|o\d)\b.*",
    "copilot": r"(gpt|gemini)-.+|claude-[a-z]+-[\d.]+",
    "pi": r".+/.+",
}
"""How each kind of provider spells the models that it serves. A gateway's are known only from its entry."""
_FAST = r"\b(haiku|mini|nano|flash|lite|small|spark)\b"
_DEEP = r"\b(opus|opusplan|pro|max|o\d)\b"


def tier_for(model: str, entry: ProviderEntry, written_for: str | None) -> str | None:
    """The tier that stands in for another vendor's model, or None if the provider should get the name itself.

    `written_for` is the kind of the provider that the workflow names, if it names one.
    """
    configured, name = [*filter(None, (entry.model, *entry.tiers.values()))], model.lower()
    if model in ("auto", *TIERS, *configured):
        return None
    if entry.kind == "gateway":
        vendor = _vendor(name)
        served = vendor in map(_vendor, configured) and name not in ("opus", "opusplan", "sonnet", "haiku")
        foreign = not served if vendor else written_for in _OWN_NAMES
    else:
        own = written_for == entry.kind or re.fullmatch(_OWN_NAMES[entry.kind], name)
        foreign = not own and bool(written_for or _vendor(name))
    if not foreign:
        return None
    return "fast" if re.search(_FAST, name) else "deep" if re.search(_DEEP, name) else "balanced"


def _vendor(model: str) -> str | None:
    return next((vendor for vendor, words in _VENDORS.items() if re.search(words, model.lower())), None)
