"""The Copilot CLI as a provider. Its SDK is an optional extra."""

from keelson_mcp.features.models.refusals import require_sdk

require_sdk("copilot", "copilot")
