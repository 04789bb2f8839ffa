"""Claude as a provider. Its SDK is an extra, loaded with this package."""

from importlib.util import find_spec

from keelson_mcp.contract.provider import Provider
from keelson_mcp.core import Core
from keelson_mcp.features.models.refusals import missing_sdk
from keelson_mcp.settings.providers import ProviderEntry

if find_spec("claude_agent_sdk") is None:
    raise missing_sdk("claude")

from keelson_mcp.features.models.claude.provider import Claude


def make(id: str, entry: ProviderEntry, core: Core) -> Provider:
    return Claude(id, entry, core)
