import pytest

from keelson_mcp.features.models.model_names import tier_for
from keelson_mcp.settings.providers import ProviderEntry


def gateway(model):
    return {"base_url": "http://127.0.0.1:1/v1", "model": model}


@pytest.mark.parametrize(
    ("model", "entry", "written_for", "tier"),
    [
        ("gpt-5-mini", {"kind": "claude"}, None, "fast"),
        ("claude-opus-4.6", {"kind": "claude"}, "copilot", "deep"),
        ("claude-opus-4-6", {"kind": "claude"}, "copilot", None),
        ("opus[1m]", {"kind": "claude"}, None, None),
        ("sonnet", {"kind": "codex"}, None, "balanced"),
        ("gemini-3-pro", {"kind": "codex"}, None, "deep"),
        ("gpt-5", {"kind": "copilot"}, "codex", None),
        ("haiku", gateway("qwen3"), None, "fast"),
        ("gpt-5-mini", gateway("gpt-5"), "codex", None),
        ("llama3", gateway("qwen3"), None, None),
        ("in-house-1", gateway("qwen3"), "copilot", "balanced"),
        ("deep", gateway("qwen3"), "claude", None),
    ],
)
def test_only_another_vendors_model_becomes_a_tier(model, entry, written_for, tier):
    assert tier_for(model, ProviderEntry(**entry), written_for) == tier
