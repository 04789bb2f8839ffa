"""Codex as a provider, using the binary and the protocol types of its Python SDK.

The SDK's own client is not used. It would start Codex with the host's environment, outside the guardian, and
it stops reading while a tool runs.
"""

from keelson_mcp.features.models.refusals import require_sdk

require_sdk("codex", "openai_codex", "codex_cli_bin")
