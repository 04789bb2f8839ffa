"""Any server that speaks OpenAI's Responses or Chat Completions. The host runs the tool loop itself."""

from keelson_mcp.core import Core
from keelson_mcp.features.models.openai_api.loop import Gateway
from keelson_mcp.settings.providers import ProviderEntry


def make(id: str, entry: ProviderEntry, core: Core) -> Gateway:
    return Gateway(id, entry, core)
