"""Codex, by the program and the protocol types of its Python SDK.

The SDK's own client is passed over. It would start the program with the host's environment, outside the
guardian, and stop reading while a tool runs.
"""

from keelson_mcp.contract.provider import Provider
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.models.refusals import missing_sdk
from keelson_mcp.settings.providers import ProviderEntry

# The SDK takes a second to load. That is done here, since this module is imported off the host's loop.
try:
    from keelson_mcp.features.models.codex.turn import Codex
except ModuleNotFoundError as error:
    if error.name not in ("openai_codex", "codex_cli_bin"):
        raise
    raise missing_sdk("codex") from None


def make(id: str, entry: ProviderEntry, core: Core) -> Provider:
    if entry.protocol != "responses":
        message = f"The provider {id} is Codex, which speaks only the Responses protocol."
        raise Refusal("bad_config", message, f"Remove `protocol` from [providers.{id}] in config.toml.")
    return Codex(id, entry, core)
