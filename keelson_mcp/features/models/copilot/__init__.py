"""Copilot as a provider. Its SDK is an extra, loaded with this package."""

from importlib.util import find_spec

from keelson_mcp.contract.provider import Provider
from keelson_mcp.core import Core
from keelson_mcp.features.models.refusals import missing_sdk
from keelson_mcp.settings.providers import ProviderEntry

if find_spec("copilot") is None:
    raise missing_sdk("copilot")

from keelson_mcp.features.models.copilot.provider import Copilot


def make(id: str, entry: ProviderEntry, core: Core) -> Provider:
    return Copilot(id, entry, core)
